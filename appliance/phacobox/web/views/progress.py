"""Learning curves, ratings and complication rates, per operator and technique."""

from collections import Counter, defaultdict

from flask import Blueprint, render_template, url_for

from phacobox.constants import STEPS, WHOLE_CASE
from phacobox.report import charts
from phacobox.storage.person_names import make_person_key
from phacobox.surgery.complications.kinds import KINDS
from phacobox.surgery.statistics import compute_rate_interval, compute_spearman
from phacobox.web import forms
from phacobox.web.auth.case_access import Row
from phacobox.web.auth.policy import CLINICIANS, allow_roles
from phacobox.web.baseline import get_headline_metrics
from phacobox.web.context import get_user, is_teacher, log_view
from phacobox.web.queries import CaseSeries, list_series, list_surgeons
from phacobox.web.template_filters import TECHNIQUE_TITLES, format_date

blueprint = Blueprint("progress", __name__)


@blueprint.get("/progress")
@allow_roles(CLINICIANS)
def show_progress() -> str:
    surgeon = forms.get_text("surgeon") if is_teacher() else get_user().name
    step = forms.get_choice("step", ["", WHOLE_CASE, *STEPS]) or WHOLE_CASE
    log_view(f"viewed the progress of {surgeon or 'all surgeons'}")
    series_by_title = {
        TECHNIQUE_TITLES[series.technique] + ", simulated" * series.simulated: series
        for series in list_series(make_person_key(surgeon))
    }
    if (title := forms.get_text("technique")) not in series_by_title:
        title = next(iter(series_by_title), "")
    series = series_by_title.get(title)
    return render_template(
        "progress.html",
        **(_summarise_series(series, step) if series else {}),
        series=series,
        surgeon=surgeon,
        surgeons=list_surgeons() if is_teacher() else [],
        techniques={title: title for title in series_by_title},
        technique=title,
        step=step,
    )


def _summarise_series(series: CaseSeries, step: str) -> Row:
    rows = _add_chart_labels(series.list_step_metrics(step)) if series.person else []
    models = [row["model"] for row in rows]
    return _summarise_complications(series) | {
        "curve_case_count": len(rows),
        "curves": {
            metric: charts.plot_learning_curve(_get_chart_points(rows, metric), metric, models)
            for metric in get_headline_metrics(step)
        },
        "model_count": len(set(models)),
        "rated": _build_rating_charts(series, step),
        "people": [] if series.person else series.list_operators(),
    }


def _summarise_complications(series: CaseSeries) -> Row:
    """Only whole operations enter the rate. Clips are counted separately."""
    flags = series.list_flags()
    all_confirmed = [flag for flag in flags if flag["status"] == "confirmed"]
    confirmed = {(flag["id"], flag["flag"]) for flag in all_confirmed if flag["whole"]}
    complicated_ids, cases = {case_id for case_id, _ in confirmed}, series.list_whole_operations()
    outcomes = [case["id"] in complicated_ids for case in cases]
    return {
        "complicated": len(complicated_ids),
        "interval": compute_rate_interval(outcomes, [case["person"] for case in cases]),
        "complicated_clips": len({flag["id"] for flag in all_confirmed if not flag["whole"]}),
        "by_kind": dict.fromkeys(KINDS, 0) | Counter(kind for _, kind in confirmed),
        "unreviewed": sum(flag["status"] == "open" for flag in flags),
    }


def _build_rating_charts(series: CaseSeries, step: str) -> list[Row]:
    """Return charts per rubric. An unrated WHOLE_CASE falls back on the most rated step."""
    rows = series.list_ratings(step)
    step_counts = Counter(row["step"] for row in rows)
    if step_counts and step not in step_counts:
        step = step_counts.most_common(1)[0][0]
    rows_by_scale = defaultdict(list)
    for row in _add_chart_labels([row for row in rows if row["step"] == step]):
        rows_by_scale[row["rubric"], (row["lowest"], row["highest"])].append(row)
    rated = []
    for (rubric, scale), cases in rows_by_scale.items():
        means, plots = [case["mean"] for case in cases], []
        for metric in get_headline_metrics(step):
            plot = charts.plot_rating_scatter(
                _get_chart_points(cases, metric), means, metric, scale
            )
            values, people = ([case[key] for case in cases] for key in (metric, "person"))
            plots.append((metric, plot, compute_spearman(values, means, people)))
        rated.append({"rubric": rubric, "step": step, "cases": len(cases), "charts": plots})
    return rated


def _add_chart_labels(rows: list[Row]) -> list[Row]:
    for row in rows[-2 * charts.MAX_LINKED_DOTS :]:  # Charts link only their latest points.
        row["label"] = format_date(row["started_at"])
        row["link"] = url_for("case.show_case", case_id=row["id"])
    return rows


def _get_chart_points(rows: list[Row], metric: str) -> list[charts.CasePoint]:
    return [(row.get("label", ""), row[metric], row.get("link")) for row in rows]
