"""The unit's name, the session timeout and the TLS certificate."""

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from phacobox.admin import certificates
from phacobox.config.schema import IDLE_MINUTES_RANGE
from phacobox.web import form_states as states
from phacobox.web import forms
from phacobox.web.auth.policy import ADMINISTRATORS, allow_roles
from phacobox.web.context import context, log_action, update_config
from phacobox.web.responses import redirect_to
from phacobox.web.revisions import check_revision

blueprint = Blueprint("site", __name__, url_prefix="/settings/site")
_check_certificate_revision = check_revision(
    lambda: states.describe_certificate(certificates.describe_certificate(context.store))
)


@blueprint.get("")
@allow_roles(ADMINISTRATORS)
def show_settings() -> str:
    certificate = certificates.describe_certificate(context.store)
    return render_template("settings/site.html", site=context.config.site, certificate=certificate)


@blueprint.post("")
@allow_roles(ADMINISTRATORS)
@check_revision(lambda: states.describe_settings(context.config.site))
def save_settings() -> ResponseReturnValue:
    idle_minutes = forms.get_integer("idle_minutes", *IDLE_MINUTES_RANGE)
    update_config("site", name=forms.get_text("name", 80) or None, idle_minutes=idle_minutes)
    return redirect_to(".show_settings", "Saved.")


@blueprint.post("/certificate")
@allow_roles(ADMINISTRATORS)
@_check_certificate_revision
def install_certificate() -> ResponseReturnValue:
    key = request.files["key"].read() if "key" in request.files else b""
    certificate, _ = forms.read_upload("certificate")
    certificates.install_certificate(context.store, certificate + b"\n" + key)
    installed = certificates.describe_certificate(context.store)
    log_action("installed a certificate", detail=installed.fingerprint if installed else "")
    return redirect_to(".show_settings", "Installed. New connections use it.")


@blueprint.post("/certificate/remove")
@allow_roles(ADMINISTRATORS)
@_check_certificate_revision
def remove_certificate() -> ResponseReturnValue:
    certificates.remove_installed_certificate(context.store)
    log_action("went back to the unit’s own certificate")
    return redirect_to(".show_settings", "The unit’s own certificate is in use again.")
