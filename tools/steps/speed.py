"""Times the findings of a 60-minute case from stored observations: python -m tools.steps.speed

The case is a simulated operation at 30 fps, seen by the real network and repeated to fill an hour.
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the `phacobox` command does

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from phacobox.analysis.pipeline import observe_video
from phacobox.analysis.results import write_results
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.simulator.video import write_simulation
from phacobox.surgery.findings import find
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import OBSERVATIONS_FILE
from phacobox.surgery.steps.online import OnlineStepDetector
from phacobox.video.reader import VideoReader
from phacobox.vision.segmenter import Segmenter

HOUR_S = 3600
Result = TypeVar("Result")


def repeat_observations(case: Observations, total_s: float) -> Observations:
    each_s = case.source.duration_s
    copies = round(total_s / each_s)

    def tile_rows(rows: np.ndarray) -> np.ndarray:
        all_rows = np.tile(rows, copies)
        all_rows["time_s"] += np.repeat(np.arange(copies) * each_s, len(rows))
        return all_rows

    stills = {t + each_s * (n % copies): jpeg for n, (t, jpeg) in enumerate(case.stills.items())}
    source = replace(case.source, duration_s=copies * each_s)
    return Observations(
        source, tile_rows(case.frames), tile_rows(case.outlines), stills, tile_rows(case.risks)
    )


def run_timed(title: str, work: Callable[[], Result]) -> Result:
    started, started_cpu = time.perf_counter(), time.process_time()
    result = work()
    wall_s, cpu_s = time.perf_counter() - started, time.process_time() - started_cpu
    print(f"{title}: {wall_s:.2f} s ({cpu_s:.2f} s of CPU)")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--observations", type=Path, help="repeat this stored case instead")
    stored = parser.parse_args().observations
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if stored:
            case = Observations.load(stored)
        else:
            write_simulation(
                directory / "case.mp4", Scenario(seed=1, duration_s=45), EyeRenderer(seed=1)
            )
            case = observe_video(VideoReader([directory / "case.mp4"]), Segmenter())
        repeat_observations(case, HOUR_S).save(directory / OBSERVATIONS_FILE)
        hour = run_timed("Loading", lambda: Observations.load(directory / OBSERVATIONS_FILE))
        findings = run_timed(f"All findings of {len(hour.frames):,} frames", lambda: find(hour))
        run_timed("Again, after a correction", lambda: find(hour, findings.steps[1:]))
        run_timed("Writing every file", lambda: write_results(directory, hour, findings))
        live = OnlineStepDetector()
        run_timed(
            "Live steps for 10,000 frames",
            lambda: [live.update(row) for row in hour.frames[:10_000]],
        )


if __name__ == "__main__":
    main()
