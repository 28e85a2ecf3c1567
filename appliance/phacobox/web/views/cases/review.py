"""Flag verdicts, comments and ratings."""

from typing import Any

from flask import Blueprint, abort
from flask.typing import ResponseReturnValue

from phacobox.admin.rubrics import Rubric, list_rubrics
from phacobox.analysis.verification.qualification_examples import save_reviewed_example
from phacobox.errors import InputError
from phacobox.storage.annotations import (
    CaseAnnotations,
    CaseComment,
    CaseRating,
    FlagReview,
    ItemScore,
)
from phacobox.storage.reviews import ReviewedFlag, get_reviewed_flags, review_overlaps
from phacobox.surgery.complications.kinds import COMPLICATION_TITLES, KINDS
from phacobox.surgery.complications.verification_result import VERIFICATION_FILE, VerificationResult
from phacobox.web import form_states as states
from phacobox.web import forms
from phacobox.web.auth.case_access import AuthorisedCase, Permission
from phacobox.web.auth.policy import CLINICIANS, allow_roles
from phacobox.web.case_editing import is_teacher_name
from phacobox.web.context import context, get_user, is_teacher, log_action
from phacobox.web.responses import redirect_to_case
from phacobox.web.revisions import check_revision

blueprint = Blueprint("review", __name__, url_prefix="/cases/<case_id>")
MAX_COMMENT_LENGTH, MAX_COMMENTS, MAX_REVIEWS = 2000, 200, 100
ADDED_FLAG_DURATION_S = 2.0  # A manually added complication has only a start time.


@blueprint.post("/flags")
@allow_roles(CLINICIANS, case=Permission.EDIT)
@check_revision(lambda case: states.describe_verdict(_find_flag(case, case.annotations)))
def review_flag(case: AuthorisedCase) -> ResponseReturnValue:
    """Set a verdict, which "open" clears. Confirming an unflagged time adds a complication."""
    kind = forms.get_choice("kind", KINDS)
    verdict = forms.get_choice("verdict", ["confirmed", "dismissed", "open"])
    start_s = forms.get_case_time("start", case.record.duration_s)
    with context.store.edit_annotations(case.id) as annotations:
        known = _find_flag(case, annotations)
        if not known and verdict != "confirmed":
            raise InputError("that flag has changed since the page was loaded; reload it")
        span = (known.start_s, known.end_s) if known else (start_s, start_s + ADDED_FLAG_DURATION_S)
        for earlier in [x for x in annotations.reviews if review_overlaps(x, kind, *span)]:
            if not is_teacher() and is_teacher_name(earlier.by):
                abort(403, f"{earlier.by} has reviewed this flag, so only a teacher can change it.")
            annotations.reviews.remove(earlier)
        if len(annotations.reviews) >= MAX_REVIEWS:
            raise InputError(f"a case holds at most {MAX_REVIEWS} reviewed flags")
        if verdict != "open":
            fields: dict[str, Any] = {"kind": kind, "verdict": verdict, "by": get_user().name}
            annotations.reviews.append(FlagReview(start_s=span[0], end_s=span[1], **fields))
        _save_qualification_example(case, kind, span, verdict)
    action = "reopened" if verdict == "open" else verdict if known else "added"
    log_action(f"{action} a flag", case.id)
    return redirect_to_case(case.id, f"{COMPLICATION_TITLES[kind]}: {action}.")


@blueprint.post("/comments")
@allow_roles(CLINICIANS, case=Permission.EDIT)
def add_comment(case: AuthorisedCase) -> ResponseReturnValue:
    text = forms.get_text("comment", MAX_COMMENT_LENGTH, multiline=True)
    at_s = forms.get_case_time("at", case.record.duration_s)
    if not text:
        raise InputError("write the comment first")
    with context.store.edit_annotations(case.id) as annotations:
        if len(annotations.comments) >= MAX_COMMENTS:
            raise InputError(f"a case holds at most {MAX_COMMENTS} comments")
        comment = CaseComment(start_s=at_s, end_s=at_s, text=text, by=get_user().name)
        annotations.comments.append(comment)
    log_action("commented", case.id)
    return redirect_to_case(case.id, "Comment added.")


@blueprint.post("/comments/remove")
@allow_roles(CLINICIANS, case=Permission.EDIT)
def remove_comment(case: AuthorisedCase) -> ResponseReturnValue:
    with context.store.edit_annotations(case.id) as annotations:
        for entry in [x for x in annotations.comments if x.id == forms.get_text("comment")]:
            if entry.by != get_user().name and not case.is_manageable:
                abort(403, "Only its author or a teacher can remove a comment.")
            annotations.comments.remove(entry)
    log_action("removed a comment", case.id)
    return redirect_to_case(case.id, "Comment removed.")


@blueprint.post("/rating")
@allow_roles(CLINICIANS, case=Permission.EDIT)
@check_revision(lambda case: states.describe_rating(case, _get_rubric()))
def save_rating(case: AuthorisedCase) -> ResponseReturnValue:
    """Replace the user's rating on this rubric. Items are optional."""
    rubric = _get_rubric()
    limits = rubric.lowest, rubric.highest
    scores = [
        ItemScore(
            item=item.title, step=item.step, score=forms.get_integer(f"score_{index}", *limits)
        )
        for index, item in enumerate(rubric.items)
        if forms.get_text(f"score_{index}")
    ]
    with context.store.edit_annotations(case.id) as annotations:
        own = (get_user().name, rubric.name)
        annotations.ratings = [x for x in annotations.ratings if (x.by, x.rubric) != own]
        if scores:
            scale = rubric.model_dump(include={"lowest", "highest"})
            annotations.ratings.append(
                CaseRating(by=get_user().name, rubric=rubric.name, scores=scores, **scale)
            )
    log_action("rated", case.id, rubric.name)
    return redirect_to_case(case.id, "Rating saved." if scores else "Rating removed.")


def _find_flag(case: AuthorisedCase, annotations: CaseAnnotations) -> ReviewedFlag | None:
    """Return the flag of the submitted `kind` that contains the submitted `start` time."""
    kind, time_s = forms.get_text("kind"), forms.get_case_time("start", case.record.duration_s)
    flags = get_reviewed_flags(case.result, annotations)
    return next((x for x in flags if x.kind == kind and x.start_s <= time_s <= x.end_s), None)


def _get_rubric() -> Rubric:
    for rubric in list_rubrics(context.store):
        if rubric.version == forms.get_text("rubric"):
            return rubric
    raise InputError("the rubric has changed since the page was loaded; reload it")


def _save_qualification_example(
    case: AuthorisedCase, kind: str, span: tuple[float, float], verdict: str
) -> None:
    verification = VerificationResult.load(case.directory.path / VERIFICATION_FILE)
    if (flag := verification and verification.find_flag(kind, *span)) and flag.picture:
        present = None if verdict == "open" else verdict == "confirmed"
        save_reviewed_example(case.directory.path, kind, flag.frame_s, flag.picture, present)
