"""95% prediction regions and exceedance probabilities, for normally distributed errors."""

import math
from typing import NamedTuple

import numpy as np

SQUARED_RADIUS_95 = {1: 3.841458820694124, 2: -2 * math.log(0.05)}  # χ², by dimensions
MAX_NODES = 2048
CHUNK_ELEMENTS = 100_000


class PredictionEllipse(NamedTuple):
    major: float  # semi-axes
    minor: float
    axis_deg: float  # of the major axis, in [0, 180)

    @property
    def area(self) -> float:
        return math.pi * self.major * self.minor


def compute_ellipse_95(covariance: np.ndarray) -> PredictionEllipse:
    minor, major = np.sqrt(np.linalg.eigvalsh(covariance).clip(0) * SQUARED_RADIUS_95[2]).tolist()
    (xx, xy), (_, yy) = covariance
    return PredictionEllipse(major, minor, math.degrees(math.atan2(2 * xy, xx - yy) / 2) % 180)


def compute_half_width_95(covariance: np.ndarray) -> float:
    return math.sqrt(covariance.item() * SQUARED_RADIUS_95[1])


def is_inside_95(errors: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    squared: np.ndarray = (errors @ np.linalg.inv(covariance) * errors).sum(axis=-1)
    return squared <= SQUARED_RADIUS_95[len(covariance)]


def compute_exceedance(limit: float, centres: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the probability that a normal vector about each centre is longer than `limit`.

    Once whitened, the mass inside a closed curve is ∮ (1 − exp(−r²/2)) dθ / 2π. That integrand
    is smooth and periodic, so a mean over nodes less than one SD apart is almost exact.
    """
    min_sd = math.sqrt(np.linalg.eigvalsh(covariance)[0])
    nodes = min(MAX_NODES, 16 + math.ceil(2 * math.pi * limit / min_sd))
    angles = np.linspace(0, 2 * np.pi, nodes, endpoint=False)
    whiten = np.linalg.inv(np.linalg.cholesky(covariance))
    x, y = whiten @ (limit * np.stack([np.cos(angles), np.sin(angles)]))
    dx, dy = whiten @ (limit * np.stack([-np.sin(angles), np.cos(angles)]))
    inside = []
    for chunk in np.array_split(centres @ whiten.T, 1 + len(centres) * nodes // CHUNK_ELEMENTS):
        u, v = x - chunk[:, :1], y - chunk[:, 1:]
        squared = np.maximum(u * u + v * v, 1e-12)
        inside.append((-np.expm1(-squared / 2) / squared * (u * dy - v * dx)).mean(axis=1))
    return np.asarray(1 - np.concatenate(inside)).clip(0, 1)
