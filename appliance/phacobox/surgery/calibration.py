"""Statistics of the segmentation model's errors, fitted on data that it was not trained on."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from phacobox.surgery.steps.lens_state import LensStateModel

CALIBRATION_FILE = Path(__file__).with_name("calibration.json")  # written by tools/steps/fit.py


@dataclass(frozen=True)
class LogisticModel:
    weights: dict[str, float]  # by feature name
    intercept: float

    def predict(self, features: dict[str, np.ndarray]) -> np.ndarray:
        logits = self.intercept + sum(w * features[name] for name, w in self.weights.items())
        return np.asarray(1 / (1 + np.exp(-logits)))


@dataclass(frozen=True)
class Calibration:
    lens_model: LensStateModel
    frame_error: LogisticModel  # the probability that a frame's instruments are wrong
    step_confidence: LogisticModel


@cache
def load_calibration() -> Calibration:
    return TypeAdapter(Calibration).validate_json(CALIBRATION_FILE.read_bytes())
