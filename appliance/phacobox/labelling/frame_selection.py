"""Selects the most informative frames to label, from stored observations alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phacobox.constants import ANATOMY, DETECTION_THRESHOLD, INSTRUMENTS, LIMBUS

CANDIDATE_INTERVAL_S = 0.5  # Each interval is one candidate.
MIN_SEPARATION_S = 3.0  # Closer frames of one case are near duplicates.
SIMILARITY_DECAY_S = 30.0
EYE_MARGIN_S = 10.0
MIN_EYE_FRACTION = 0.2  # Below this, detection has failed, and any frame may show the eye.
MIN_COVERAGE_SCORE = 0.25  # The lowest score at which a frame covers an instrument.
BASE_PRIORITY = 0.05  # Relative to a frame with the least labelled instrument.


class SelectedFrame(NamedTuple):
    case_id: str
    time_s: float
    uncertainty: float  # 0 to 1
    instrument: str  # The instrument that it was selected to cover, if any.


@dataclass(frozen=True)
class FrameCandidates:
    time_s: np.ndarray
    uncertainty: np.ndarray
    sharpness: np.ndarray  # A blurred frame cannot be labelled, however uncertain the model is.
    instrument_scores: np.ndarray  # For each candidate and instrument, from 0 to 1.


def find_candidates(frames: np.ndarray) -> FrameCandidates:
    """Score each interval's middle frame by the whole interval: flicker is uncertainty too."""
    intervals = (frames["time_s"] / CANDIDATE_INTERVAL_S).astype(int)
    _, starts, counts = np.unique(intervals, return_index=True, return_counts=True)
    scores, middles = frames["score"].astype(np.float32), frames[starts + counts // 2]
    mean = np.add.reduceat(scores, starts) / counts[:, None]
    class_uncertainty = 4 * mean * (1 - mean)
    class_uncertainty[:, : len(ANATOMY)] = np.maximum(class_uncertainty, 1 - mean)[
        :, : len(ANATOMY)
    ]  # Anatomy is always present.
    uncertainty = (
        class_uncertainty[:, : len(ANATOMY)].max(axis=1)
        + class_uncertainty[:, len(ANATOMY) :].max(axis=1)
    ) / 2
    focus = middles["focus"]
    median_focus = np.median(focus[focus > 0]) if (focus > 0).any() else 1.0
    sharpness = np.nan_to_num(np.clip(focus / median_focus, 0, 1) ** 2, nan=0.5)
    instrument_scores = middles["score"][:, len(ANATOMY) :].astype(np.float32)
    kept = _find_surgery_frames(middles)
    covering = np.where(
        instrument_scores >= MIN_COVERAGE_SCORE,
        np.minimum(instrument_scores / DETECTION_THRESHOLD, 1),
        0,
    )
    return FrameCandidates(
        middles["time_s"][kept], uncertainty[kept], sharpness[kept], covering[kept]
    )


def select_frames(
    cases: Mapping[str, FrameCandidates],
    existing_times_s: Mapping[str, Sequence[float]],
    class_counts: Mapping[str, int],
    count: int,
) -> list[SelectedFrame]:
    """Select greedily, given the times and the per-class counts of the frames labelled so far."""
    novelty = {case_id: np.ones(len(case.time_s)) for case_id, case in cases.items()}
    counts_by_case: Counter[str] = Counter()
    label_counts = np.array([class_counts.get(name, 0) for name in INSTRUMENTS], float)
    is_available = np.any(
        [
            np.zeros(len(label_counts)),
            *(case.instrument_scores.any(axis=0) for case in cases.values()),
        ],
        0,
    )

    def mark_selected(case_id: str, time_s: float) -> None:
        gap_s = np.abs(cases[case_id].time_s - time_s)
        dissimilarity = np.where(
            gap_s < MIN_SEPARATION_S, 0, 1 - 0.7 * np.exp(-gap_s / SIMILARITY_DECAY_S)
        )
        novelty[case_id] = np.minimum(novelty[case_id], dissimilarity)
        counts_by_case[case_id] += 1

    for case_id in cases:
        for time_s in existing_times_s.get(case_id, ()):
            mark_selected(case_id, time_s)
    selected: list[SelectedFrame] = []
    while len(selected) < count:
        best = (0.0, "", 0)
        min_count = label_counts[is_available].min(initial=label_counts.max())
        need = is_available * ((0.25 + min_count) / (0.25 + label_counts)) ** 2
        for case_id, case in cases.items():
            cover = (case.instrument_scores * need).max(axis=1, initial=0)
            priority = (0.25 + case.uncertainty) * (BASE_PRIORITY + cover) * (0.1 + case.sharpness)
            priority = priority * novelty[case_id] / (1 + counts_by_case[case_id])
            if priority.size:
                best = max(best, (float(priority.max()), case_id, int(priority.argmax())))
        if not best[0]:
            break
        _, case_id, row = best
        case = cases[case_id]
        covered = case.instrument_scores[row] * need
        instrument = INSTRUMENTS[covered.argmax()] if covered.any() else ""
        time_s, uncertainty = float(case.time_s[row]), float(case.uncertainty[row])
        selected.append(SelectedFrame(case_id, time_s, uncertainty, instrument))
        label_counts += case.instrument_scores[row] > 0
        mark_selected(case_id, time_s)
    return selected


def _find_surgery_frames(frames: np.ndarray) -> np.ndarray:
    """Frames before the first eye detection or after the last may show a face or the room."""
    times_s, eye_visible = frames["time_s"], frames["score"][:, LIMBUS] >= DETECTION_THRESHOLD
    if eye_visible.sum() <= MIN_EYE_FRACTION * len(eye_visible):
        return np.ones(len(eye_visible), bool)
    before_s = np.maximum.accumulate(np.where(eye_visible, times_s, -np.inf))
    after_s = np.minimum.accumulate(np.where(eye_visible, times_s, np.inf)[::-1])[::-1]
    return after_s - before_s <= 2 * EYE_MARGIN_S
