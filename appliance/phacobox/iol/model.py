"""A model of IOL position, in right-eye coordinates."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phacobox.iol.eye_batch import EyeBatch
from phacobox.iol.quantities import CORE_QUANTITIES, OPTIONAL_QUANTITIES


class PredictionTarget(NamedTuple):
    title: str
    unit: str
    suffix: str  # the unit in column names
    dimensions: int
    limit: float | None  # the magnitude that other studies treat as clinically significant


TARGETS = {
    "decentration": PredictionTarget("Decentration", "mm", "mm", 2, 0.4),
    "tilt": PredictionTarget("Tilt", "°", "deg", 2, 7.0),
    "equator": PredictionTarget("Equator depth", "mm", "mm", 1, None),
}
METHODS = {"published": "Published", "linear": "Refitted linear", "network": "Network"}

Layer = tuple[np.ndarray, np.ndarray]  # weights (inputs × outputs) and bias


@dataclass(frozen=True)
class Regression:
    """Layers with tanh between them. A single layer is a linear model."""

    inputs: tuple[str, ...]
    layers: tuple[Layer, ...]

    def __call__(self, eyes: EyeBatch) -> np.ndarray:
        return compute_activations(self.layers, eyes.to_right_eye_matrix(self.inputs))[-1]


def compute_activations(layers: tuple[Layer, ...], inputs: np.ndarray) -> list[np.ndarray]:
    """Return `inputs`, then the output of each layer."""
    signals = [inputs]
    for depth, (weights, bias) in enumerate(layers, 1):
        summed = signals[-1] @ weights + bias
        signals.append(summed if depth == len(layers) else np.tanh(summed))
    return signals


@dataclass(frozen=True)
class TargetModel:
    method: str
    regression: Regression
    error_covariance: np.ndarray
    average: np.ndarray  # the mean IOL position; empty for depth


@dataclass(frozen=True)
class IolModel:
    name: str
    eye_count: int
    parts: dict[str, TargetModel]  # by target
    typical_ranges: dict[str, tuple[float, float]]  # by quantity
    simulated: bool = False

    @property
    def required_quantities(self) -> tuple[str, ...]:
        inputs = {name for part in self.parts.values() for name in part.regression.inputs}
        return (*CORE_QUANTITIES, *(name for name in OPTIONAL_QUANTITIES if name in inputs))
