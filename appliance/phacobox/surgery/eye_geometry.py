"""The position and scale of the eye, which convert pixels to millimetres."""

from dataclasses import dataclass

import numpy as np

from phacobox.constants import DETECTION_THRESHOLD, LIMBUS, PUPIL
from phacobox.surgery.time_series import (
    apply_median_filter,
    compute_binned_medians,
    find_runs,
    get_median_interval_s,
    group_times,
    to_complex,
)

AT_EYE_RADII = 1.35  # a scleral tunnel lies within this, and a lid speculum beyond it
SCALE_BIN_S = 0.3
# An eye is a pupil inside a limbus. Fewer such frames than this are false positives.
MIN_EYE_FRACTION, MIN_EYE_DURATION_S = 0.2, 5.0
# Width over height of the pupil and the limbus. By surgery, the medians of undistorted training
# frames span 0.96 to 1.12 and 1.01 to 1.16; a width of three quarters gives at most 0.86 and 0.91.
MIN_EYE_ASPECTS, MAX_EYE_ASPECTS = (0.87, 0.92), (1.2, 1.2)


@dataclass(frozen=True)
class EyeGeometry:
    """Each array has one value per frame."""

    limbus_mm: float
    seen: np.ndarray
    centre: np.ndarray  # of the limbus, as x + iy pixels
    px_per_mm: np.ndarray  # median-filtered, and interpolated over frames with no eye

    def to_eye_mm(self, frame: np.ndarray, point: np.ndarray) -> np.ndarray:
        """Return `point` relative to the limbus centre in `frame`; NaN with no limbus."""
        return np.asarray((to_complex(point) - self.centre[frame]) / self.px_per_mm[frame])


def estimate_eye_geometry(frames: np.ndarray, limbus_mm: float) -> EyeGeometry | None:
    seen = frames["score"][:, LIMBUS] >= DETECTION_THRESHOLD
    centre = np.where(seen, to_complex(frames["point"][:, LIMBUS]), np.nan)
    diameter = frames["axes"][:, LIMBUS, 0].astype(float)
    seen &= diameter > 0
    pupil_inside = np.abs(to_complex(frames["point"][:, PUPIL]) - centre) < diameter / 2
    is_complete = seen & pupil_inside & (frames["score"][:, PUPIL] >= DETECTION_THRESHOLD)
    if not is_complete.any():
        return None
    times_s = frames["time_s"]
    if (
        is_complete.mean() < MIN_EYE_FRACTION
        and _get_longest_interval_s(times_s, is_complete) < MIN_EYE_DURATION_S
    ):
        return None
    px_per_mm = np.empty(len(frames))
    width = frames["size"][:, 0].astype(float)
    for start, stop in zip(*find_runs(width), strict=True):  # each resolution has its own scale
        rows = np.flatnonzero(seen[start:stop]) + start
        rows = rows if len(rows) else np.flatnonzero(seen)
        bins_s, relative_sizes = compute_binned_medians(
            times_s[rows], diameter[rows] / width[rows], SCALE_BIN_S
        )
        gaps_s = np.diff(bins_s, prepend=-np.inf, append=np.inf)
        has_neighbours = np.minimum(gaps_s[:-1], gaps_s[1:]) < 3 * SCALE_BIN_S
        relative_sizes = np.where(
            has_neighbours, apply_median_filter(relative_sizes), relative_sizes
        )
        px_per_mm[start:stop] = np.interp(times_s[start:stop], bins_s, relative_sizes)
    return EyeGeometry(limbus_mm, seen, centre, px_per_mm * width / limbus_mm)


def measure_eye_aspect(frames: np.ndarray) -> np.ndarray:
    """Return the width over the height of the pupil and the limbus, in frames that show both."""
    labels = [PUPIL, LIMBUS]
    is_usable = (frames["score"][:, labels] >= DETECTION_THRESHOLD).all(axis=1)
    is_usable &= (frames["axes"][:, labels] > 0).all(axis=(1, 2))
    major, minor = frames["axes"][is_usable][:, labels].T
    angle = np.radians(frames["angle_deg"][is_usable][:, labels].T.astype(float))
    width = np.hypot(major * np.cos(angle), minor * np.sin(angle))
    height = np.hypot(major * np.sin(angle), minor * np.cos(angle))
    return np.asarray(width / height).T


def is_distorted(aspects: np.ndarray) -> bool:
    """Whether the pupil and the limbus are both elongated along one frame axis, in most frames.

    An eyelid flattens only the limbus, and a tilt of the eye does not last.
    """
    if not len(aspects):
        return False
    medians = np.median(aspects, axis=0)
    return bool((medians < MIN_EYE_ASPECTS).all() or (medians > MAX_EYE_ASPECTS).all())


def _get_longest_interval_s(times_s: np.ndarray, present: np.ndarray) -> float:
    starts_s, ends_s = group_times(times_s[present], max(0.5, 2 * get_median_interval_s(times_s)))
    return float((ends_s - starts_s).max())
