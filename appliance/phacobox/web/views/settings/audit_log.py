"""Searching and downloading the audit log."""

import re
from contextlib import suppress
from datetime import datetime

from flask import Blueprint, render_template, send_file
from flask.typing import ResponseReturnValue

from phacobox.storage.person_names import make_person_key
from phacobox.util.ids import ID_PATTERN
from phacobox.web import forms
from phacobox.web.auth.policy import TEACHERS, allow_roles
from phacobox.web.context import context, log_action, log_view
from phacobox.web.queries import find_ids_by_patient_or_day

blueprint = Blueprint("audit_log", __name__, url_prefix="/settings/audit")
PAGE_SIZE = 100
DATE_FORMATS = ("%Y-%m-%d", "%d %b %Y", "%a %d %b %Y")


@blueprint.get("")
@allow_roles(TEACHERS)
def show_audit_log() -> str:
    log_view("read the audit log")
    search = forms.get_text("search")
    before = forms.get_integer("before", 0, 2**53, default=0)
    case_ids = _find_case_ids(search) if search else []
    events, older = context.audit.find_events(PAGE_SIZE, search, before or None, case_ids)
    return render_template("settings/audit.html", events=events, older=older, search=search)


@blueprint.get("/log.jsonl")
@allow_roles(TEACHERS)
def download_audit_log() -> ResponseReturnValue:
    log_action("exported the audit log")
    return send_file(context.audit.file, "application/jsonl", as_attachment=True)


def _find_case_ids(search: str) -> list[str]:
    """The log names no patients, so a patient reference or a date is resolved by the index."""
    key, day = make_person_key(search), ""
    for date_format in DATE_FORMATS:
        with suppress(ValueError):
            day = datetime.strptime(search, date_format).date().isoformat()
    return re.findall(ID_PATTERN, key) + find_ids_by_patient_or_day(key, day)
