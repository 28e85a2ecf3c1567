"""The hospital's own rating rubric."""

from flask import Blueprint, render_template
from flask.typing import ResponseReturnValue

from phacobox.admin.rubrics import (
    MAX_SCORE,
    load_hospital_rubric,
    parse_rubric,
    replace_hospital_rubric,
)
from phacobox.web import form_states as states
from phacobox.web import forms
from phacobox.web.auth.policy import TEACHERS, allow_roles
from phacobox.web.context import context, log_action
from phacobox.web.responses import redirect_to
from phacobox.web.revisions import check_revision
from phacobox.web.template_filters import format_count

blueprint = Blueprint("rubric", __name__, url_prefix="/settings/rubric")


@blueprint.get("")
@allow_roles(TEACHERS)
def show_rubric() -> str:
    return render_template("settings/rubric.html", rubric=load_hospital_rubric(context.store))


@blueprint.post("")
@allow_roles(TEACHERS, max_bytes=10**6)
@check_revision(lambda: states.describe_rubric(load_hospital_rubric(context.store)))
def upload_rubric() -> ResponseReturnValue:
    scale = [forms.get_integer(f"{end}_score", 0, MAX_SCORE) for end in ("lowest", "highest")]
    rubric, unused = parse_rubric(*forms.read_upload("rubric"), forms.get_text("name", 60), *scale)
    replace_hospital_rubric(context.store, rubric)
    log_action("loaded a rubric", detail=rubric.name)
    message = f"Loaded {format_count(len(rubric.items), 'item')} as “{rubric.name}”."
    note = f" Columns not used: {', '.join(unused)[:500]}." if unused else ""
    return redirect_to(".show_rubric", message + note)


@blueprint.post("/remove")
@allow_roles(TEACHERS)
@check_revision(lambda: states.describe_rubric(load_hospital_rubric(context.store)))
def remove_rubric() -> ResponseReturnValue:
    replace_hospital_rubric(context.store, None)
    log_action("removed the rubric")
    return redirect_to(".show_rubric", "Removed. Ratings already given are kept.")
