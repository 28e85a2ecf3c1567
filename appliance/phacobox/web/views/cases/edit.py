"""Editing a case: details, steps and operators; split, merge, reanalysis and deletion."""

from flask import Blueprint, request
from flask.typing import ResponseReturnValue

from phacobox.cases import editing
from phacobox.constants import STEPS
from phacobox.errors import InputError
from phacobox.storage.annotations import StepAnnotation
from phacobox.storage.person_names import clean_reference, make_person_key
from phacobox.surgery.steps.timeline import STEP_TITLES, validate_steps
from phacobox.web import form_states as states
from phacobox.web import forms
from phacobox.web.auth.case_access import AuthorisedCase, Permission, find_cases, open_case
from phacobox.web.auth.policy import CLINICIANS, allow_roles
from phacobox.web.case_editing import edit_annotations, refresh_and_redirect
from phacobox.web.context import context, log_action
from phacobox.web.responses import redirect_to, redirect_to_case
from phacobox.web.revisions import check_revision
from phacobox.web.template_filters import format_datetime_input, format_precise_time

blueprint = Blueprint("case_edit", __name__, url_prefix="/cases/<case_id>")


@blueprint.post("/details")
@allow_roles(CLINICIANS, case=Permission.EDIT)
@check_revision(states.describe_details)
def save_details(case: AuthorisedCase) -> ResponseReturnValue:
    started_at = forms.get_datetime("started_at") if case.is_manageable else None
    with edit_annotations(case) as annotations:
        before = annotations.model_copy()
        annotations.patient = clean_reference(forms.get_text("patient"))
        annotations.eye = forms.get_choice("eye", ["", "OD", "OS"])
        annotations.technique = forms.get_choice("technique", ["", "phaco", "msics"])
        if annotations.biometry and annotations.biometry["eye"] != annotations.eye:
            raise InputError("the attached biometry is of the other eye; remove it first")
        if case.is_manageable:
            annotations.surgeon = forms.get_person_name("surgeon")
            annotations.example = forms.is_checked("example")
    changed = [name for name, value in annotations if value != getattr(before, name)]
    stored_date = format_datetime_input(case.record.started_at)
    if started_at and format_datetime_input(started_at) != stored_date:
        editing.set_case_date(context.store, case.id, started_at)
        changed.append("date")
    if changed:
        log_action("changed the details", case.id, ", ".join(changed))
    if annotations.example:  # Start creating the masked copy in the background.
        context.video_cache.get_masked_video(case.directory, context.config.privacy)
    return refresh_and_redirect(case, "Details saved.")


@blueprint.post("/star")
@allow_roles(CLINICIANS, case=Permission.EDIT)
@check_revision(states.describe_star)
def set_star(case: AuthorisedCase) -> ResponseReturnValue:
    with edit_annotations(case) as annotations:
        annotations.starred = forms.is_checked("starred")
    log_action("starred" if annotations.starred else "unstarred", case.id)
    message = "Starred. Its video is exempt from retention." if annotations.starred else ""
    return redirect_to_case(case.id, message)


@blueprint.post("/steps")
@allow_roles(CLINICIANS, case=Permission.EDIT)
@check_revision(states.describe_steps)
def save_steps(case: AuthorisedCase) -> ResponseReturnValue:
    # An unedited time keeps its full precision, so that its step's metrics do not change.
    stored = case.result["steps"] if case.result else []
    times_s = [time_s for step in stored for time_s in (step["start_s"], step["end_s"])]
    exact_times_s = {format_precise_time(time_s): time_s for time_s in times_s}

    def parse_time(text: str) -> float:
        return exact_times_s.get(text) or forms.parse_case_time(text, case.record.duration_s)

    rows = zip(*map(request.form.getlist, ("step", "start", "end")), strict=False)
    steps = [(name, parse_time(start), parse_time(end)) for name, start, end in rows]
    if not steps:
        raise InputError("keep at least one step, or go back to the detected steps")
    _validate_step_order(steps)
    with edit_annotations(case) as annotations:
        annotations.steps = [StepAnnotation(**step._asdict()) for step in validate_steps(steps)]
        annotations.steps_by_teacher = case.is_manageable
    log_action("corrected the steps", case.id)
    return refresh_and_redirect(case, "Steps saved, and the metrics recomputed.")


@blueprint.post("/steps/reset")
@allow_roles(CLINICIANS, case=Permission.EDIT)
@check_revision(states.describe_steps)
def reset_steps(case: AuthorisedCase) -> ResponseReturnValue:
    with edit_annotations(case) as annotations:
        annotations.steps = None
    log_action("went back to the detected steps", case.id)
    return refresh_and_redirect(case, "Back to the detected steps.")


@blueprint.post("/operators")
@allow_roles(CLINICIANS, case=Permission.EDIT)
@check_revision(states.describe_operators)
def save_operators(case: AuthorisedCase) -> ResponseReturnValue:
    with edit_annotations(case) as annotations:
        named = {step: forms.get_person_name(step) for step in STEPS if step in request.form}
        annotations.operators = {
            step: name
            for step, name in (annotations.operators | named).items()
            if name and make_person_key(name) != make_person_key(annotations.surgeon)
        }
    others = (f"{STEP_TITLES[step]}: {name}" for step, name in annotations.operators.items())
    log_action("set who did each step", case.id, "; ".join(others))
    return redirect_to_case(case.id, "Saved. Each step counts for its operator.")


def _validate_step_order(steps: list[tuple[str, float, float]]) -> None:
    """Report empty and overlapping steps with the titles and times that the page shows."""
    title, end_s = "", 0.0
    for name, start_s, next_end_s in sorted(steps, key=lambda step: step[1:]):
        prefix = f"{STEP_TITLES.get(name, 'a step')} starts at {format_precise_time(start_s)}"
        if next_end_s <= start_s:
            raise InputError(f"{prefix}, so it must end after that")
        if start_s < end_s:
            raise InputError(f"{prefix}, before {title} ends at {format_precise_time(end_s)}")
        title, end_s = STEP_TITLES.get(name, "a step"), next_end_s


@blueprint.post("/split")
@allow_roles(CLINICIANS, case=Permission.MANAGE)
@check_revision(states.describe_contents)
def split_case(case: AuthorisedCase) -> ResponseReturnValue:
    at_s = forms.get_case_time("at", case.record.duration_s)
    first, second = editing.split_case(context.store, case.id, at_s)
    log_action("split", case.id, f"into {first} and {second}")
    return redirect_to_case(first, "Split in two. This is the earlier part.")


@blueprint.post("/merge")
@allow_roles(CLINICIANS, case=Permission.MANAGE)
@check_revision(lambda case: states.describe_cases(find_cases([case.id, forms.get_text("other")])))
def merge_cases(case: AuthorisedCase) -> ResponseReturnValue:
    if not (other_id := forms.get_text("other")):
        raise InputError("choose the case to merge with")
    other = open_case(other_id, Permission.MANAGE)
    first, second = sorted((case, other), key=_get_sort_key)
    merged = editing.merge_cases(context.store, first.id, second.id)
    log_action("merged", merged, f"from {first.id} and {second.id}")
    return redirect_to_case(merged, "Merged into one case.")


@blueprint.post("/boundaries")
@allow_roles(CLINICIANS, case=Permission.MANAGE)
@check_revision(states.describe_boundaries)
def accept_boundaries(case: AuthorisedCase) -> ResponseReturnValue:
    with context.store.edit_case(case.id) as record:
        record.doubtful_start = record.doubtful_end = ""
    log_action("accepted the case boundaries", case.id)
    return redirect_to_case(case.id)


@blueprint.post("/make-case")
@allow_roles(CLINICIANS, case=Permission.MANAGE)
def convert_to_case(case: AuthorisedCase) -> ResponseReturnValue:
    editing.convert_footage_to_case(context.store, case.id)
    log_action("converted unassigned video to a case", case.id)
    return redirect_to_case(case.id, "This is now a case, and will be analysed.")


@blueprint.post("/reanalyse")
@allow_roles(CLINICIANS, case=Permission.MANAGE)
def reanalyse_case(case: AuthorisedCase) -> ResponseReturnValue:
    editing.queue_reanalysis(context.store, case.id)
    log_action("asked for a new analysis", case.id)
    return redirect_to_case(case.id, "Queued. Annotations are kept.")


@blueprint.post("/delete")
@allow_roles(CLINICIANS, case=Permission.MANAGE)
@check_revision(states.describe_contents)
def delete_case(case: AuthorisedCase) -> ResponseReturnValue:
    context.store.delete_case(case.id)
    log_action("deleted", case.id)
    return redirect_to("cases.list_cases", "The case and all its data are deleted.")


def _get_sort_key(case: AuthorisedCase) -> tuple[bool, str, float]:
    """Match `queries.OLDEST_FIRST`."""
    started_at = case.row["started_at"]
    return started_at is None, started_at or "", case.row["stored_at_s"]
