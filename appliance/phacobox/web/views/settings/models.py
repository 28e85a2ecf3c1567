"""Model settings. A VLM server URL takes effect only after a teacher's approval."""

from urllib.parse import urlsplit

from flask import Blueprint, render_template
from flask.typing import ResponseReturnValue

from phacobox.admin.lens_model import load_site_lens_model
from phacobox.admin.vlm_request import VlmServerRequest, get_request_file, load_vlm_request
from phacobox.analysis.verification.model_loader import get_sam_directory
from phacobox.cases.vlm_monitor import load_vlm_status
from phacobox.config.verification import VerificationSettings
from phacobox.errors import InputError
from phacobox.iol.published_model import PUBLISHED_MODEL
from phacobox.web import form_states as states
from phacobox.web import forms
from phacobox.web.auth.policy import ADMINISTRATORS, TEACHERS, allow_roles
from phacobox.web.context import context, get_user, log_action, update_config
from phacobox.web.responses import redirect_to
from phacobox.web.revisions import check_revision

blueprint = Blueprint("models", __name__, url_prefix="/settings/models")
BACKENDS = {"openvino": "OpenVINO", "onnxruntime": "ONNX Runtime"}
SAM_SIZES = {
    "tiny": "Tiny, for a CPU",
    "small": "Small",
    "base-plus": "Base plus",
    "large": "Large, for a GPU",
    "off": "Off",
}


@blueprint.get("")
@allow_roles(ADMINISTRATORS)
def show_settings() -> str:
    lens = load_site_lens_model(context.store.site_directory)
    verification = context.config.second_look
    return render_template(
        "settings/models.html",
        config=context.config,
        backends=BACKENDS,
        sam_sizes=SAM_SIZES,
        vlms=_list_vlms(),
        has_sam=get_sam_directory(verification.models, verification.sam).is_dir(),
        server_status=load_vlm_status(context.store, verification),
        waiting=load_vlm_request(context.store),
        lens=lens,
        lens_is_fitted=lens is not PUBLISHED_MODEL,
    )


@blueprint.post("")
@allow_roles(ADMINISTRATORS)
@check_revision(lambda: states.describe_model_settings(context.config))
def save_settings() -> ResponseReturnValue:
    backend = forms.get_choice("backend", ["", *BACKENDS])
    sam, vlm = forms.get_choice("sam", SAM_SIZES), forms.get_choice("vlm", ["", *_list_vlms()])
    update_config("segmentation", backend=backend or None)
    update_config("second_look", sam=sam, vlm=vlm, whole_case=forms.is_checked("whole_case"))
    return redirect_to(".show_settings", "Models saved.")


@blueprint.post("/server")
@allow_roles(ADMINISTRATORS)
@check_revision(lambda: states.describe_vlm_server(context.config, load_vlm_request(context.store)))
def request_server() -> ResponseReturnValue:
    url = forms.get_text("address", 500)
    model, key = forms.get_text("model"), forms.get_text("key", 2000)
    VerificationSettings(vlm_url=url or "?", vlm_api_key=key)
    # The approving teacher must see the true host: no homoglyphs and no userinfo.
    if not url.isascii() or not url.isprintable() or {*"@\\ "} & {*urlsplit(url).netloc}:
        raise InputError("write the address in ASCII, without a user name or password")
    pending = VlmServerRequest(by=get_user().name, url=url, model=model, key=key)
    pending.save(get_request_file(context.store))
    log_action("asked to use a VLM server", detail=url)
    return redirect_to(".show_settings", "Nothing is sent until a teacher approves it.")


@blueprint.post("/server/approve")
@allow_roles(TEACHERS)
def approve_server() -> ResponseReturnValue:
    pending = _get_displayed_request()
    update_config(
        "second_look", vlm_url=pending.url, vlm_model=pending.model, vlm_api_key=pending.key
    )
    get_request_file(context.store).unlink(missing_ok=True)
    log_action("approved a VLM server", detail=pending.url)
    return redirect_to(
        ".show_settings", "Approved. The unit is testing the server; reload to see the result."
    )


@blueprint.post("/server/withdraw")
@allow_roles(ADMINISTRATORS)
def withdraw_request() -> ResponseReturnValue:
    log_action("dropped the request for a VLM server", detail=_get_displayed_request().url)
    get_request_file(context.store).unlink(missing_ok=True)
    return redirect_to(".show_settings", "Request withdrawn.")


@blueprint.post("/server/disconnect")
@allow_roles(ADMINISTRATORS)
@check_revision(lambda: states.describe_vlm_server(context.config, load_vlm_request(context.store)))
def disconnect_server() -> ResponseReturnValue:
    update_config("second_look", vlm_url=None, vlm_model=None, vlm_api_key=None)
    return redirect_to(".show_settings", "No images go to that server any more.")


def _get_displayed_request() -> VlmServerRequest:
    """Return the pending request, provided that it is the one shown on the submitted page."""
    pending = load_vlm_request(context.store)
    if not pending or pending.id != forms.get_text("request"):
        raise InputError("the request has changed since the page was loaded; reload it")
    return pending


def _list_vlms() -> dict[str, str]:
    config = context.config.second_look
    names = {file.parent.name for file in config.models.glob("*/*.gguf")} | {config.vlm}
    return {name: name for name in sorted(names) if name} | {"off": "Off"}
