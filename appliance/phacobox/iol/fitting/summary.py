"""The statistics in a refit's report. All errors are from held-out eyes."""

from itertools import combinations
from typing import Any

import numpy as np
from statsmodels.regression.linear_model import OLS

from phacobox.iol.fitting.cross_validation import FOLD_COUNT, HeldOutErrors
from phacobox.iol.fitting.refit import RefitResult, estimate_region_covariance
from phacobox.iol.fitting.statistics import run_zero_centre_tests
from phacobox.iol.fitting.training_set import get_measured_position
from phacobox.iol.model import METHODS, Regression
from phacobox.iol.prediction_regions import compute_ellipse_95, compute_half_width_95, is_inside_95

PERCENTILES = {"median": 50, "low": 2.5, "high": 97.5}


def summarise_target(refit: RefitResult, target: str) -> dict[str, Any]:
    held_out, patients = refit.held_out[target], refit.training_set.patients
    published_errors = average_by_patient(held_out.errors["published"], patients)
    squared = {method: errors**2 for method, errors in held_out.errors.items()}
    return {
        "recommended": held_out.recommended,
        "measured": describe_distribution(get_measured_position(refit.training_set.eyes, target)),
        "methods": {method: _summarise_accuracy(held_out, method) for method in METHODS},
        "comparisons": [
            {
                "challenger": challenger,
                "holder": baseline,
                "p_of_win": held_out.compute_superiority_p(challenger, baseline),
                "tests": run_zero_centre_tests(
                    average_by_patient(squared[challenger] - squared[baseline], patients)
                ),
            }
            for baseline, challenger in combinations(METHODS, 2)
        ],
        "published_bias": run_zero_centre_tests(published_errors),
        "coefficients": tabulate_coefficients(refit, target),
        "selected": {
            method: {
                name: np.mean([name in inputs for inputs in held_out.inputs[method]])
                for name in refit.training_set.candidates
            }
            for method in ("linear", "network")
        },
    }


def average_by_patient(values: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Average over repeats and fellow eyes, which are not independent samples."""
    totals = [np.bincount(patients, component) for component in values.mean(axis=0).T]
    return np.column_stack(totals) / np.bincount(patients)[:, None]


def describe_distribution(values: np.ndarray) -> list[dict[str, float]]:
    return [
        {"mean": component.mean(), "sd": component.std(ddof=1)}
        | {name: np.percentile(component, percent) for name, percent in PERCENTILES.items()}
        for component in values.reshape(-1, values.shape[-1]).T
    ]


def _summarise_accuracy(held_out: HeldOutErrors, method: str) -> dict[str, Any]:
    errors = held_out.errors[method]
    covariance = estimate_region_covariance(errors)
    is_vector = len(covariance) > 1
    size = compute_ellipse_95(covariance).area if is_vector else compute_half_width_95(covariance)
    by_repeat = (errors**2).mean(axis=(1, 2))
    # Each fold is tested against a region estimated from the other folds' errors.
    covered = [
        is_inside_95(x[folds == fold], estimate_region_covariance(x[None, folds != fold]))
        for folds, x in zip(held_out.folds, errors, strict=True)
        for fold in range(FOLD_COUNT)
    ]
    return {
        "mean_squared": by_repeat.mean(),
        "mean_squared_range": (by_repeat.min(), by_repeat.max()),
        "region": size,
        "covered": np.concatenate(covered).mean(),
        "errors": describe_distribution(errors),
    }


def tabulate_coefficients(refit: RefitResult, target: str) -> list[dict[str, dict[str, Any]]]:
    """For each component and predictor: the published weight, the refitted, and its interval."""
    eyes, regressions = refit.training_set.eyes, refit.regressions[target]
    tables, clusters = [], {"groups": refit.training_set.patients}
    for index, outcome in enumerate(get_measured_position(eyes, target).T):
        published, fitted = (_get_weights(regressions[x], index) for x in ("published", "linear"))
        design = np.column_stack([np.ones(len(eyes)), eyes.to_right_eye_matrix(list(fitted)[1:])])
        result = OLS(outcome, design).fit("pinv", "cluster", clusters)
        intervals = dict(zip(fitted, result.conf_int().tolist(), strict=True))
        columns: dict[str, dict[str, Any]]
        columns = {"published": published, "refitted": fitted, "interval": intervals}
        names = ("constant", *refit.training_set.candidates)
        tables.append({name: {key: x.get(name) for key, x in columns.items()} for name in names})
    return tables


def _get_weights(linear: Regression, component: int) -> dict[str, float]:
    ((weights, bias),) = linear.layers
    used = zip(linear.inputs, weights[:, component], strict=True)
    return {"constant": bias[component]} | {name: weight for name, weight in used if weight}
