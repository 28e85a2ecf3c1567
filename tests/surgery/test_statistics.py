import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm, spearmanr

from phacobox.surgery.statistics import (
    compute_icc,
    compute_krippendorff_alpha,
    compute_rate_interval,
    compute_spearman,
)


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 50)), min_size=5, max_size=30))
def test_spearman_agrees_with_scipy(pairs):
    xs, ys = zip(*pairs, strict=True)
    found = compute_spearman([*xs, None], [*ys, 3])
    assert found.pairs == len(pairs)
    if len(set(xs)) == 1 or len(set(ys)) == 1:
        assert found.rho is None
    else:
        assert found.rho == pytest.approx(spearmanr(xs, ys).statistic)
        assert -1 <= found.low <= found.rho <= found.high <= 1 and found.low < found.high


def test_confidence_interval_coverage():
    samples = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], (600, 20))
    truth = 6 / np.pi * np.arcsin(0.3)
    intervals = [compute_spearman(*sample.T) for sample in samples]
    assert 0.93 < np.mean([found.low <= truth <= found.high for found in intervals]) < 0.98


def test_too_few_cases_give_no_correlation():
    assert compute_spearman([1, 2, 3, 4], [1, 2, 3, 4]) == (4, None, None, None)
    assert compute_spearman([], []).pairs == 0


def test_icc_of_shrout_and_fleiss():
    table = [[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]]
    assert compute_icc(np.array(table)) == pytest.approx(0.29, abs=0.005)


def test_alpha_of_krippendorffs_example():
    units = "111 2232 3333 3333 2222 1234 4444 1121 2222 555 11 3"
    scores = [[int(score) for score in unit] for unit in units.split()]
    assert compute_krippendorff_alpha(scores) == pytest.approx(0.849, abs=0.0005)


def test_intervals_keep_their_coverage_when_surgeons_differ():
    """Each of 8 surgeons has their own level on both axes, so the true correlation is zero."""
    rng, surgeons = np.random.default_rng(0), np.repeat(list("abcdefgh"), 20)
    covered = []
    for _ in range(150):
        xs, ys = rng.normal(size=(2, 8)).repeat(20, axis=1) + rng.normal(size=(2, 160))
        pooled, naive = compute_spearman(xs, ys, surgeons), compute_spearman(xs, ys)
        rate = compute_rate_interval(xs > 1, surgeons)
        expected_rate = norm.sf(1, scale=2**0.5)
        covered.append(
            [
                pooled.low < 0 < pooled.high,
                rate.low < expected_rate < rate.high,
                naive.low < 0 < naive.high,
            ]
        )
    rho_coverage, rate_coverage, naive_coverage = np.mean(covered, axis=0)
    assert min(rho_coverage, rate_coverage) > 0.9 and naive_coverage < 0.75


@pytest.mark.parametrize(
    ("surgeons", "has_interval"),
    [("aaaaaa", True), ("aaabbb", False), ("abcdee", True), ([""] * 6, False)],
)
def test_interval_needs_one_surgeon_or_five(surgeons, has_interval):
    correlation = compute_spearman(range(6), [1, 0, 2, 3, 5, 4], list(surgeons))
    assert correlation.rho > 0.8 and (correlation.low is not None) == has_interval
    assert (compute_rate_interval([True] + [False] * 5, list(surgeons)) is not None) == has_interval
