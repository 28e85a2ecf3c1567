"""Measures the signs of one frame, as a RISK_DTYPE record."""

from collections.abc import Callable, Mapping

import numpy as np

from phacobox.surgery.complications.kinds import KINDS, PROLAPSE, RUPTURE, VITREOUS
from phacobox.surgery.observations import MAX_SIGNS, RISK_DTYPE
from phacobox.vision.signs.capsule_tear import find_tears
from phacobox.vision.signs.eye_crop import ComplicationSign, EyeCrop
from phacobox.vision.signs.iris_prolapse import find_prolapses
from phacobox.vision.signs.pupil_peak import find_peaks

SignDetector = Callable[[EyeCrop], list[ComplicationSign] | None]  # None: not measurable.
DETECTORS: dict[str, SignDetector] = {
    PROLAPSE: find_prolapses,
    RUPTURE: find_tears,
    VITREOUS: find_peaks,
}


def measure_signs(
    time_s: float, eye_crop: EyeCrop | None, detectors: Mapping[str, SignDetector] = DETECTORS
) -> np.ndarray:
    row = np.zeros(1, RISK_DTYPE)
    row["time_s"], row["size"] = time_s, np.nan
    for kind, detect in detectors.items():
        if eye_crop and (signs := detect(eye_crop)) is not None:
            sizes, positions = (row[name][0, KINDS.index(kind)] for name in ("size", "place"))
            sizes[:] = 0
            for rank, sign in enumerate(sorted(signs, reverse=True)[:MAX_SIGNS]):
                sizes[rank], positions[rank] = max(sign.size, 0), sign.position
    return row
