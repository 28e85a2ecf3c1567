"""A columnar batch of eyes. Models take left eyes mirrored into right-eye coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from phacobox.iol.quantities import CORE_QUANTITIES, OPTIONAL_QUANTITIES

# For each Cartesian component: its magnitude and axis quantities, and 0 for X or 1 for Y.
COMPONENTS = {
    f"{vector}_{letter}_{unit}": (f"{vector}_{unit}", f"{vector}_axis_deg", index)
    for prefix in ("", "post_")
    for vector, unit in ((f"{prefix}decentration", "mm"), (f"{prefix}tilt", "deg"))
    for index, letter in enumerate("xy")
}
_PREOPERATIVE_COMPONENTS = [name for name in COMPONENTS if not name.startswith("post_")]
PREDICTORS = (*CORE_QUANTITIES[:3], *_PREOPERATIVE_COMPONENTS, *OPTIONAL_QUANTITIES)


@dataclass(frozen=True)
class EyeBatch:
    is_left: np.ndarray  # bool
    values: dict[str, np.ndarray]  # by quantity or exclusion, as measured; NaN if missing

    def __len__(self) -> int:
        return len(self.is_left)

    def take(self, selection: np.ndarray) -> "EyeBatch":
        values = {name: column[selection] for name, column in self.values.items()}
        return EyeBatch(self.is_left[selection], values)

    def mirror_left_eyes(self, vectors: np.ndarray) -> np.ndarray:
        """Negate X in left eyes, which converts to or from right-eye coordinates."""
        return np.where(self.is_left[:, None], vectors * (-1, 1), vectors)

    def to_right_eye_matrix(self, names: Sequence[str]) -> np.ndarray:
        """Return a column for each quantity or component in `names`."""
        columns = np.empty((len(self), len(names)))
        for column, name in zip(columns.T, names, strict=True):
            if name in COMPONENTS:
                magnitude, axis, component_index = COMPONENTS[name]
                vectors = from_polar(self.values[magnitude], self.values[axis])
                column[:] = self.mirror_left_eyes(vectors)[:, component_index]
            else:
                column[:] = self.values[name]
        return columns


def from_polar(magnitude: np.ndarray, axis_deg: np.ndarray) -> np.ndarray:
    axis = np.radians(axis_deg)
    return np.stack([magnitude * np.cos(axis), magnitude * np.sin(axis)], axis=-1)


def to_polar(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return magnitudes, and axes in [0, 360) rounded to 0.01°."""
    x, y = vectors.T
    return np.hypot(x, y), (np.degrees(np.arctan2(y, x)).round(2) % 360).round(2)
