"""Times the flags: python -m tools.flags.speed JOB DATA_DIR MODELS_DIR WORK_DIR

WORK_DIR caches a synthetic case between runs: 15 minutes of 1080p with five bursts of 30 fps, each
showing all three signs, which gives the most flags that a case can have.
"""

import argparse
import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage

import numpy as np

from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.analysis.pipeline import observe_video
from phacobox.analysis.verification.model_loader import open_sam, open_vlm
from phacobox.analysis.verification.qualification_examples import generate_synthetic_examples
from phacobox.analysis.verification.sam_rescoring import (
    analyse_scored_frames,
    crop_eye_image,
    rescore_frames,
)
from phacobox.analysis.verification.verifier import FlagVerifier
from phacobox.config.verification import VerificationSettings
from phacobox.simulator.signs import SignSpec, draw_sign
from phacobox.surgery.complications.flags import MAX_SEGMENTS, find_complications
from phacobox.surgery.complications.kinds import KINDS
from phacobox.surgery.complications.verification_result import VERIFICATION_FILE
from phacobox.video.reader import VideoReader
from phacobox.video.seek import make_interval_reader
from phacobox.video.writer import open_video_writer
from phacobox.vision.sam import SamPrompt
from phacobox.vision.sam_tracker import RECENT_MEMORIES
from phacobox.vision.segmenter import Segmenter
from phacobox.vision.vlm_prompts import query_complication
from tools.flags.frames import load_reference_frames, simulate_camera_motion

CASE_S, BURST_S, FPS = 900, 3, 30
STOCK_PX, TIMED_FRAMES = 1024, 2


def main() -> None:
    jobs = {
        "risks": measure_risk_scoring,
        "sam": measure_sam,
        "vlm": measure_vlm,
        "case": measure_case,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    for directory in ("data", "models", "work"):
        parser.add_argument(directory, type=Path)
    arguments = parser.parse_args()
    video = arguments.work / "case.mp4"
    if not video.exists():
        arguments.work.mkdir(parents=True, exist_ok=True)
        write_case(arguments.data, video)
    jobs[arguments.job](video, VerificationSettings(models=arguments.models))


def write_case(data: Path, file: Path) -> None:
    rng = np.random.default_rng(0)
    eye = load_reference_frames(data / "frames" / "test")[-1].load_eye()
    for kind in KINDS:
        drawn = draw_sign(eye, SignSpec(kind, 0.8, 1), rng)
        assert drawn is not None
        eye = replace(eye, rgb=drawn)
    with open_video_writer(file, (1920, 1080)) as write:
        for start_s in np.linspace(0, CASE_S - BURST_S, MAX_SEGMENTS):
            for rgb, time_s in simulate_camera_motion([eye.rgb] * BURST_S * FPS, rng, FPS):
                write(rgb, start_s + time_s)


def measure_risk_scoring(video: Path, _: VerificationSettings) -> None:
    """Measure CPU time on one thread, to separate scored from unscored frames."""
    analyser = FrameAnalyser(Segmenter(callers=1, threads=1))
    costs: dict[bool, list[float]] = {True: [], False: []}
    before = time.process_time()
    for frame in VideoReader([video]).read_frames(decoder_threads=1):
        costs[bool(len(analyser.analyse_frame(frame).risks))].append(time.process_time() - before)
        before = time.process_time()
    scored, plain = (1000 * np.mean(costs[key][1:]) for key in (True, False))
    lost = 1 - plain / (plain + (scored - plain) * len(costs[True]) / sum(map(len, costs.values())))
    print(
        f"{plain:.1f} core-ms a frame, {scored - plain:.1f} more if scored: {lost:.1%} of the speed"
    )


def measure_sam(video: Path, settings: VerificationSettings) -> None:
    """Two objects. Ours has its memory full, and blends and scores too; the stock model is timed
    on its first frames, before a full memory slows it further.
    """
    from tools.flags.reference import track_with_reference

    count = RECENT_MEMORIES + 1 + TIMED_FRAMES
    frames = VideoReader([video]).read_frames()
    analyses = list(islice(analyse_scored_frames(frames, Segmenter()), count))
    model = open_sam(settings)
    assert model
    ours = _time_iterations(rescore_frames(analyses, model, KINDS))[-TIMED_FRAMES:].mean()
    crops = (crop_eye_image(analysis, STOCK_PX) for analysis in analyses[: 1 + TIMED_FRAMES])
    images = [crop for crop in crops if crop is not None]
    clicks = [SamPrompt([(470, 512), (x, 512)], [(60, 512)]) for x in (560, 780)]
    stock = _time_iterations(track_with_reference(images, clicks, STOCK_PX))[-TIMED_FRAMES:].mean()
    print(f"ours {ours:.2f} s a frame, stock {stock:.2f} s: {stock / ours:.1f} times as fast")


def measure_vlm(_: Path, settings: VerificationSettings) -> None:
    model = open_vlm(settings)
    assert model
    with model:
        examples = generate_synthetic_examples()[::11]
        answers = (query_complication(model, x.kind, x.jpeg) for x in examples)
        print("seconds per query:", _time_iterations(answers).round(1))


def measure_case(video: Path, settings: VerificationSettings) -> None:
    segmenter, file = Segmenter(), video.with_name(VERIFICATION_FILE)
    observations = observe_video(VideoReader([video]), segmenter)
    file.unlink(missing_ok=True)
    start = time.perf_counter()
    verifier = FlagVerifier(make_interval_reader([video], [0]), segmenter, settings)
    verification = verifier.verify_flags(observations, [], file)
    elapsed_s = time.perf_counter() - start
    flags = find_complications(observations, [], verification).flags
    own, child = (getrusage(x).ru_maxrss // 1024 for x in (RUSAGE_SELF, RUSAGE_CHILDREN))
    print(
        f"{len(flags)} flags, {sum(bool(x.answer) for x in flags)} questions: {elapsed_s:.0f} s; "
        f"peak memory {own} MB, and {child} MB for the VLM"
    )


def _time_iterations(work: Iterable[object]) -> np.ndarray:
    return np.diff([time.perf_counter(), *(time.perf_counter() for _ in work)])


if __name__ == "__main__":
    main()
