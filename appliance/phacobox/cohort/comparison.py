"""Learning curves, and the paper's analysis of ratings against metrics."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from phacobox.cohort.loader import TIDY_HEADER, CohortCase, generate_tidy_rows
from phacobox.constants import STEPS, WHOLE_CASE
from phacobox.report.charts import Chart, plot_learning_curve, plot_rating_scatter
from phacobox.report.rendering import render_file
from phacobox.surgery.findings import MSICS_NOTICE
from phacobox.surgery.metrics.definitions import HEADLINE_METRICS, METRICS
from phacobox.surgery.metrics.landmark import PAPER_WIDTH_PX
from phacobox.surgery.ratings import RaterPair, Ratings, compare_raters
from phacobox.surgery.statistics import Correlation, compute_krippendorff_alpha, compute_spearman
from phacobox.tables import write_csv, write_grouped_csv
from phacobox.tables.writer import RowGroup
from phacobox.util.files import write_file

PAGE_FILE, METRICS_FILE = "compare.html", "metrics.csv"
CORRELATIONS_FILE, AGREEMENT_FILE = "correlations.csv", "agreement.csv"

RATED_STEP = "phaco"
PAPER_METRICS = ("path_px", "max_speed_px_s", "covered_area_pct")
# As (landmark, metric). Pixels are the paper's; millimetres also compare between microscopes.
CORRELATED_METRICS: tuple[tuple[str | None, str], ...] = (
    *((None, metric) for metric in (*HEADLINE_METRICS, "zoom_variation_pct", "near_iris_s")),
    *(("pupil", metric) for metric in (*PAPER_METRICS, "path_mm")),
    *(
        (tip, metric)
        for tip in ("phaco", "second_instrument")
        for metric in (*PAPER_METRICS, "path_on_eye_mm", "covered_area_on_eye_mm2")
    ),
)


@dataclass(frozen=True)
class SurgeonSeries:
    """One surgeon's cases of one technique. Simulated and real cases are never pooled."""

    surgeon: str
    technique: str
    simulated: bool
    cases: list[CohortCase]

    def build_curves(self) -> dict[str, dict[str, Chart]]:
        """Return the learning curves by step, then by metric."""
        steps = {row["step"] for case in self.cases for row in case.result["step_metrics"]}
        if not any(case.is_complete for case in self.cases):
            steps.discard(WHOLE_CASE)
        return {
            step: {metric: self._plot_curve(step, metric) for metric in HEADLINE_METRICS}
            for step in (WHOLE_CASE, *STEPS)
            if step in steps
        }

    def _plot_curve(self, step: str, metric: str) -> Chart:
        points = [(_format_label(x), _get_curve_value(x, step, metric), None) for x in self.cases]
        return plot_learning_curve(points, metric, [case.result["model"] for case in self.cases])


@dataclass(frozen=True)
class RatedMetric:
    landmark: str | None
    metric: str
    correlation: Correlation
    scatter: Chart


def write_comparison(
    output_directory: Path, cases: list[CohortCase], ratings: Ratings
) -> list[str]:
    """Return the notices that the page shows."""
    output_directory.mkdir(parents=True, exist_ok=True)
    all_series = _group_into_series([case for case in cases if case.result["eye_seen"]])
    header = ("case", "surgeon", "date", "technique", "simulated", "case_number", *TIDY_HEADER)
    write_grouped_csv(output_directory / METRICS_FILE, header, _generate_row_groups(all_series))
    rated = _select_rated_cases(cases, ratings)
    used_ratings = {case.name: ratings[case.name] for case in rated}
    metrics = list(_correlate_metrics(rated, used_ratings)) if ratings else []
    rater_pairs = compare_raters(used_ratings, {case.name: case.known_surgeon for case in rated})
    _write_statistics(output_directory, metrics, rater_pairs)
    notices = _collect_notices(cases, all_series, len(ratings) - len(rated))
    page = render_file(
        "compare.html",
        all_series=all_series,
        notices=notices,
        rated=rated,
        rated_metrics=metrics,
        rater_pairs=rater_pairs,
        alpha=compute_krippendorff_alpha([list(x.values()) for x in used_ratings.values()]),
    )
    write_file(output_directory / PAGE_FILE, page)
    return notices


def _generate_row_groups(all_series: list[SurgeonSeries]) -> Iterator[RowGroup]:
    for series in all_series:
        for number, case in enumerate(series.cases, start=1):
            cells = case.name, case.surgeon, case.result["date"], series.technique, series.simulated
            yield (
                (*cells, number),
                [
                    row
                    for row in generate_tidy_rows(case.result)
                    if row[0] not in case.doubtful_steps
                ],
            )


def _format_label(case: CohortCase) -> str:
    return f"{case.name}, {case.result['date']}" if case.result["date"] else case.name


def _get_curve_value(case: CohortCase, step: str, metric: str) -> float | None:
    if step != WHOLE_CASE:
        return case.get_metric(step, metric)
    if not case.is_complete:
        return None
    return case.get_metric(step, "operating_s" if metric == "duration_s" else metric)


def _get_normalised_value(case: CohortCase, metric: str, landmark: str | None) -> float | None:
    value = case.get_metric(RATED_STEP, metric, landmark)
    if value and METRICS[metric].unit.startswith("px"):
        return value * PAPER_WIDTH_PX / (case.result["width_px"] or PAPER_WIDTH_PX)
    return value


def _group_into_series(cases: list[CohortCase]) -> list[SurgeonSeries]:
    groups: dict[tuple[str, str, bool], list[CohortCase]] = defaultdict(list)
    for case in cases:
        groups[case.surgeon, case.result["technique"], case.result["simulated"]].append(case)
    return [SurgeonSeries(*key, groups[key]) for key in sorted(groups)]


def _select_rated_cases(cases: list[CohortCase], ratings: Ratings) -> list[CohortCase]:
    rated = [
        case
        for case in cases
        if case.name in ratings
        and case.result["technique"] == "phaco"
        and case.get_metric(RATED_STEP, "duration_s")
    ]
    return [case for case in rated if not case.result["simulated"]] or rated


def _correlate_metrics(cases: list[CohortCase], ratings: Ratings) -> Iterator[RatedMetric]:
    means = [fmean(ratings[case.name].values()) for case in cases]
    surgeons = [case.known_surgeon for case in cases]
    for landmark, metric in CORRELATED_METRICS:
        values = [_get_normalised_value(case, metric, landmark) for case in cases]
        points = [(_format_label(case), x, None) for case, x in zip(cases, values, strict=True)]
        scatter = plot_rating_scatter(points, means, metric)
        yield RatedMetric(landmark, metric, compute_spearman(values, means, surgeons), scatter)


def _write_statistics(directory: Path, metrics: list[RatedMetric], pairs: list[RaterPair]) -> None:
    if not metrics:  # Remove the stale files of an earlier run.
        for name in (CORRELATIONS_FILE, AGREEMENT_FILE):
            (directory / name).unlink(missing_ok=True)
        return
    interval = ("cases", "spearman_rho", "ci95_low", "ci95_high")
    write_csv(
        directory / CORRELATIONS_FILE,
        ("step", "landmark", "metric", *interval),
        ((RATED_STEP, x.landmark, x.metric, *_round_all(*x.correlation)) for x in metrics),
    )
    write_csv(
        directory / AGREEMENT_FILE,
        ("rater", "other_rater", *interval, "icc", "mean_difference"),
        ((x.first, x.second, *_round_all(*x.correlation, x.icc, x.mean_difference)) for x in pairs),
    )


def _round_all(*values: float | None) -> list[float | None]:
    return [None if value is None else round(value, 3) for value in values]


def _collect_notices(
    cases: list[CohortCase], all_series: list[SurgeonSeries], uncorrelated_count: int
) -> list[str]:
    counts = {
        "Left out, because no eye was found": sum(not case.result["eye_seen"] for case in cases),
        "Left off the whole-case curves, as showing only part of an operation": sum(
            case.result["eye_seen"] and not case.is_complete for case in cases
        ),
        "With a doubtful step, which is left out until given with --steps or confirmed": sum(
            bool(case.doubtful_steps) for case in cases
        ),
        "Undated, and placed last in the order given": sum(not x.result["date"] for x in cases),
        "Rated but not correlated (no certain phaco step, or simulated)": uncorrelated_count,
    }
    notices = [f"{label}: {count} of the cases." for label, count in counts.items() if count]
    if (models := len({case.result["model"] for case in cases})) > 1:
        notices.append(f"{models} different models made these results, which can shift a curve.")
    return notices + [MSICS_NOTICE] * any(series.technique == "msics" for series in all_series)
