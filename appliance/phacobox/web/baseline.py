"""Compares a case's metrics with the same operator's earlier cases."""

from statistics import median
from typing import NamedTuple

from phacobox.constants import WHOLE_CASE
from phacobox.report.rendering import format_metric
from phacobox.storage.person_names import make_person_key
from phacobox.surgery.metrics.definitions import HEADLINE_METRICS, METRICS
from phacobox.surgery.result_schema import list_doubtful_steps
from phacobox.web import queries
from phacobox.web.auth.case_access import AuthorisedCase, Row
from phacobox.web.context import get_user

MIN_BASELINE_CASES = 3
MIN_IMPROVEMENT_FRACTION = 0.1  # Of the baseline.


class MetricComparison(NamedTuple):
    metric: str
    value: float | None
    baseline: float | None  # The median of the earlier cases.

    @property
    def is_better(self) -> bool:
        if self.value is None or self.baseline is None:
            return False
        if format_metric(self.value, self.metric) == format_metric(self.baseline, self.metric):
            return False
        sign = {"lower": -1, "higher": 1}.get(METRICS[self.metric].better, 0)
        return sign * (self.value - self.baseline) > MIN_IMPROVEMENT_FRACTION * abs(self.baseline)


class StepComparison(NamedTuple):
    step: str
    operator: str  # Empty for the case's surgeon.
    metrics: list[MetricComparison]


def get_headline_metrics(step: str) -> list[str]:
    """A whole case uses `operating_s`, because its `duration_s` includes the turnover."""
    substitutes = {"duration_s": "operating_s"} if step == WHOLE_CASE else {}
    return [substitutes.get(metric, metric) for metric in HEADLINE_METRICS]


def compare_with_baseline(case: AuthorisedCase) -> list[StepComparison]:
    """Compare each step, then the whole case. A trainee sees only their own baselines."""
    if not (case.is_editable and case.result and case.result["steps"]):
        return []
    operators = queries.get_step_operators(case.row)
    visible = {key for key in operators.values() if case.is_manageable or key == get_user().key}
    history = [row for key in visible if key for row in queries.list_baseline_steps(case.row, key)]
    whole_case, *steps = case.result["step_metrics"]
    comparisons = []
    doubtful = list_doubtful_steps(case.result["steps"])
    for row in (*steps, whole_case):
        step = row["step"]
        values = {} if step in doubtful else dict(row)
        earlier = [x for x in history if (x["step"], x["person"]) == (step, operators.get(step))]
        metrics = [_compare_metric(name, values, earlier) for name in get_headline_metrics(step)]
        operator = case.annotations.get_operator(step)
        is_surgeon = make_person_key(operator) == make_person_key(case.annotations.surgeon)
        comparisons.append(StepComparison(step, "" if is_surgeon else operator, metrics))
    return comparisons


def _compare_metric(metric: str, current: Row, earlier: list[Row]) -> MetricComparison:
    values = [row[metric] for row in earlier if row.get(metric) is not None]
    baseline = median(values) if len(values) >= MIN_BASELINE_CASES else None
    return MetricComparison(metric, current.get(metric), baseline)
