"""Metrics of time, of the view through the microscope, and of the pupil."""

import numpy as np

from phacobox.constants import DETECTION_THRESHOLD, PUPIL
from phacobox.surgery.eye_geometry import EyeGeometry
from phacobox.surgery.metrics.definitions import StepMetrics
from phacobox.surgery.metrics.intervals import (
    FrameTiming,
    MetricPeriod,
    supports_average,
    supports_total,
)
from phacobox.surgery.metrics.iris_proximity import is_near_iris
from phacobox.surgery.metrics.presence import InstrumentPresence
from phacobox.surgery.time_series import apply_median_filter, compute_binned_medians, to_complex
from phacobox.surgery.tracking import LandmarkTrack

SHARP_QUANTILE, IN_FOCUS_FRACTION = 0.75, 0.7
# 99% of real training frames are above 0.35; blurred with a sigma of 0.1 mm, 99% are below 0.31.
MIN_FOCUS = 0.32
PUPIL_BIN_S = 1.0
MIN_SAMPLE_COUNT = 3  # distinct images for a variation, and pupil bins for a minimum
MIN_PHACO_S = 1.0


class ViewMeter:
    def __init__(
        self, frames: np.ndarray, eye: EyeGeometry, timing: FrameTiming, phaco: LandmarkTrack | None
    ) -> None:
        self._eye, self._timing = eye, timing
        self._has_pupil = eye.seen & (frames["score"][:, PUPIL] >= DETECTION_THRESHOLD)
        # The long axis, which a tilted eye does not shorten.
        pupil_mm = (frames["axes"][:, PUPIL, 0] / eye.px_per_mm)[self._has_pupil]
        bins_s, medians = compute_binned_medians(
            timing.times_s[self._has_pupil], pupil_mm, PUPIL_BIN_S
        )
        self.pupil = np.array([bins_s, apply_median_filter(medians)])  # times and diameters

        content = frames["picture"].astype(np.float32)
        centre = to_complex(content[:, :2] + (content[:, 2:] - 1) / 2)
        self._off_centre_mm = np.abs(eye.centre - centre) / eye.px_per_mm
        self._zoom = eye.px_per_mm / frames["size"][:, 1]
        self._has_focus = eye.seen & np.isfinite(frames["focus"])
        focus = frames["focus"][self._has_focus]
        relative_floor = IN_FOCUS_FRACTION * np.quantile(focus, SHARP_QUANTILE) if len(focus) else 0
        self._is_sharp = self._has_focus & (frames["focus"] >= max(relative_floor, MIN_FOCUS))

        self._has_phaco, self._is_near_iris = np.zeros((2, len(frames)), bool)
        if phaco:
            is_near = is_near_iris(frames[phaco.frame], eye.limbus_mm, phaco)
            self._has_phaco[phaco.frame] = True
            self._is_near_iris[phaco.frame] = apply_median_filter(is_near.view(np.uint8))

    def measure_view(self, period: MetricPeriod) -> StepMetrics:
        timing, row = self._timing, StepMetrics(period.name, period.duration_s)
        row.eye_seen_pct = timing.get_percentage(period, self._eye.seen)
        covered_s = timing.get_covered_s(period)
        if supports_average(timing.get_covered_s(period, self._eye.seen), covered_s):
            rows = period.select_indices(timing.times_s)
            rows = rows[self._eye.seen[rows]]
            row.off_centre_mm = np.average(
                self._off_centre_mm[rows], weights=timing.durations_s[rows]
            )
            if timing.is_new[rows].sum() >= MIN_SAMPLE_COUNT:
                row.zoom_variation_pct = 100 * self._zoom[rows].std() / self._zoom[rows].mean()
        if supports_average(focus_s := timing.get_covered_s(period, self._has_focus), covered_s):
            row.in_focus_pct = 100 * timing.get_covered_s(period, self._is_sharp) / focus_s
        pupil_mm = self.pupil[1, period.select_indices(self.pupil[0])]
        if len(pupil_mm) and supports_average(
            timing.get_covered_s(period, self._has_pupil), covered_s
        ):
            row.pupil_mm = np.median(pupil_mm)
            row.pupil_min_mm = pupil_mm.min() if len(pupil_mm) >= MIN_SAMPLE_COUNT else None
        return row

    def measure_instruments(
        self, row: StepMetrics, period: MetricPeriod, presence: InstrumentPresence
    ) -> None:
        if not presence.is_measurable(period):
            return
        timing = self._timing
        row.idle_s = timing.get_covered_s(period, self._eye.seen & ~presence.is_busy)
        row.instrument_seen_pct = timing.get_percentage(period, presence.is_busy)
        row.instrument_insertions = presence.count_insertions(period)
        phaco_s = timing.get_covered_s(period, self._has_phaco)
        observed_s = timing.get_covered_s(period, self._has_phaco & self._has_pupil)
        if phaco_s >= MIN_PHACO_S and supports_total(observed_s, phaco_s):
            row.near_iris_s = timing.get_covered_s(period, self._is_near_iris & self._eye.seen)
