"""Locking, logging and naming of exports."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from flask import Response, abort

from phacobox.config.loader import load_config
from phacobox.config.privacy import PrivacySettings
from phacobox.errors import InputError
from phacobox.web import forms
from phacobox.web.context import context, log_action

IDENTIFYING_COLUMNS = ("started_at", "patient", "eye")


def load_privacy_config() -> PrivacySettings:
    loaded = load_config(context.store.data_directory)
    if loaded.error:
        abort(409, "The unit’s settings have an error, so the regions to blank may be unknown.")
    return loaded.config.privacy


@contextmanager
def lock_exports() -> Iterator[None]:
    if not context.export_lock.acquire(blocking=False):
        abort(429, "Another export is being made. Try again in a minute.")
    try:
        yield
    finally:
        context.export_lock.release()


def log_export(action: str, case_id: str, identified: bool, *details: str) -> str:
    """Return the export's random code, which only the audit log links to `case_id`."""
    code = secrets.token_hex(4)
    log_action(
        action, case_id, ", ".join((f"code {code}", describe_disclosure(identified), *details))
    )
    return code


def is_identified() -> bool:
    """Return whether identifiers are requested. A patient filter identifies what it returns."""
    identified = forms.is_checked("identified")
    if forms.get_text("patient") and not identified:
        raise InputError("the “patient” filter identifies the results, so it needs identified=yes")
    return identified


def describe_disclosure(identified: bool) -> str:
    """For the audit log. A date filter narrows down the dates of pseudonymised results."""
    if identified:
        return "with patient details"
    has_dates = forms.get_text("from") or forms.get_text("to")
    return "pseudonymised, filtered by date" if has_dates else "pseudonymised"


def mark_as_download(response: Response, name: str) -> Response:
    response.headers["Content-Disposition"] = f"attachment; filename=phacobox-{name}"
    return response
