"""The paper's statistical tests, and the test that selects a method."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist
from statsmodels.stats import multivariate

SIGNIFICANCE_LEVEL = 0.05
MAX_SHAPIRO_SAMPLES = 5000  # its p-value is not valid for more


class HypothesisTest(NamedTuple):
    test: str
    statistic: float
    p: float


def run_zero_centre_tests(values: np.ndarray) -> tuple[HypothesisTest, HypothesisTest] | None:
    """Return a normality test and the matching location test, or None without variance."""
    variances = np.linalg.eigvalsh(np.atleast_2d(np.cov(values.T)))
    if variances[0] <= 1e-20 + 1e-10 * variances[-1]:
        return None
    if values.shape[1] > 1:
        normality = run_henze_zirkler_test(values)
        return normality, (
            run_hotelling_test if normality.p >= SIGNIFICANCE_LEVEL else run_signed_rank_test
        )(values)
    column = values[:, 0]
    normality = HypothesisTest("Shapiro-Wilk", *stats.shapiro(column[:MAX_SHAPIRO_SAMPLES]))
    if normality.p >= SIGNIFICANCE_LEVEL:
        return normality, HypothesisTest("Paired t", *stats.ttest_1samp(column, 0))
    return normality, HypothesisTest("Wilcoxon", *stats.wilcoxon(column))


def run_hotelling_test(vectors: np.ndarray) -> HypothesisTest:
    result = multivariate.test_mvmean(vectors)
    return HypothesisTest("Hotelling’s T²", result.t2, result.pvalue)


def run_signed_rank_test(vectors: np.ndarray) -> HypothesisTest:
    """Puri and Sen's test: Wilcoxon's signed ranks in each component, taken together."""
    scores = np.sign(vectors) * stats.rankdata(abs(vectors), axis=0)
    total = scores.sum(axis=0)
    statistic = total @ np.linalg.pinv(scores.T @ scores) @ total
    return HypothesisTest(
        "Multivariate signed rank", statistic, stats.chi2.sf(statistic, len(total))
    )


def run_henze_zirkler_test(vectors: np.ndarray) -> HypothesisTest:
    """Henze and Zirkler (1990), with their log-normal approximation for p."""
    n, d = vectors.shape
    root = np.linalg.cholesky(np.cov(vectors.T, bias=True))
    whitened = np.linalg.solve(root, (vectors - vectors.mean(axis=0)).T).T
    b2 = ((2 * d + 1) * n / 4) ** (2 / (d + 4)) / 2  # the smoothing parameter, squared
    pairs = sum(
        np.exp(-b2 / 2 * cdist(chunk, whitened, "sqeuclidean")).sum()
        for chunk in np.array_split(whitened, 1 + n // 200)
    )
    singles = np.exp(-b2 / (2 + 2 * b2) * (whitened**2).sum(axis=1)).sum()
    a, w = 1 + 2 * b2, (1 + b2) * (1 + 3 * b2)
    statistic = pairs / n - 2 * (1 + b2) ** (-d / 2) * singles + n * a ** (-d / 2)
    mean = 1 - a ** (-d / 2) * (1 + d * b2 / a + d * (d + 2) * b2**2 / (2 * a**2))
    variance = (
        2 * (1 + 4 * b2) ** (-d / 2)
        + 2 * a**-d * (1 + 2 * d * b2**2 / a**2 + 3 * d * (d + 2) * b2**4 / (4 * a**4))
        - 4 * w ** (-d / 2) * (1 + 3 * d * b2**2 / (2 * w) + d * (d + 2) * b2**4 / (2 * w**2))
    )
    ratio = 1 + variance / mean**2
    p = stats.lognorm.sf(statistic, math.sqrt(math.log(ratio)), scale=mean / math.sqrt(ratio))
    return HypothesisTest("Henze-Zirkler", statistic, p)


def compute_corrected_p_value(gains: np.ndarray, folds: int) -> float:
    """One-sided p that the mean of the gains in every fold of every repeat is above zero.

    Folds share training eyes, so a plain t-test is anti-conservative. This is Nadeau and
    Bengio's correction, which adds the ratio of test to training eyes to 1/n.
    """
    error = math.sqrt(gains.var(ddof=1) * (1 / gains.size + 1 / (folds - 1)))
    return float(stats.t.sf(gains.mean() / (error + 1e-12), gains.size - 1))
