"""Classification rates, rank correlation and inter-rater agreement, with 95% intervals."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

MIN_PAIRS = 5
MIN_SURGEONS = 5  # for an interval that pools surgeons
MAX_JACKKNIFE_GROUPS = 30  # Surgeons are grouped beyond this, to bound the cost.
Z_95 = 1.959964


class Rate(NamedTuple):
    value: float
    low: float
    high: float


class Correlation(NamedTuple):
    pairs: int
    rho: float | None = None  # None with too few pairs, or when either side never varies
    low: float | None = None  # of the 95% confidence interval; None with too few surgeons
    high: float | None = None


def compute_spearman(
    xs: Sequence[float | None], ys: Sequence[float | None], surgeons: Sequence[str] | None = None
) -> Correlation:
    """Omit pairs with a None. Without `surgeons`, the cases are taken to be independent.

    The interval is Fisher's with Bonett and Wright's variance, widened by `_resample_surgeons`.
    """
    values = np.array([xs, ys], float)
    is_complete = np.isfinite(values).all(axis=0)
    values, pairs = values[:, is_complete], int(is_complete.sum())
    if pairs < MIN_PAIRS or not np.ptp(values, axis=1).all():
        return Correlation(pairs)
    # rho = ±1 would give a zero-width interval, so it is limited to one transposition less.
    rho, max_rho = _compute_rho(values), 1 - 12 / (pairs**3 - pairs)

    def compute_z(rows: np.ndarray | slice) -> float:
        return math.atanh(np.clip(_compute_rho(values[:, rows]), -max_rho, max_rho))

    z, width = compute_z(slice(None)), Z_95 * math.sqrt((1 + rho**2 / 2) / (pairs - 3))
    if surgeons is not None:
        if (resampled := _resample_surgeons(np.array(surgeons)[is_complete], compute_z)) is None:
            return Correlation(pairs, rho)
        width = max(width, resampled)
    return Correlation(pairs, rho, min(math.tanh(z - width), rho), max(math.tanh(z + width), rho))


def compute_rate_interval(outcomes: Sequence[bool], surgeons: Sequence[str]) -> Rate | None:
    """Wilson's interval at the effective sample size that `_resample_surgeons` implies."""
    values = np.array(outcomes, float)
    width = _resample_surgeons(np.array(surgeons), lambda rows: float(values[rows].mean()))
    if width is None:
        return None
    rate, count = float(values.mean()), float(len(values))
    if width:
        count = min(count, rate * (1 - rate) * (Z_95 / width) ** 2)
    return compute_wilson_interval(rate * count, count)


def _resample_surgeons(
    surgeons: np.ndarray, estimate: Callable[[np.ndarray], float]
) -> float | None:
    """Return the half-width of a 95% interval from a jackknife that omits each surgeon in turn.

    One surgeon's cases are correlated. The result is 0 for a single surgeon, and None if there
    are too few to pool. An unknown surgeon is an empty string.
    """
    names, indices = np.unique(surgeons, return_inverse=True)
    if len(names) < MIN_SURGEONS:
        return 0.0 if len(names) == 1 and names[0] else None
    from scipy.special import stdtrit  # Slow to import, and rarely needed.

    count = min(len(names), MAX_JACKKNIFE_GROUPS)
    estimates = [estimate(indices % count != group) for group in range(count)]
    return float(stdtrit(count - 1, 0.975) * np.std(estimates) * math.sqrt(count - 1))


def _compute_rho(values: np.ndarray) -> float:
    if not np.ptp(values, axis=1).all():
        return 0.0
    return float(np.corrcoef(_compute_ranks(values[0]), _compute_ranks(values[1]))[0, 1])


def compute_icc(scores: np.ndarray) -> float | None:
    """ICC(2,1), the absolute agreement of single raters, from a row per case."""
    cases, raters = scores.shape
    if cases < MIN_PAIRS or not np.ptp(scores):
        return None
    by_case, by_rater = raters * scores.mean(1).var(ddof=1), cases * scores.mean(0).var(ddof=1)
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    error = (residuals**2).sum() / ((cases - 1) * (raters - 1))
    return float(
        (by_case - error) / (by_case + (raters - 1) * error + raters * (by_rater - error) / cases)
    )


def compute_krippendorff_alpha(scores_by_case: Sequence[Sequence[float]]) -> float | None:
    """On an interval scale. Unlike the ICC, it lets each case have its own raters."""
    shared = [np.array(scores, float) for scores in scores_by_case if len(scores) > 1]
    if len(shared) < MIN_PAIRS or not np.ptp(pooled := np.concatenate(shared)):
        return None
    within = sum(len(scores) * scores.var(ddof=1) for scores in shared) / len(pooled)
    return float(1 - within / pooled.var(ddof=1))


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[inverse])


class ConfusionMatrix(NamedTuple):
    found: int
    missed: int
    false_alarms: int
    cleared: int

    @classmethod
    def from_cases(cls, cases: Iterable[tuple[bool, bool]]) -> "ConfusionMatrix":
        """Each of `cases` is (has the complication, was flagged)."""
        pairs = list(cases)
        return cls(
            *(pairs.count((had, flagged)) for had in (True, False) for flagged in (True, False))
        )

    @property
    def sensitivity(self) -> Rate | None:
        return compute_wilson_interval(self.found, self.found + self.missed)

    @property
    def specificity(self) -> Rate | None:
        return compute_wilson_interval(self.cleared, self.cleared + self.false_alarms)

    @property
    def f1(self) -> Rate | None:
        """F1 is monotonic in TP / (TP + FN + FP), a proportion with a Wilson interval."""
        fraction = compute_wilson_interval(self.found, self.found + self.missed + self.false_alarms)
        return fraction and Rate(*(2 * x / (1 + x) for x in fraction))


def compute_wilson_interval(successes: float, trials: float) -> Rate | None:
    """The Wilson interval keeps its coverage with few `successes`."""
    if not trials:
        return None
    z_squared = Z_95**2
    centre = (successes + z_squared / 2) / (trials + z_squared)
    half_width = (
        Z_95
        * math.sqrt(successes * (1 - successes / trials) + z_squared / 4)
        / (trials + z_squared)
    )
    fraction = successes / trials
    return Rate(
        fraction,
        min(max(centre - half_width, 0), fraction),
        max(min(centre + half_width, 1), fraction),
    )
