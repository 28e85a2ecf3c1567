"""Fits and cross-validates every method, and builds the resulting model."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from phacobox.iol.fitting import cross_validation
from phacobox.iol.fitting.training_set import IolTrainingSet, get_measured_position
from phacobox.iol.model import TARGETS, IolModel, Regression, TargetModel
from phacobox.iol.model_file import MIN_VARIANCE
from phacobox.iol.prediction_regions import SQUARED_RADIUS_95
from phacobox.iol.quantities import CORE_QUANTITIES, PREOPERATIVE_QUANTITIES

TYPICAL_PERCENTILES = (1, 99)


@dataclass(frozen=True)
class RefitResult:
    training_set: IolTrainingSet
    seed: int
    held_out: dict[str, cross_validation.HeldOutErrors]  # by target
    regressions: dict[str, dict[str, Regression]]  # by target and method, fitted to every eye

    def build_model(self, name: str, method: str | None = None) -> IolModel:
        """`method` overrides the recommended method of every target."""
        eyes, parts = self.training_set.eyes, {}
        for target, held_out in self.held_out.items():
            selected_method = method or held_out.recommended
            is_vector = TARGETS[target].limit is not None
            average = get_measured_position(eyes, target).mean(axis=0) if is_vector else np.empty(0)
            covariance = estimate_region_covariance(held_out.errors[selected_method])
            regression = self.regressions[target][selected_method]
            parts[target] = TargetModel(selected_method, regression, covariance, average)
        inputs = {*CORE_QUANTITIES, *self.training_set.candidates}
        typical_ranges = {
            quantity: _compute_typical_range(quantity, eyes.values[quantity])
            for quantity in PREOPERATIVE_QUANTITIES
            if quantity in inputs and not quantity.endswith("axis_deg")
        }
        return IolModel(name, len(eyes), parts, typical_ranges, self.training_set.simulated)


def refit_model(data: IolTrainingSet, seed: int = 0, repeats: int | None = None) -> RefitResult:
    rng = np.random.default_rng(seed)
    repeats = repeats or (5 if len(data.eyes) <= 1000 else 2)  # the split matters less with many
    folds = cross_validation.assign_folds(data.patients, repeats, rng)
    all_eyes = np.ones(len(data.eyes), bool)
    held_out = {name: cross_validation.cross_validate(data, name, folds, rng) for name in TARGETS}
    regressions = {
        target: dict(cross_validation.fit_methods(data, target, all_eyes, folds[0] == 0, rng))
        for target in TARGETS
    }
    return RefitResult(data, seed, held_out, regressions)


def estimate_region_covariance(errors: np.ndarray) -> np.ndarray:
    """Return the covariance of the 95% prediction region, from repeat × eye × component errors.

    It is the moment about zero, so that bias widens it, inflated for estimation uncertainty.
    """
    _, eye_count, width = errors.shape
    pooled = errors.reshape(-1, width)
    dof = eye_count - width + 1
    squared_radius = eye_count * width / dof * stats.f.ppf(0.95, width, dof)
    moment = pooled.T @ pooled / len(pooled)
    covariance = moment * squared_radius / SQUARED_RADIUS_95[width]
    return np.asarray(covariance + 2 * MIN_VARIANCE * np.eye(width))


def _compute_typical_range(quantity: str, values: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(values, TYPICAL_PERCENTILES).round(2).tolist()
    return (0 if quantity == "decentration_mm" else low), high
