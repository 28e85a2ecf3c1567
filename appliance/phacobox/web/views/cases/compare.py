"""Plays the same step of two cases side by side."""

from flask import Blueprint, abort, render_template

from phacobox.constants import STEPS
from phacobox.surgery.result_schema import list_doubtful_steps
from phacobox.web import forms
from phacobox.web.auth.case_access import AuthorisedCase, Permission, Row, open_case
from phacobox.web.auth.policy import CLINICIANS, allow_roles
from phacobox.web.baseline import get_headline_metrics
from phacobox.web.context import log_view
from phacobox.web.queries import find_comparison_candidates
from phacobox.web.template_filters import format_date, format_time_of_day

blueprint = Blueprint("compare", __name__)


@blueprint.get("/cases/<case_id>/compare")
@allow_roles(CLINICIANS, case=Permission.VIEW)
def compare_cases(case: AuthorisedCase) -> str:
    performed = {step["step"] for step in case.result["steps"]} if case.result else set()
    steps = [step for step in STEPS if step in performed]
    if not steps or not case.directory.find_video():
        abort(404, "This case has no video with steps to compare.")
    step = forms.get_text("step")
    step = step if step in steps else "phaco" if "phaco" in steps else steps[0]
    candidates = {
        title: {row["id"]: _format_label(row) for row in rows}
        for title, rows in find_comparison_candidates(case.row, step).items()
    }
    first = next((id for group in candidates.values() for id in group), "")
    other_id = forms.get_text("with") or first
    cases = [case, open_case(other_id, Permission.VIEW)] if other_id else [case]
    if other_id and not any(other_id in group for group in candidates.values()):
        candidates["Chosen"] = {other_id: _format_label(cases[1].row)}
    for shown_case in cases:
        log_view("viewed", shown_case.id)
    return render_template(
        "compare.html",
        case=case,
        steps=steps,
        step=step,
        candidates=candidates,
        other_id=other_id,
        sides=[_describe_side(shown_case, step) for shown_case in cases],
        metrics=get_headline_metrics(step),
    )


def _describe_side(case: AuthorisedCase, step: str) -> Row:
    steps, metrics = (
        (case.result["steps"], case.result["step_metrics"]) if case.result else ([], [])
    )
    spans = [[span["start_s"], span["end_s"]] for span in steps if span["step"] == step]
    return {
        "id": case.id,
        "label": _format_label(case.row | {"surgeon": case.annotations.get_operator(step)}),
        "spans": spans if case.is_playable else [],
        "doubtful": (is_doubtful := step in list_doubtful_steps(steps)),
        "metrics": next((row for row in metrics if row["step"] == step and not is_doubtful), {}),
    }


def _format_label(row: Row) -> str:
    if row["permission"] < Permission.EDIT:
        return f"Shared example {row['id'][:4]}"
    when = f"Undated case {row['id'][:4]}"
    if started_at := row["started_at"]:
        when = f"{format_date(started_at)}, {format_time_of_day(started_at)}"
    return " · ".join(filter(None, (when, row["surgeon"], row["patient"])))
