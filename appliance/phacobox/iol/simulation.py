"""Simulated pre- and postoperative biometry with known ground truth. No real data is public."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from phacobox.iol.eye_batch import EyeBatch, to_polar
from phacobox.iol.model import TARGETS
from phacobox.iol.published_model import PUBLISHED_MODEL
from phacobox.iol.quantities import QUANTITIES

PATIENT_PREFIX = "simulated-"
TRUTHS = {
    "published": "the published model",
    "linear": "another clinic's linear model",
    "curved": "the published model plus squares and products",
}
# What the `linear` truth adds to the published model: a constant, and a weight on one predictor.
SHIFTS = {
    "decentration": ([0.08, -0.05], "decentration_y_mm", [0.0, 0.35]),
    "tilt": ([0.9, -0.6], "tilt_x_deg", [0.25, 0.0]),
    "equator": ([-0.45], "lt_mm", [0.14]),
}
FELLOW_CORRELATION = 0.7  # of measurements and of errors


@dataclass(frozen=True)
class SimulatedEyes:
    eyes: EyeBatch
    patients: np.ndarray

    def to_table(self) -> tuple[list[str], Iterator[tuple[object, ...]]]:
        columns = {
            "patient_id": [f"{PATIENT_PREFIX}{patient + 1}" for patient in self.patients.tolist()],
            "eye": np.where(self.eyes.is_left, "OS", "OD").tolist(),
            **{name: values.tolist() for name, values in self.eyes.values.items()},
        }
        return list(columns), zip(*columns.values(), strict=True)


def simulate_eyes(
    count: int, truth: str = "published", seed: int = 0, *, heavy_tails: bool = False
) -> SimulatedEyes:
    """A third of the patients contribute both eyes. Errors have the published variances."""
    rng = np.random.default_rng(seed)
    index = np.arange(count)
    patients = index - (index + 3) // 4  # 0 0 1 2, 3 3 4 5, …
    left = np.where(index % 4 < 2, index % 4 == 1, rng.random(count) < 0.5)
    eyes = EyeBatch(left, {})

    def draw_normal(width: int) -> np.ndarray:
        shared, own = rng.normal(size=(2, count, width))
        weight = FELLOW_CORRELATION**0.5
        return np.asarray(weight * shared[patients] + (1 - FELLOW_CORRELATION) ** 0.5 * own)

    def set_column(name: str, values: np.ndarray) -> None:
        eyes.values[name] = values.clip(QUANTITIES[name].minimum, QUANTITIES[name].maximum).round(3)

    def set_vector(name: str, suffix: str, vectors: np.ndarray) -> None:
        magnitude, axis = to_polar(eyes.mirror_left_eyes(vectors))
        set_column(f"{name}_{suffix}", magnitude)
        set_column(f"{name}_axis_deg", axis)

    length_z, thickness_z, depth_z, equator, cornea, width_z, implant = draw_normal(7).T
    set_column("al_mm", 24.2 + 2.5 * length_z)
    set_column("lt_mm", 4.5 + 0.45 * thickness_z)
    set_column("acd_mm", 3.1 + 0.15 * length_z - 0.2 * thickness_z + 0.28 * depth_z)
    set_column("leq_mm", eyes.values["acd_mm"] + 0.28 * eyes.values["lt_mm"] + 0.15 * equator)
    set_column("cct_mm", 0.545 + 0.035 * cornea)
    set_column("w2w_mm", 11.8 + 0.12 * length_z + 0.4 * width_z)
    set_vector("decentration", "mm", (-0.14, 0.01) + 0.13 * draw_normal(2))
    set_vector("tilt", "deg", (-4.87, -1.12) + 1.2 * draw_normal(2))
    for name, target in TARGETS.items():
        errors = draw_normal(target.dimensions) * np.sqrt(
            PUBLISHED_MODEL.parts[name].error_covariance[0, 0]
        )
        if heavy_tails:  # Student's t with 5 degrees of freedom, of the same variance
            errors *= np.sqrt(3 / rng.chisquare(5, (count, 1)))
        position = compute_true_position(eyes, name, truth) + errors
        if name == "equator":
            set_column("post_lt_mm", 0.75 + 0.08 * implant)
            set_column("post_acd_mm", position[:, 0] - eyes.values["post_lt_mm"] / 2)
        else:
            set_vector(f"post_{name}", target.suffix, position)
    return SimulatedEyes(eyes, patients)


def compute_true_position(eyes: EyeBatch, target: str, truth: str) -> np.ndarray:
    """In right-eye coordinates, without noise."""
    part = PUBLISHED_MODEL.parts[target]
    position = part.regression(eyes)
    if truth == "linear":
        constant, predictor, weight = SHIFTS[target]
        position = position + constant + eyes.to_right_eye_matrix([predictor]) * weight
    elif truth == "curved":  # each term varies as much as the error does, or up to 1.4 times that
        length_z, thickness_z = (
            (eyes.to_right_eye_matrix(["al_mm", "lt_mm"]) - (24.2, 4.5)) / (2.5, 0.45)
        ).T
        terms = np.column_stack([length_z**2 - 1, length_z * thickness_z])[:, : position.shape[1]]
        position = position + terms * np.sqrt(part.error_covariance[0, 0])
    return position
