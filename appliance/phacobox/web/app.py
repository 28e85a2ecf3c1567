"""The Flask application factory."""

import secrets
from pathlib import Path

from flask import Flask, Response, request, send_from_directory
from flask_talisman import Talisman
from flask_wtf import CSRFProtect
from jinja2 import FileSystemLoader, StrictUndefined
from markupsafe import Markup

from phacobox.report.rendering import TEMPLATES, add_report_helpers, load_stylesheet
from phacobox.web import form_states, responses, revisions, template_filters
from phacobox.web.auth import policy
from phacobox.web.context import AppContext, context, require_audit_log
from phacobox.web.upload_request import UploadRequest
from phacobox.web.views import account, api, auth, lens, live, progress
from phacobox.web.views.cases import compare, detail, edit, export, listing, review
from phacobox.web.views.labelling import editor
from phacobox.web.views.labelling import listing as label_listing
from phacobox.web.views.settings import (
    adaptation,
    audit_log,
    capture,
    health_storage,
    models,
    rubric,
    segmentation_model,
    site,
    users,
)

BLUEPRINT_MODULES = (
    *(account, api, auth, lens, live, progress),
    *(compare, detail, edit, export, listing, review),
    *(adaptation, editor, label_listing),
    *(audit_log, capture, health_storage, models, rubric, segmentation_model, site, users),
)
STATIC_ENDPOINTS = ("static", "report_stylesheet")
CONTENT_SECURITY_POLICY = {
    "default-src": "'none'",
    "base-uri": "'none'",
    "connect-src": "'self'",
    "form-action": "'self'",
    "frame-ancestors": "'none'",
    "img-src": "'self' blob: data:",
    "media-src": "'self'",
    "script-src": "'self'",
    "style-src": "'self'",
}


def create_app(data_directory: Path, *, secure: bool = False) -> Flask:
    """Set `secure` if the application is served over HTTPS."""
    app = Flask(__name__)
    app.request_class = UploadRequest
    app.extensions["context"] = AppContext(data_directory)
    app.config.update(
        SECRET_KEY=secrets.token_bytes(32),  # Sessions end with the process.
        SESSION_COOKIE_NAME="__Host-phacobox" if secure else "phacobox",
        SESSION_COOKIE_SECURE=secure,
        WTF_CSRF_TIME_LIMIT=None,  # A token is valid for its whole session.
    )
    Talisman(
        app,
        force_https=False,  # WebServer redirects.
        strict_transport_security=False,  # HSTS would block a self-signed certificate.
        frame_options="DENY",
        content_security_policy=CONTENT_SECURITY_POLICY,
        content_security_policy_nonce_in=["style-src"],
        referrer_policy="same-origin",
        session_cookie_secure=secure,
    )
    app.before_request(policy.authorise_request)
    CSRFProtect(app)  # After authorisation, because it reads the request body.
    app.before_request(require_audit_log)
    app.after_request(_disable_caching)
    responses.register_error_handlers(app)
    _configure_templates(app)
    for module in BLUEPRINT_MODULES:
        app.register_blueprint(module.blueprint)
    app.add_url_rule("/styles/<name>.css", "report_stylesheet", _send_report_stylesheet)
    for endpoint in STATIC_ENDPOINTS:
        policy.allow_roles(policy.EVERYONE, background=True)(app.view_functions[endpoint])
    policy.validate_access_rules(app)
    return app


def _configure_templates(app: Flask) -> None:
    environment = add_report_helpers(app.jinja_env)
    root = Path(app.root_path)
    environment.loader = FileSystemLoader([root / "templates", TEMPLATES, root / "static"])
    environment.undefined = StrictUndefined
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters.update(template_filters.FILTERS)
    environment.globals.update(
        template_filters.CONSTANTS,
        REPORT_CSS=Markup(load_stylesheet()),
        can_access=policy.can_access,
        get_unit_name=lambda: context.config.site.name,
        encode_revision=revisions.encode_revision,
        states=form_states,
        zip=zip,
    )


def _send_report_stylesheet(name: str) -> Response:
    return send_from_directory(TEMPLATES.parent, f"{name}.css")


def _disable_caching(response: Response) -> Response:
    """Keep patient data out of the browser's disk cache."""
    if request.endpoint not in STATIC_ENDPOINTS or response.status_code >= 400:
        response.headers["Cache-Control"] = "no-store"
    return response
