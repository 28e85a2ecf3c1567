"""Repeated cross-validation: each eye is predicted by models trained without its patient."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import GroupKFold

from phacobox.iol.fitting.linear import fit_linear
from phacobox.iol.fitting.network import fit_network
from phacobox.iol.fitting.statistics import SIGNIFICANCE_LEVEL, compute_corrected_p_value
from phacobox.iol.fitting.training_set import IolTrainingSet, get_measured_position
from phacobox.iol.model import METHODS, Regression
from phacobox.iol.published_model import PUBLISHED_MODEL

FOLD_COUNT = 5  # one to test, one to validate and three to train: the paper's 60/20/20, rotated


@dataclass(frozen=True)
class HeldOutErrors:
    """One target's errors: predicted minus measured, in right-eye coordinates."""

    folds: np.ndarray  # repeat × eye
    errors: dict[str, np.ndarray]  # by method: repeat × eye × component
    inputs: dict[str, list[tuple[str, ...]]]  # by method: what each fold's model used

    def compute_fold_mse(self, method: str) -> np.ndarray:
        """Repeat × fold, averaged over X and Y."""
        squared = (self.errors[method] ** 2).mean(axis=-1)
        repeats = zip(self.folds, squared, strict=True)
        return np.array([np.bincount(folds, x) / np.bincount(folds) for folds, x in repeats])

    def compute_superiority_p(self, challenger: str, baseline: str) -> float:
        gains = self.compute_fold_mse(baseline) - self.compute_fold_mse(challenger)
        return compute_corrected_p_value(gains, FOLD_COUNT)

    @property
    def recommended(self) -> str:
        """The most complex method that is significantly better than every simpler one."""
        *simpler, method = METHODS
        while any(self.compute_superiority_p(method, x) >= SIGNIFICANCE_LEVEL for x in simpler):
            method = simpler.pop()
        return method


def assign_folds(patients: np.ndarray, repeats: int, rng: np.random.Generator) -> np.ndarray:
    folds = np.empty((repeats, len(patients)), int)
    for repeat in folds:
        splitter = GroupKFold(FOLD_COUNT, shuffle=True, random_state=int(rng.integers(2**31)))
        for fold, (_, is_test) in enumerate(splitter.split(patients, groups=patients)):
            repeat[is_test] = fold
    return folds


def fit_methods(
    training_set: IolTrainingSet,
    target: str,
    is_available: np.ndarray,
    is_validation: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[tuple[str, Regression]]:
    """Fit to the `is_available` eyes. The linear model also trains on the validation set."""
    eyes, names = training_set.eyes.take(is_available), training_set.candidates
    columns, outcomes = eyes.to_right_eye_matrix(names), get_measured_position(eyes, target)
    yield "published", PUBLISHED_MODEL.parts[target].regression
    yield "linear", fit_linear(names, columns, outcomes)
    yield "network", fit_network(names, columns, outcomes, is_validation[is_available], rng)


def cross_validate(
    training_set: IolTrainingSet, target: str, folds: np.ndarray, rng: np.random.Generator
) -> HeldOutErrors:
    truth = get_measured_position(training_set.eyes, target)
    errors = {method: np.empty((len(folds), *truth.shape)) for method in METHODS}
    inputs: dict[str, list[tuple[str, ...]]] = {method: [] for method in METHODS}
    for repeat, fold_by_eye in enumerate(folds):
        for fold in range(FOLD_COUNT):
            is_test, is_validation = fold_by_eye == fold, fold_by_eye == (fold + 1) % FOLD_COUNT
            test_eyes = training_set.eyes.take(is_test)
            regressions = fit_methods(training_set, target, ~is_test, is_validation, rng)
            for method, regression in regressions:
                errors[method][repeat, is_test] = regression(test_eyes) - truth[is_test]
                inputs[method].append(regression.inputs)
    return HeldOutErrors(folds, errors, inputs)
