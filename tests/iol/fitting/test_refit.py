"""All of these eyes are simulated. tools/measure_iol.py repeats the claims over many cohorts."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.regression.linear_model import OLS

from phacobox.iol import PUBLISHED_MODEL
from phacobox.iol.eye_batch import PREDICTORS, EyeBatch
from phacobox.iol.fitting.cross_validation import assign_folds, cross_validate
from phacobox.iol.fitting.linear import P_ENTER, P_REMOVE, fit_linear, select_stepwise
from phacobox.iol.fitting.network import compute_jacobian, unpack_layers
from phacobox.iol.fitting.refit import refit_model
from phacobox.iol.fitting.summary import summarise_target
from phacobox.iol.fitting.training_set import IolTrainingSet, get_measured_position
from phacobox.iol.model import TARGETS, compute_activations
from phacobox.iol.prediction_regions import is_inside_95
from phacobox.iol.simulation import simulate_eyes


def make_training_set(count, truth):
    simulated = simulate_eyes(count, truth)
    return IolTrainingSet(simulated.eyes, simulated.patients)


@cache
def get_cached_refit(truth):
    return refit_model(make_training_set(600, truth), repeats=2)


@pytest.mark.parametrize(
    ("truth", "winner"), [("published", "published"), ("linear", "linear"), ("curved", "network")]
)
def test_only_the_method_that_suits_the_truth_is_recommended(truth, winner):
    assert [part.method for part in get_cached_refit(truth).build_model("m").parts.values()] == [
        winner
    ] * 3


@pytest.mark.parametrize("truth", ["published", "linear", "curved"])
def test_regions_cover_95_in_100_new_eyes(truth):
    new = simulate_eyes(20_000, truth, seed=1).eyes
    for target, part in get_cached_refit(truth).build_model("m").parts.items():
        errors = part.regression(new) - get_measured_position(new, target)
        assert 0.93 <= is_inside_95(errors, part.error_covariance).mean() <= 0.97, target


@pytest.mark.parametrize("target", TARGETS)
def test_known_coefficients_are_recovered(target):
    eyes = simulate_eyes(100_000).eyes
    found = fit_linear(
        PREDICTORS, eyes.to_right_eye_matrix(PREDICTORS), get_measured_position(eyes, target)
    )
    known = PUBLISHED_MODEL.parts[target].regression
    found_weights, known_weights = (
        dict(zip(each.inputs, each.layers[0][0], strict=True)) for each in (found, known)
    )
    error_sd = np.sqrt(PUBLISHED_MODEL.parts[target].error_covariance[0, 0])
    for name, spread in zip(
        PREDICTORS, eyes.to_right_eye_matrix(PREDICTORS).std(axis=0), strict=True
    ):
        difference = found_weights.get(name, 0) - known_weights.get(name, 0)
        assert np.all(abs(difference) * spread < 0.02 * error_sd), name
    assert abs(found(eyes) - known(eyes)).mean() < 0.02 * error_sd


@given(st.integers(0, 10_000))
def test_stepwise_stops_where_statsmodels_has_nothing_to_add_or_remove(seed):
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(60, 5)) @ rng.normal(size=(5, 5))
    outcome = columns @ rng.normal(0, 0.2, 5) + rng.normal(size=60)

    def p_values(chosen):
        return OLS(outcome, np.column_stack([np.ones(60), columns[:, chosen]])).fit().pvalues[1:]

    chosen = select_stepwise(columns, outcome)
    assert max(p_values(chosen), default=0) <= P_REMOVE
    assert all(p_values([*chosen, other])[-1] >= P_ENTER for other in set(range(5)) - set(chosen))


def test_stepwise_removes_a_proxy_predictor():
    a, b, blur, noise = np.random.default_rng(0).normal(size=(4, 200))
    columns = np.column_stack([a + b + 0.5 * blur, a, b, np.ones(200), a])
    assert select_stepwise(columns, a + b + 0.1 * noise) in ([1, 2], [2, 4])


def test_the_jacobian_matches_finite_differences():
    rng, shapes = np.random.default_rng(0), [(3, 10), (10, 8), (8, 2)]
    weights, inputs = rng.normal(size=146), rng.normal(size=(5, 3))
    outputs, slopes = compute_jacobian(unpack_layers(weights, shapes), inputs)
    perturbed_outputs = [
        compute_activations(unpack_layers(weights + step, shapes), inputs)[-1]
        for step in 1e-7 * np.eye(146)
    ]
    assert (
        pytest.approx((perturbed_outputs - outputs).reshape(146, -1) / 1e-7, abs=1e-4) == slopes.T
    )


def test_the_network_has_the_papers_shape():
    layers = get_cached_refit("curved").regressions["tilt"]["network"].layers
    assert [len(bias) for _, bias in layers] == [10, 8, 2]


def test_fellow_eyes_are_in_the_same_fold_and_repeats_differ():
    patients = simulate_eyes(200).patients
    folds = assign_folds(patients, 2, np.random.default_rng(0))
    assert len(set(patients)) == 150
    for repeat in folds:
        assert len(set(zip(patients, repeat, strict=True))) == 150
    assert (folds[0] != folds[1]).any()


def test_test_fold_does_not_leak_into_its_prediction():
    """Gives one fold's eyes an outcome that would change the predictors, were it seen."""
    original = make_training_set(100, "published")
    folds = assign_folds(original.patients, 1, np.random.default_rng(0))
    tested, values = folds[0] == 0, original.eyes.values
    shift = tested * 20 * (values["w2w_mm"] - 11.8)
    perturbed = EyeBatch(
        original.eyes.is_left, values | {"post_acd_mm": values["post_acd_mm"] + shift}
    )
    before, after = (
        cross_validate(each, "equator", folds, np.random.default_rng(0))
        for each in (original, replace(original, eyes=perturbed))
    )
    for method in ("linear", "network"):
        moved = (before.errors[method] - after.errors[method])[0, tested, 0]
        assert moved == pytest.approx(shift[tested])
        assert before.inputs[method][0] == after.inputs[method][0]
        assert before.inputs[method][1:] != after.inputs[method][1:]


def test_summary_recovers_the_simulated_parameters():
    summary = summarise_target(get_cached_refit("linear"), "equator")
    low, high = summary["coefficients"][0]["lt_mm"]["interval"]
    assert low < 0.14 < high
    assert summary["selected"]["linear"]["leq_mm"] == 1
    assert summary["published_bias"][1].p < 0.001
    assert summary["methods"]["published"]["errors"][0]["mean"] == pytest.approx(-0.18, abs=0.03)
    assert summary["methods"]["linear"]["region"] == pytest.approx(0.3, abs=0.03)
