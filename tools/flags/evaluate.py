"""False flags on routine surgery, and drawn signs found: python -m tools.flags.evaluate DATA_DIR

Uses the scoring sets, which neither the model nor the thresholds were fitted on.
The signs are drawn, so those figures are synthetic.
"""

import argparse
from collections.abc import Iterable, Iterator
from itertools import cycle
from pathlib import Path

import numpy as np

from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.analysis.observation_builder import ObservationBuilder
from phacobox.analysis.pipeline import observe_video
from phacobox.analysis.verification.sam_rescoring import compute_sam_score
from phacobox.simulator.signs import SignSpec, draw_sign
from phacobox.surgery.complications.flags import Flag, find_complications
from phacobox.surgery.complications.kinds import CORTICAL_WASH, KINDS, PROLAPSE, RUPTURE
from phacobox.surgery.complications.scores import HALF_WINDOW_S
from phacobox.surgery.complications.verdicts import passes_sam
from phacobox.surgery.findings import find
from phacobox.surgery.observations import ObservationSource
from phacobox.surgery.steps.reader import read_steps
from phacobox.video.reader import VideoReader
from phacobox.vision.sam import SamModel
from phacobox.vision.segmenter import Segmenter
from tools.flags.frames import (
    VIDEO_FPS,
    ReferenceFrame,
    load_reference_frames,
    make_frame,
    simulate_camera_motion,
)

FPS = 5
CLEAN_S, DEADLINE_S, HELD_S = 1, 3, 3
TIME_LAPSE_STARTS_S = 27.67


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--trials", type=int, default=40, help="of each kind")
    parser.add_argument("--sam", type=Path, help="a SAM 2 directory: also count what it keeps")
    parser.add_argument("--only", choices=["routine", "drawn"])
    arguments = parser.parse_args()
    segmenter = Segmenter(callers=1)
    print(segmenter.model_name)
    if arguments.only != "drawn":
        for name, flags in find_routine_flags(arguments.data, segmenter):
            print(
                f"{name}: {len(flags)} flags",
                *(f"{x.kind} {x.score:.2f}" for x in flags),
                flush=True,
            )
    for kind in KINDS if arguments.only != "routine" else ():
        sam = arguments.sam and SamModel(arguments.sam)
        outcomes = list(
            run_synthetic_trials(arguments.data, kind, arguments.trials, segmenter, sam)
        )
        found, kept = np.sum(outcomes, axis=0)
        after_sam = f"; SAM 2 kept {kept}" if sam else ""
        print(f"{kind}: {found} of {len(outcomes)} flagged within {DEADLINE_S} s{after_sam}")


def find_routine_flags(
    data_directory: Path, segmenter: Segmenter
) -> Iterator[tuple[str, list[Flag]]]:
    labelled_steps = read_steps(data_directory / "clips" / "surgery-timelapse.steps.csv")
    for clip, steps in (("surgery-timelapse", labelled_steps), ("other-site-motion", None)):
        observations = observe_video(
            VideoReader([data_directory / "clips" / f"{clip}.mp4"]), segmenter
        )
        yield (
            f"{clip}, steps detected",
            find_complications(observations, find(observations).steps).flags,
        )
        if steps:
            yield f"{clip}, steps given", find_complications(observations, steps).flags
    washing = _select_wash_frames(data_directory)
    still = [[(frame.load_eye().rgb, i / FPS) for i in range(HELD_S * FPS)] for frame in washing]
    flags = [flag for images in still for flag in _detect_flags(images, segmenter)]
    yield f"{len(washing)} cortical-wash frames, each held for {HELD_S} s", flags
    rng = np.random.default_rng(0)
    moving = (
        simulate_camera_motion([frame.load_eye().rgb] * HELD_S * FPS, rng, FPS) for frame in washing
    )
    yield (
        "the same, moving",
        [flag for images in moving for flag in _detect_flags(images, segmenter)],
    )


def run_synthetic_trials(
    data_directory: Path, kind: str, trials: int, segmenter: Segmenter, sam: SamModel | None = None
) -> Iterator[tuple[bool, bool]]:
    """Yield whether each sign was flagged by the deadline, and whether SAM 2 kept the flag."""
    rng = np.random.default_rng(KINDS.index(kind))
    frames = _select_frames(data_directory, kind)
    for index in cycle(rng.permutation(len(frames))):
        eye = frames[index].load_eye()
        if (drawn := draw_sign(eye, SignSpec(kind, *rng.random(2)), rng)) is None:
            continue
        images = list(
            simulate_camera_motion([eye.rgb] * CLEAN_S * FPS + [drawn] * DEADLINE_S * FPS, rng, FPS)
        )
        flags = [
            x for x in _detect_flags(images, segmenter) if x.kind == kind and x.end_s > CLEAN_S
        ]
        yield (
            bool(flags),
            bool(flags and sam and _is_confirmed_by_sam(flags[0], images, segmenter, sam)),
        )
        if not (trials := trials - 1):
            return


def _select_frames(data_directory: Path, kind: str) -> list[ReferenceFrame]:
    """Return the frames of the search interval of `kind`, and those of the other site."""
    frames = load_reference_frames(data_directory / "frames" / "test")
    if kind == RUPTURE:
        frames = [frame for frame in frames if frame.contains_class(CORTICAL_WASH)]
    elif kind != PROLAPSE:
        frames = frames[frames.index(_select_wash_frames(data_directory)[0]) :]
    return frames + load_reference_frames(data_directory / "frames" / "other-site")


def _select_wash_frames(data_directory: Path) -> list[ReferenceFrame]:
    steps = read_steps(data_directory / "clips" / "surgery-timelapse.steps.csv")
    _, start_s, end_s = next(step for step in steps if step.step == CORTICAL_WASH)
    frames = load_reference_frames(data_directory / "frames" / "test")
    return [x for x in frames if start_s <= x.number / VIDEO_FPS - TIME_LAPSE_STARTS_S <= end_s]


def _detect_flags(images: Iterable[tuple[np.ndarray, float]], segmenter: Segmenter) -> list[Flag]:
    builder, duration_s = ObservationBuilder(), 0.0
    for analysis in FrameAnalyser(segmenter).analyse_frames(make_frame(*image) for image in images):
        builder.add_frame(analysis)
        duration_s = analysis.frame.time_s + 1 / FPS
    observations = builder.build_observations(ObservationSource(duration_s))
    return find_complications(observations, [(CORTICAL_WASH, 0, duration_s)]).flags


def _is_confirmed_by_sam(
    flag: Flag, images: list[tuple[np.ndarray, float]], segmenter: Segmenter, sam: SamModel
) -> bool:
    window = [make_frame(*x) for x in images if abs(x[1] - flag.frame_s) <= HALF_WINDOW_S]
    return passes_sam(
        compute_sam_score(list(FrameAnalyser(segmenter).analyse_frames(window)), sam, flag.kind)
    )


if __name__ == "__main__":
    main()
