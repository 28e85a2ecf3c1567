"""Computes every metric of a case, for the whole case and for each step."""

import numpy as np

from phacobox.constants import ANATOMY, WHOLE_CASE
from phacobox.surgery.eye_geometry import EyeGeometry
from phacobox.surgery.metrics.definitions import LandmarkMetrics, StepMetrics, round_metrics
from phacobox.surgery.metrics.intervals import (
    FrameTiming,
    MetricPeriod,
    build_periods,
    supports_average,
    supports_total,
)
from phacobox.surgery.metrics.landmark import LandmarkMeter
from phacobox.surgery.metrics.presence import InstrumentPresence
from phacobox.surgery.metrics.view import ViewMeter
from phacobox.surgery.steps.timeline import Step, is_whole_operation
from phacobox.surgery.tracking import LandmarkTrack

# The tips that enter `tip_path_mm`. `tools.steps.known_paths` loses much of the others' paths.
SUMMED_TIPS = ("blade", "phaco", "second_instrument")
OPENING_STEPS = {"wounds", "capsulorhexis"}
CLOSING_STEPS = {"remove_viscoelastic", "close_wounds"}


class CaseMeter:
    def __init__(
        self,
        frames: np.ndarray,
        duration_s: float,
        eye: EyeGeometry,
        tracks: dict[str, LandmarkTrack],
    ) -> None:
        self._duration_s = duration_s
        self.timing = timing = FrameTiming(frames, duration_s)
        self.view = ViewMeter(frames, eye, timing, tracks.get("phaco"))
        self.landmarks = {
            name: LandmarkMeter(name, track, eye, timing, frames["size"])
            for name, track in tracks.items()
        }
        self._presence = InstrumentPresence(tracks, eye, timing)

    def measure(
        self, steps: list[Step], with_instruments: bool
    ) -> tuple[list[LandmarkMetrics], list[StepMetrics]]:
        """Without `with_instruments`, every metric of the instruments is left as None."""
        landmark_rows, step_rows = [], []
        for period in map(self.timing.exclude_gaps, build_periods(steps, self._duration_s)):
            rows = [meter.measure(period) for meter in self.landmarks.values()]
            tips = [row for row in rows if row.landmark not in ANATOMY and row.seen_pct]
            # A recording that starts early or stops late must not add to the idle time.
            is_operation = period.name == WHOLE_CASE and _has_start_and_end(steps)
            summed = period
            if is_operation:
                summed = MetricPeriod(WHOLE_CASE, np.array([[steps[0].start_s, steps[-1].end_s]]))
                summed = self.timing.exclude_gaps(summed)
            summary = self.view.measure_view(summed)
            summary.duration_s = period.duration_s
            summary.operating_s = summed.duration_s if is_operation else None
            if with_instruments:
                self.view.measure_instruments(summary, summed, self._presence)
                self._sum_tips(summary, period, tips)
                for tip in tips:
                    tip.insertions = self._presence.count_insertions(summed, tip.landmark)
            else:
                tips = [LandmarkMetrics(tip.step, tip.landmark) for tip in tips]
            landmark_rows += [row for row in rows if row.landmark in ANATOMY] + tips
            step_rows.append(round_metrics(summary))
        return [round_metrics(row) for row in landmark_rows], step_rows

    def _sum_tips(
        self, summary: StepMetrics, period: MetricPeriod, tips: list[LandmarkMetrics]
    ) -> None:
        """Lost tracking must not read as a shorter path, so then there is no sum."""
        tips = [tip for tip in tips if tip.landmark in SUMMED_TIPS]
        measured = [tip for tip in tips if tip.path_on_eye_mm is not None]
        seen_s = sum(tip.seen_pct or 0 for tip in tips) / 100 * self.timing.get_covered_s(period)
        tracked_s = sum(tip.tracked_s or 0 for tip in measured)
        duration_s = summary.operating_s or period.duration_s
        if supports_total(tracked_s, seen_s) and supports_average(tracked_s, duration_s):
            summary.tip_path_mm = sum(tip.path_on_eye_mm or 0 for tip in measured)
            summary.tip_smoothness = max(measured, key=lambda tip: tip.seen_pct or 0).smoothness


def _has_start_and_end(steps: list[Step]) -> bool:
    names = {step.step for step in steps}
    return is_whole_operation(names) and bool(names & OPENING_STEPS and names & CLOSING_STEPS)
