"""Scores step detection, confidence and tracking quality.

Usage: python -m tools.steps.score DATA_DIR [--left-out MODEL COCO_DIR [SURGERY ...]] [--time-lapse]
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from phacobox.analysis.pipeline import observe_video
from phacobox.constants import STEPS
from phacobox.surgery.calibration import load_calibration
from phacobox.surgery.findings import find
from phacobox.surgery.result_schema import MIN_CONFIDENCE
from phacobox.surgery.steps.adaptation import CorrectedCase, cross_validate
from phacobox.surgery.steps.online import OnlineStepDetector
from phacobox.surgery.steps.reader import read_steps
from phacobox.surgery.steps.timeline import compute_accuracy, get_step_indices
from phacobox.surgery.tracking_quality import estimate_frame_error, grade_tracking
from phacobox.video.reader import VideoReader
from phacobox.vision.segmenter import Segmenter
from tools.steps.left_out import LeftOutSet, create_parser, observe_left_out
from tools.steps.priors import fit_priors
from tools.steps.timelines import SurgeryTimeline, get_steps, read_timelines
from tools.steps.trials import ERROR_LEVELS, Trial, generate_trials, generate_unit_trials

SEED, TRIAL_COUNT = 2, 15
MIN_REAL_FRAMES = 8
UNIT_COUNT, CORRECTED_COUNT, LATER_COUNT = 4, 5, 5


def print_row(*cells: object) -> None:
    texts = (f"{cell:.1%}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def score_trials(trials: Iterable[Trial]) -> None:
    accuracies, calibration = defaultdict(list), load_calibration()
    steps: dict[str, list[tuple[bool, float, float]]] = defaultdict(list)
    for trial in trials:
        detection = trial.detect_steps(calibration)
        accuracies[trial.group].append(
            compute_accuracy(trial.truth, detection.steps, trial.times_s)
        )
        steps[trial.group] += zip(
            calibration.step_confidence.predict(detection.features) >= MIN_CONFIDENCE,
            trial.compute_precisions(detection.steps),
            [step.end_s - step.start_s for step in detection.steps],
            strict=True,
        )
    for group, values in accuracies.items():
        is_confident, precisions, durations_s = np.array(steps[group]).T
        precision = precisions @ is_confident / is_confident.sum() if is_confident.any() else "–"
        coverage = durations_s @ is_confident / durations_s.sum()
        print_row(group, np.mean(values), np.quantile(values, 1 / 7), precision, coverage)


def build_real_trials(sets: list[LeftOutSet], timelines: list[SurgeryTimeline]) -> Iterable[Trial]:
    for timeline in (t for t in timelines if t.source == "CATARACTS"):
        for left_out in (s for s in sets if not s.degradation):
            frames = left_out.frames[left_out.labels["surgery"] == f"cadis-{timeline.name}"]
            if len(frames) >= MIN_REAL_FRAMES:
                priors = fit_priors([other for other in timelines if other is not timeline])
                group = f"real, CaDIS {timeline.name}, {len(frames)} frames"
                yield Trial(group, frames, get_steps(timeline.samples), priors)


def score_online(trials: list[Trial]) -> None:
    """Run each trial as live video, followed by the next as a new patient."""
    accuracies, false_count = [], 0
    delays_s: list[float] = []
    for trial, following in zip(trials, trials[1:] + trials[:1], strict=True):
        detector, expected = (
            OnlineStepDetector(priors=trial.priors),
            get_step_indices(trial.truth, trial.times_s),
        )
        names = [detector.update(row) for row in trial.frames]
        actual = np.array([STEPS.index(name) if name else -1 for name in names])
        accuracies.append(np.mean((actual == expected)[expected >= 0]))
        false_count += detector.restart_time_s is not None
        detector.restart_time_s, frames = None, following.frames.copy()
        frames["time_s"] += trial.duration_s
        for row in frames:
            detector.update(row)
            if detector.restart_time_s is not None:
                delays_s.append(row["time_s"] - detector.restart_time_s)
                break
    print(
        f"Live: {np.mean(accuracies):.1%} of frames right. A new operation was detected after "
        f"{len(delays_s)} of {len(trials)}, a median {np.median(delays_s):.0f} s after its "
        f"incision, and {false_count} times within one."
    )


def score_adaptation(timelines: list[SurgeryTimeline]) -> None:
    results = []
    for unit in range(UNIT_COUNT):
        trials = list(generate_unit_trials(timelines, CORRECTED_COUNT + LATER_COUNT, SEED + unit))
        default = trials[0].priors
        cases = [CorrectedCase(trial.frames, trial.truth, default) for trial in trials]
        adaptation = cross_validate(cases[:CORRECTED_COUNT], default)
        used = (adaptation and adaptation.priors) or default
        later = [
            [case.compute_accuracy(p) for p in (default, used)] for case in cases[CORRECTED_COUNT:]
        ]
        results.append([*np.mean(later, axis=0), used is not default])
    before, after, adopted = np.mean(results, axis=0)
    print(
        f"After {CORRECTED_COUNT} corrected cases, {adopted:.0%} of {UNIT_COUNT} simulated units "
        f"adopt their own priors; later cases go from {before:.1%} to {after:.1%}."
    )


def score_time_lapse(clips: Path) -> None:
    observations = observe_video(VideoReader([clips / "surgery-timelapse.mp4"]), Segmenter())
    truth, findings = read_steps(clips / "surgery-timelapse.steps.csv"), find(observations)
    accuracy = compute_accuracy(truth, findings.steps, observations.frames["time_s"])
    print(f"Time-lapse: {accuracy:.1%} of frames right; tracking is {findings.tracking_quality}.")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--time-lapse", action="store_true", help="score only this scoring set")
    arguments = parser.parse_args()
    if arguments.time_lapse:
        return score_time_lapse(arguments.data / "clips")
    timelines = read_timelines(arguments.data)
    sets = observe_left_out(arguments)
    print_row("Frames", "Degradation", "With an instrument error", "Estimated", "Tracking quality")
    for each in sets:
        error = estimate_frame_error(each.frames, load_calibration())
        print_row(
            each.name,
            each.degradation,
            each.labels["is_wrong"].mean(),
            error,
            grade_tracking(error),
        )
    print_row(
        "Trials", "Frames right", "Typical worst of six", "Confident steps right", "Time in them"
    )
    score_trials(build_real_trials(sets, timelines))
    for level in ERROR_LEVELS:
        score_trials(generate_trials(timelines, level, TRIAL_COUNT, SEED))
    score_online(list(generate_trials(timelines, "unseen", TRIAL_COUNT, SEED, ["whole"], fps=5)))
    return score_adaptation(timelines)


if __name__ == "__main__":
    main()
