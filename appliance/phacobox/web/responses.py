"""Redirects and error responses: HTML for browsers, JSON for scripts and the API."""

import errno
import os

from flask import Flask, flash, g, jsonify, redirect, render_template, request, url_for
from flask_wtf.csrf import CSRFError
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge
from werkzeug.wrappers import Response

from phacobox.admin.audit_log import AuditLogError
from phacobox.errors import InputError
from phacobox.storage.store import CaseNotFoundError
from phacobox.web.auth.policy import get_api_scope, is_script_request
from phacobox.web.context import context
from phacobox.web.revisions import StaleFormError
from phacobox.web.template_filters import format_bytes, format_sentence

HEADINGS = {403: "Not allowed", 404: "Not found", 429: "Please wait", 500: "Something went wrong"}


def redirect_to(endpoint: str, message: str = "") -> Response:
    return redirect_to_url(url_for(endpoint), message)


def redirect_to_case(case_id: str, message: str = "") -> Response:
    return redirect_to_url(url_for("case.show_case", case_id=case_id), message)


def redirect_to_url(location: str, message: str = "") -> Response:
    if message:
        flash(message)
    return jsonify(location=location) if is_script_request() else redirect(location, 303)


def register_error_handlers(app: Flask) -> None:
    app.register_error_handler(InputError, _handle_input_error)
    app.register_error_handler(OSError, _handle_os_error)
    app.register_error_handler(HTTPException, _handle_http_error)


def _handle_input_error(error: InputError) -> Response:
    message = str(error).replace(f"{context.store.data_directory}{os.sep}", "")
    status = {CaseNotFoundError: 404, AuditLogError: 507}.get(type(error), 400)
    return _make_error_response(status, format_sentence(message))


def _handle_os_error(error: OSError) -> Response:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return _make_error_response(507, "The unit’s disk is full, so nothing was changed.")
    if isinstance(error, FileNotFoundError):
        return _make_error_response(404, "The file does not exist, or has just been deleted.")
    raise error


def _handle_http_error(error: HTTPException) -> Response:
    message = error.description or ""
    if isinstance(error, CSRFError):
        message = "This page is out of date. Reload it, then try again."
    elif isinstance(error, RequestEntityTooLarge):
        message = f"The request exceeds {format_bytes(request.max_content_length or 0)}."
    elif error.code == 404 and not request.endpoint:
        message = "There is nothing at this address."
    elif error.code == 500:
        message = "Internal error. The unit’s log has the details."
    fields = {"revision": error.revision} if isinstance(error, StaleFormError) else {}
    response = _make_error_response(error.code or 500, message, **fields)
    response.headers.extend(pair for pair in error.get_headers() if pair[0] != "Content-Type")
    return response


def _make_error_response(status: int, message: str, **fields: str) -> Response:
    if is_script_request() or get_api_scope():
        response: Response = jsonify(error=message, **fields)
    else:
        page = "error.html" if "account" in g else "login/error.html"
        heading = HEADINGS.get(status, "That did not work")
        text = render_template(page, heading=heading, message=message)
        response = Response(text, mimetype="text/html")
    response.status_code = status
    return response
