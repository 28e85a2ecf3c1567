"""Editing a case's annotations, with the limits on what a trainee can change."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from flask import abort
from werkzeug.wrappers import Response

from phacobox.cases.reports import create_case_pipeline, refresh_report
from phacobox.storage.annotations import CaseAnnotations
from phacobox.storage.reviews import find_operator_key, get_reviewed_flags
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import OBSERVATIONS_FILE
from phacobox.surgery.steps.timeline import is_whole_operation
from phacobox.web.auth.case_access import AuthorisedCase
from phacobox.web.context import context, is_teacher
from phacobox.web.responses import redirect_to_case

PROTECTED_FIELDS = {
    "steps": "corrected these steps",
    "starred": "starred this case",
    "operators": "set who did these steps",
    "biometry": "attached this biometry",
}


@contextmanager
def edit_annotations(case: AuthorisedCase) -> Iterator[CaseAnnotations]:
    """Like `Store.edit_annotations`, but abort with 403 if the edit needs a teacher."""
    with context.store.edit_annotations(case.id) as annotations:
        original = annotations.model_copy(deep=True)
        yield annotations
        changed = {name for name, value in annotations if value != getattr(original, name)}
        if "steps_by_teacher" in changed:  # The steps were saved again with the same values.
            changed.add("steps")
        protected = set(original.teacher_fields)
        if is_teacher():
            protected |= changed & PROTECTED_FIELDS.keys()
        else:
            for name in changed & protected:
                if getattr(original, name):
                    reason = f"A teacher {PROTECTED_FIELDS.get(name, 'entered this')}"
                    abort(403, f"{reason}, so only a teacher can change that.")
            protected -= changed
            if changed & {"steps", "operators", "technique"}:
                _require_same_attribution(case, original, annotations)
        annotations.teacher_fields = sorted(protected)


def is_teacher_name(name: str) -> bool:
    account = context.accounts.load_accounts().find_account(name)
    return account is not None and account.role == "teacher"


def refresh_and_redirect(case: AuthorisedCase, message: str) -> Response:
    """Regenerate a stale report synchronously, so that the page shows the new metrics."""
    if "report" in case.directory.load_case().todo:
        refresh_report(context.store, case.id)
    return redirect_to_case(case.id, message)


def _require_same_attribution(
    case: AuthorisedCase, original: CaseAnnotations, edited: CaseAnnotations
) -> None:
    """Refuse an edit that changes whose complication rate, if any, a flag counts in."""
    result = case.directory.load_result()
    times_s = [
        flag.start_s
        for flag in get_reviewed_flags(result, original)
        if not (flag.review and flag.status == "dismissed" and is_teacher_name(flag.review.by))
    ]
    if not (times_s and result):
        return
    steps = [(x["step"], x["start_s"], x["end_s"]) for x in result["steps"]]
    new_steps, technique = steps, result["technique"]
    if (edited.steps, edited.technique) != (original.steps, original.technique):
        given = [(x.step, x.start_s, x.end_s) for x in edited.steps or []]
        observations = Observations.load(case.directory.path / OBSERVATIONS_FILE)
        pipeline = create_case_pipeline(case.directory, case.record)
        pipeline = replace(pipeline, steps=given or None, technique=edited.technique or None)
        findings = pipeline.compute_findings(observations)
        new_steps, technique = list(findings.steps), findings.technique
    was_whole, is_whole = (is_whole_operation(x[0] for x in rows) for rows in (steps, new_steps))
    leaves_rate = technique != result["technique"] or (was_whole and not is_whole)
    if leaves_rate or any(
        find_operator_key(original, steps, time_s) != find_operator_key(edited, new_steps, time_s)
        for time_s in times_s
    ):
        abort(403, "That changes whose complication rate a flag counts in, so it needs a teacher.")
