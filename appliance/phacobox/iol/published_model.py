"""The linear model of Langenbucher and colleagues, from 250 eyes."""

import numpy as np

from phacobox.iol.eye_batch import PREDICTORS
from phacobox.iol.model import IolModel, Regression, TargetModel
from phacobox.iol.prediction_regions import SQUARED_RADIUS_95

# 1, AL, LT, LEQ, decentration X, decentration Y, tilt X, tilt Y
DECENTRATION = [
    [-0.2617, 0.0084, 0.0249, 0, 0.8774, 0.1012, 0, 0],
    [0.9593, -0.0240, -0.0676, 0, 0.0840, 0.6057, 0, 0],
]
TILT = [
    [-0.7084, -0.0187, -0.0192, 0, 1.7220, -0.0663, 0.6647, 0.0077],
    [-2.6208, 0.0894, -0.2461, 0, 0.9502, 1.6167, -0.1387, 0.3697],
]
EQUATOR = [[1.6122, 0.0346, 0, 0.5799, 0.4158, 0, 0, 0]]
TYPICAL_TILT_AXIS_DEG = 193  # in right eyes; its mirror image, 347, in left eyes


def _build_target(rows: list[list[float]], squared_radius: float, mean: list[float]) -> TargetModel:
    """The paper gives only the area of each 95% ellipse, so it is modelled as a circle."""
    table = np.array(rows)
    regression = Regression(PREDICTORS[:7], ((table[:, 1:].T, table[:, 0]),))
    variance = squared_radius / SQUARED_RADIUS_95[len(rows)]
    return TargetModel("published", regression, variance * np.eye(len(rows)), np.array(mean))


PUBLISHED_MODEL = IolModel(
    name="Published model (Langenbucher and colleagues)",
    eye_count=250,
    parts={
        "decentration": _build_target(DECENTRATION, 0.33 / np.pi, [-0.07, 0.07]),
        "tilt": _build_target(TILT, 17.93 / np.pi, [-4.92, -1.47]),
        "equator": _build_target(EQUATOR, 0.3**2, []),
    },
    # AL and LT: two standard deviations about the typical eye. The others are our own judgement.
    typical_ranges={
        "al_mm": (19.2, 29.2),
        "lt_mm": (3.6, 5.4),
        "leq_mm": (3.2, 5.6),
        "decentration_mm": (0, 0.6),
        "tilt_deg": (1.5, 8.5),
    },
)
