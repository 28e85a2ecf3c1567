"""The one definition of "phaco tip near the iris", for live alerts and for the metric."""

import numpy as np

from phacobox.constants import CLASS_INDEX, DETECTION_THRESHOLD, LIMBUS, PUPIL, TYPICAL_LIMBUS_MM
from phacobox.surgery.time_series import to_complex
from phacobox.surgery.tracking import LandmarkTrack

NEAR_IRIS_MM = 0.5
WOUND_SECTOR_DEG = 45  # to each side of the shaft
PHACO = CLASS_INDEX["phaco"]


def is_near_iris(
    frames: np.ndarray, limbus_mm: float | None = None, phaco: LandmarkTrack | None = None
) -> np.ndarray:
    """Return, by frame, whether the tip is within NEAR_IRIS_MM of the pupil's edge or beyond it.

    The sector under the wound is excluded, since the tip must cross the iris there.
    `phaco` is a track with one tip per row, which replaces the row's detection.
    """
    frames = np.atleast_1d(frames)
    seen, points = (
        frames["score"].astype(np.float32) >= DETECTION_THRESHOLD,
        to_complex(frames["point"]),
    )
    tip = (
        np.where(seen[:, PHACO], points[:, PHACO], np.nan)
        if phaco is None
        else to_complex(phaco.point)
    )
    heading_deg = frames["angle_deg"][:, PHACO] if phaco is None else phaco.angle_deg
    offset, limbus_px = tip - points[:, PUPIL], frames["axes"][:, LIMBUS, 0]
    bearing = np.angle(offset)
    semi_major, semi_minor = frames["axes"][:, PUPIL].T / 2
    relative_angle = bearing - np.radians(frames["angle_deg"][:, PUPIL], dtype=np.float32)
    pupil_radius = (
        semi_major
        * semi_minor
        / np.maximum(
            np.hypot(semi_minor * np.cos(relative_angle), semi_major * np.sin(relative_angle)), 1e-6
        )
    )
    near = pupil_radius - np.abs(offset) < NEAR_IRIS_MM * limbus_px / (
        limbus_mm or TYPICAL_LIMBUS_MM
    )
    alignment = np.cos(bearing - np.radians(heading_deg, dtype=np.float32))
    in_wound_sector = alignment < -np.cos(np.radians(WOUND_SECTOR_DEG))
    inside_limbus = np.abs(tip - points[:, LIMBUS]) < limbus_px / 2
    return np.asarray(seen[:, PUPIL] & seen[:, LIMBUS] & inside_limbus & near & ~in_wound_sector)
