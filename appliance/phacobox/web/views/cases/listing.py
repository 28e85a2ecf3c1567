"""The case list: search, bulk assignment and upload."""

from itertools import groupby
from pathlib import Path

from flask import Blueprint, abort, render_template, request, url_for
from flask.typing import ResponseReturnValue

from phacobox.cases.importer import DuplicateRecordingError, import_recording
from phacobox.constants import TECHNIQUES
from phacobox.errors import InputError
from phacobox.storage.annotations import CaseAnnotations
from phacobox.storage.person_names import clean_reference
from phacobox.util.paths import natural_sort_key
from phacobox.video.part_order import sort_parts
from phacobox.web import form_states as states
from phacobox.web import forms, queries
from phacobox.web.auth.case_access import Permission, Row, find_cases, open_case
from phacobox.web.auth.policy import CLINICIANS, TEACHERS, allow_roles
from phacobox.web.context import (
    context,
    get_user,
    is_teacher,
    log_action,
    log_view,
)
from phacobox.web.responses import redirect_to_case, redirect_to_url
from phacobox.web.revisions import check_revision
from phacobox.web.template_filters import format_bytes, format_count, format_date

blueprint = Blueprint("cases", __name__, url_prefix="/cases")
PAGE_SIZE = 60
MAX_UPLOAD_BYTES = 20 * 10**9


@blueprint.get("")
@allow_roles(CLINICIANS)
def list_cases() -> str:
    forms.require_known_parameters(*queries.FILTER_NAMES, "page")
    search = queries.CaseSearch(Permission.VIEW)
    total = search.count_cases()
    page, page_count = forms.get_page(total, PAGE_SIZE)
    log_view("listed cases")
    status = context.get_status() if is_teacher() else None
    rows = search.list_cases(PAGE_SIZE, (page - 1) * PAGE_SIZE)
    return render_template(
        "cases.html",
        days=[(title, list(group)) for title, group in groupby(rows, _get_group_title)],
        rows=rows,
        total=total,
        page=page,
        page_count=page_count,
        filters=_get_filters(),
        flags=queries.FLAG_FILTERS,
        shown=queries.SHOW_FILTERS | (queries.FOOTAGE_FILTER if is_teacher() else {}),
        surgeons=queries.list_surgeons(),
        problems=status.problems if status else [],
        max_bytes=MAX_UPLOAD_BYTES,
    )


@blueprint.post("/assign")
@allow_roles(TEACHERS)
@check_revision(lambda: states.describe_cases(find_cases(request.form.getlist("case"))))
def assign_cases() -> ResponseReturnValue:
    case_ids = list(dict.fromkeys(request.form.getlist("case")))
    surgeon = forms.get_person_name("new_surgeon")
    technique = forms.get_choice("technique", ["", *TECHNIQUES])
    if not 0 < len(case_ids) <= PAGE_SIZE:
        raise InputError(f"select from 1 to {PAGE_SIZE} cases first")
    if not surgeon and not technique:
        raise InputError("choose a surgeon or a technique to set")
    for case in [open_case(case_id, Permission.MANAGE) for case_id in case_ids]:
        with context.store.edit_annotations(case.id) as annotations:
            annotations.surgeon = surgeon or annotations.surgeon
            annotations.technique = technique or annotations.technique  # type: ignore[assignment]
        log_action("assigned", case.id, ", ".join(filter(None, (surgeon, technique))))
    url = url_for(".list_cases", **_get_filters(), page=request.args.get("page"))
    return redirect_to_url(url, f"Updated {format_count(len(case_ids), 'case')}.")


def _get_group_title(row: Row) -> str:
    is_editable = row["permission"] >= Permission.EDIT
    return format_date(row["started_at"]) if is_editable else "Shared examples"


def _get_filters() -> Row:
    return {name: value for name in queries.FILTER_NAMES if (value := request.args.get(name))}


@blueprint.post("/upload")
@allow_roles(CLINICIANS, max_bytes=MAX_UPLOAD_BYTES)
def upload_recording() -> ResponseReturnValue:
    uploads = sorted(forms.get_uploads("video"), key=lambda item: natural_sort_key(Path(item[1])))
    surgeon = forms.get_person_name("surgeon") if is_teacher() else get_user().name
    patient = clean_reference(forms.get_text("patient"))
    annotations = CaseAnnotations(surgeon=surgeon, patient=patient)
    parts = sort_parts([path for path, _ in uploads], [name for _, name in uploads])
    date = forms.get_datetime("started_at")
    with forms.name_uploads_in_errors(uploads):
        try:
            case_id = import_recording(
                context.store, parts, annotations, started_at=date, move=True
            )
        except DuplicateRecordingError:
            abort(409, "This recording is on the unit already.")
    log_action("uploaded", case_id, format_bytes(request.content_length or 0))
    return redirect_to_case(case_id, "Uploaded. It is analysed when the unit is idle.")
