"""When each instrument was at the eye, which gives insertions and idle time."""

import numpy as np

from phacobox.constants import INSTRUMENTS
from phacobox.surgery.eye_geometry import AT_EYE_RADII, EyeGeometry
from phacobox.surgery.metrics.intervals import FrameTiming, MetricPeriod, supports_total
from phacobox.surgery.metrics.trajectory import MIN_RUN_S
from phacobox.surgery.time_series import group_times
from phacobox.surgery.tracking import LandmarkTrack

MIN_ABSENCE_S = 1.0  # a shorter absence is a missed detection


class InstrumentPresence:
    def __init__(
        self, tracks: dict[str, LandmarkTrack], eye: EyeGeometry, timing: FrameTiming
    ) -> None:
        self._timing, self._is_observed = timing, eye.seen & timing.is_dense
        self._arrivals_s: dict[str, np.ndarray] = {}
        count_changes = np.zeros(len(timing.times_s) + 1, int)
        for name in tracks.keys() & INSTRUMENTS:
            track = tracks[name]
            distance_mm = np.abs(eye.to_eye_mm(track.frame, track.point))
            at_eye = distance_mm < AT_EYE_RADII * eye.limbus_mm / 2
            starts_s, ends_s = group_times(track.time_s[at_eye], MIN_ABSENCE_S)
            is_long_enough = ends_s - starts_s >= MIN_RUN_S
            starts_s, ends_s = starts_s[is_long_enough], ends_s[is_long_enough]
            # An arrival is timed a little late, so that it falls within the step that it begins.
            self._arrivals_s[name] = np.minimum(starts_s + 1, (starts_s + ends_s) / 2)
            count_changes[np.searchsorted(timing.times_s, starts_s)] += 1
            count_changes[np.searchsorted(timing.times_s, ends_s, "right")] -= 1
        self.is_busy = eye.seen & (np.cumsum(count_changes)[:-1] > 0)

    def is_measurable(self, period: MetricPeriod) -> bool:
        observed_s = self._timing.get_covered_s(period, self._is_observed)
        return supports_total(observed_s, period.duration_s)

    def count_insertions(self, period: MetricPeriod, name: str | None = None) -> int | None:
        """Count those of the instrument `name`, or of all instruments."""
        if not self.is_measurable(period):
            return None
        selected = [times for each, times in self._arrivals_s.items() if name in (None, each)]
        return sum(len(period.select_indices(times_s)) for times_s in selected)
