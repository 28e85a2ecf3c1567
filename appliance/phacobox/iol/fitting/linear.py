"""Stepwise selection, and the linear model."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.special import fdtrc
from sklearn.linear_model import LinearRegression

from phacobox.iol.model import Regression

P_ENTER, P_REMOVE = 0.01, 0.1
P_ENTER_QUADRATIC = 0.001  # stricter, since there are up to 55 squares and products to try
EPSILON = 1e-12  # of a sum of squares


def select_stepwise(matrix: np.ndarray, outcome: np.ndarray, p_enter: float = P_ENTER) -> list[int]:
    """Return the column indices selected by partial F-tests, starting from a constant model."""
    matrix, outcome = matrix - matrix.mean(axis=0), outcome - outcome.mean()
    selected: list[int] = []
    for _ in range(4 * matrix.shape[1]):  # bounded, in case entering and leaving cycle
        f_statistic, p = _compute_partial_f_tests(matrix, outcome, selected)
        if p[best := int(f_statistic.argmax())] < p_enter:
            selected.append(best)
            continue
        removal_p = {}
        for candidate in selected:
            others = [index for index in selected if index != candidate]
            removal_p[candidate] = _compute_partial_f_tests(matrix, outcome, others)[1][candidate]
        if not selected or max(removal_p.values()) <= P_REMOVE:
            break
        selected.remove(max(removal_p, key=removal_p.__getitem__))
    return sorted(selected)


def _compute_partial_f_tests(
    matrix: np.ndarray, outcome: np.ndarray, selected: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return F and p for adding each column. A regression per column would dominate the refit."""
    basis = np.linalg.qr(matrix[:, selected])[0]
    orthogonal, residual = (values - basis @ (basis.T @ values) for values in (matrix, outcome))
    size = (orthogonal**2).sum(axis=0)
    useful = size > EPSILON * ((matrix**2).sum(axis=0) + 1)
    gain = np.where(useful, (orthogonal.T @ residual) ** 2 / np.where(useful, size, 1), 0)
    residual_sum = np.maximum(residual @ residual - gain, EPSILON * (outcome @ outcome + 1))
    degrees_of_freedom = max(len(outcome) - len(selected) - 2, 1)
    f_statistic = gain / residual_sum * degrees_of_freedom
    return f_statistic, fdtrc(1, degrees_of_freedom, f_statistic)


def fit_linear(names: Sequence[str], matrix: np.ndarray, outcomes: np.ndarray) -> Regression:
    """Each component has its own predictors, and a weight of zero for the other's."""
    weights = np.zeros((len(names), outcomes.shape[1]))
    bias = outcomes.mean(axis=0)
    for index, outcome in enumerate(outcomes.T):
        if selected := select_stepwise(matrix, outcome):
            fitted = LinearRegression().fit(matrix[:, selected], outcome)
            weights[selected, index], bias[index] = fitted.coef_, fitted.intercept_
    used = np.flatnonzero(weights.any(axis=1))
    return Regression(tuple(names[index] for index in used.tolist()), ((weights[used], bias),))


def select_network_inputs(matrix: np.ndarray, outcomes: np.ndarray) -> list[int]:
    """Return the linear model's predictors, and those in a significant quadratic term.

    A linear test alone would miss a U-shaped effect.
    """
    centred = matrix - matrix.mean(axis=0)
    singles = [(index,) for index in range(matrix.shape[1])]
    terms = [*singles, *itertools.combinations_with_replacement(range(len(singles)), 2)]
    quadratic_terms = np.column_stack([centred[:, term].prod(axis=1) for term in terms])
    inputs: set[int] = set()
    for outcome in outcomes.T:
        inputs.update(select_stepwise(matrix, outcome))
        for index in select_stepwise(quadratic_terms, outcome, P_ENTER_QUADRATIC):
            inputs.update(terms[index])
    return sorted(inputs)
