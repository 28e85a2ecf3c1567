"""The periods that metrics are given for, and the rule for when a metric is not measured.

A metric is measured only if the data that it needs covers enough of the time that it describes.
"""

from dataclasses import dataclass

import numpy as np

from phacobox.constants import STEPS, WHOLE_CASE
from phacobox.surgery.metrics.trajectory import MAX_GAP_S
from phacobox.surgery.steps.timeline import Step
from phacobox.surgery.time_series import apply_median_filter, find_video_gaps

# Missing time makes a total too small, but only makes an average less certain.
MIN_TOTAL_COVERAGE, MIN_AVERAGE_COVERAGE = 0.75, 0.25
MAX_DENSE_INTERVAL_S = 0.26  # four frames a second


def supports_total(covered_s: float, duration_s: float) -> bool:
    return bool(covered_s > 0 and covered_s >= MIN_TOTAL_COVERAGE * duration_s)


def supports_average(covered_s: float, duration_s: float) -> bool:
    return bool(covered_s > 0 and covered_s >= MIN_AVERAGE_COVERAGE * duration_s)


@dataclass(frozen=True)
class MetricPeriod:
    """The whole case, or every occurrence of one step."""

    name: str
    spans_s: np.ndarray  # rows of start and end

    @property
    def duration_s(self) -> float:
        return float(np.diff(self.spans_s).sum())

    def select_indices(self, times_s: np.ndarray) -> np.ndarray:
        """Return the indices of the sorted `times_s` that lie in this period."""
        return np.concatenate([np.arange(*ends) for ends in np.searchsorted(times_s, self.spans_s)])


def build_periods(steps: list[Step], duration_s: float) -> list[MetricPeriod]:
    spans = {name: [step[1:] for step in steps if step.step == name] for name in STEPS}
    named = {WHOLE_CASE: [(0.0, duration_s)], **spans}
    return [MetricPeriod(name, np.array(rows)) for name, rows in named.items() if rows]


class FrameTiming:
    """The time that each frame covers. Each array has one value per frame."""

    def __init__(self, frames: np.ndarray, duration_s: float) -> None:
        self.times_s = frames["time_s"].copy()
        intervals_s = np.maximum(np.diff(self.times_s, append=duration_s), 0)
        median_s = apply_median_filter(intervals_s)
        is_gap = intervals_s > np.maximum(3 * median_s, MAX_GAP_S)
        self.durations_s = np.where(is_gap, median_s, intervals_s)

        self.gaps_s = find_video_gaps(self.times_s)

        self.is_new = ~frames["is_repeat"]
        self.is_new[0] = True
        image_indices = np.cumsum(self.is_new) - 1
        # How long the frame's image is shown, including its repeats.
        self.image_durations_s = np.bincount(image_indices, self.durations_s)[image_indices]
        self.is_dense = (median_s <= MAX_DENSE_INTERVAL_S) & (self.image_durations_s <= MAX_GAP_S)

    def exclude_gaps(self, period: MetricPeriod) -> MetricPeriod:
        """Time without video is not operating time."""
        edges_s = [[x, *self.gaps_s.ravel().clip(x, y), y] for x, y in period.spans_s]
        spans_s = np.reshape(edges_s, (-1, 2))
        spans_s = spans_s[spans_s[:, 1] > spans_s[:, 0]]
        return MetricPeriod(period.name, spans_s) if len(spans_s) else period

    def get_covered_s(self, period: MetricPeriod, is_selected: np.ndarray | None = None) -> float:
        """Return the time in `period` that has frames, or that has selected frames."""
        rows = period.select_indices(self.times_s)
        return float(
            self.durations_s[rows if is_selected is None else rows[is_selected[rows]]].sum()
        )

    def get_percentage(self, period: MetricPeriod, is_selected: np.ndarray) -> float | None:
        """Return the selected frames' share of the time in `period` that has frames."""
        covered_s = self.get_covered_s(period)
        return 100 * self.get_covered_s(period, is_selected) / covered_s if covered_s else None

    def supports_motion(self, period: MetricPeriod) -> bool:
        duration_s = self.exclude_gaps(period).duration_s
        return supports_total(self.get_covered_s(period, self.is_dense), duration_s)
