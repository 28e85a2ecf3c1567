"""Reference values are from R 4.4 with ICSNP 1.1.2, and from pingouin 0.7.0 for Henze-Zirkler."""

import numpy as np
import pytest

from phacobox.iol.fitting.statistics import (
    compute_corrected_p_value,
    run_signed_rank_test,
    run_zero_centre_tests,
)

X = [0.42, 1.15, -0.58, 0.73, 0.09, 1.87, -0.24, 0.96, 0.51, -1.02, 0.35, 1.33, 0.64, -0.11]
Y = [-0.31, 0.27, -0.94, 0.66, -0.12, 0.85, 0.38, -0.47, 0.14, -0.73, 1.21, 0.02, -0.19, 0.55]
NORMAL = np.column_stack([X, Y])
SKEWED_WITH_TIES = (NORMAL**3).round(2)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            NORMAL,
            [("Henze-Zirkler", 0.24154491, 0.80542477), ("Hotelling’s T²", 4.5913686, 0.16287797)],
        ),
        (
            SKEWED_WITH_TIES,
            [
                ("Henze-Zirkler", 1.6243280, 9.4449832e-05),
                ("Multivariate signed rank", 3.6888837, 0.15811355),
            ],
        ),
        (
            NORMAL[:, :1],
            [("Shapiro-Wilk", 0.99584194, 0.99999978), ("Paired t", 2.1036022, 0.055448809)],
        ),
    ],
)
def test_against_reference_values(values, expected):
    for outcome, reference in zip(run_zero_centre_tests(values), expected, strict=True):
        assert outcome.test == reference[0]
        assert outcome[1:] == pytest.approx(reference[1:], rel=1e-5)


def test_rank_tests_against_reference_values():
    assert run_signed_rank_test(NORMAL)[1:] == pytest.approx((3.51117098, 0.172806037))
    # R gives the sum of positive ranks, 82 of 105; SciPy gives the smaller sum.
    assert run_zero_centre_tests(NORMAL[:, :1] ** 3)[1] == pytest.approx(
        ("Wilcoxon", 23, 0.0676269531)
    )


def test_what_does_not_vary_is_not_tested():
    assert run_zero_centre_tests(np.zeros((9, 1))) is None
    assert run_zero_centre_tests(np.column_stack([X, X])) is None


def test_the_corrected_t_test():
    gains = np.array([[1.0, 2, 3, 4, 5]])  # t = 3 / √(2.5 × (1/5 + 1/4)) = 2√2, on 4 degrees
    assert compute_corrected_p_value(gains, folds=5) == pytest.approx(0.5 - 7 / 6 * np.sqrt(1 / 6))
    assert compute_corrected_p_value(0 * gains, folds=5) == 0.5
