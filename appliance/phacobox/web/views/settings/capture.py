"""Capture settings, and the regions of burned-in text to blank."""

import cv2
import numpy as np
from flask import Blueprint, abort, render_template, request
from flask.typing import ResponseReturnValue

from phacobox.analysis.eye_region import blank_regions
from phacobox.capture.devices import find_devices
from phacobox.config.privacy import Region
from phacobox.errors import InputError
from phacobox.service.ipc.messages import SIGNAL_TITLES, Status
from phacobox.util.geometry import Box
from phacobox.web import form_states as states
from phacobox.web import forms
from phacobox.web.auth.policy import ADMINISTRATORS, allow_roles
from phacobox.web.context import context, is_teacher, log_view, update_config
from phacobox.web.queries import get_latest_case_date
from phacobox.web.responses import redirect_to
from phacobox.web.revisions import check_revision

blueprint = Blueprint("capture", __name__, url_prefix="/settings/input")
EDGES = ("left", "top", "width", "height")
STEREO_LAYOUTS = {"side_by_side": "Side-by-side 3D", "top_and_bottom": "Top-and-bottom 3D"}
BLURRED_WIDTH_PX = 96  # Shows the layout, but no legible text.
AUTOMATIC = {"auto": "Detect automatically"}
CORRECTIONS = {
    "layout": ("Layout", AUTOMATIC | {"flat": "Flat"} | STEREO_LAYOUTS),
    "scan": ("Scan", AUTOMATIC | {"progressive": "Progressive", "interlaced": "Interlaced"}),
    "levels": ("Levels", AUTOMATIC | {"limited": "Limited, 16–235", "full": "Full, 0–255"}),
}


@blueprint.get("")
@allow_roles(ADMINISTRATORS)
def show_settings() -> str:
    config = context.config
    return render_template(
        "settings/capture.html",
        capture=config.capture,
        devices=_list_devices(),
        corrections=CORRECTIONS,
        privacy=config.privacy,
        edges=EDGES,
    )


@blueprint.get("/preview")
@allow_roles(ADMINISTRATORS, background=True)
def get_preview() -> ResponseReturnValue:
    if not (before := context.get_status()):
        abort(409, "The recorder is not running.")
    jpeg = context.link.preview()
    if not is_teacher() and not all(map(_is_patient_absent, (before, context.link.status()))):
        abort(409, "The preview is paused, because a patient may be under the microscope.")
    if not jpeg:
        signal = before.capture.signal
        abort(409, "No frame is available." if signal == "live" else f"{SIGNAL_TITLES[signal]}.")
    log_view("previewed the input")
    return jpeg if is_teacher() else _blur_preview(jpeg), {"Content-Type": "image/jpeg"}


@blueprint.post("")
@allow_roles(ADMINISTRATORS)
@check_revision(lambda: states.describe_settings(context.config.capture))
def save_settings() -> ResponseReturnValue:
    if (status := context.get_status()) and status.live.case_id:
        raise InputError("a case is being recorded; change the input once it has ended")
    selected = {name: forms.get_choice(name, options) for name, (_, options) in CORRECTIONS.items()}
    update_config("capture", device=forms.get_choice("device", _list_devices()), **selected)
    return redirect_to(".show_settings", "Input saved.")


@blueprint.post("/regions")
@allow_roles(ADMINISTRATORS)
@check_revision(lambda: states.describe_regions(context.config.privacy))
def save_regions() -> ResponseReturnValue:
    rows = zip(*map(request.form.getlist, EDGES), strict=False)
    regions = [_parse_region(percentages) for percentages in rows]
    former = context.config.privacy.compute_former_regions(regions, get_latest_case_date())
    update_config("privacy", blank_regions=regions, former_regions=former)
    return redirect_to(".show_settings", "Regions saved. They apply to every export from now on.")


@blueprint.post("/regions/forget")
@allow_roles(ADMINISTRATORS)
def delete_former_region() -> ResponseReturnValue:
    former = {old.model_dump_json(): old for old in context.config.privacy.former_regions}
    del former[forms.get_choice("region", former)]
    update_config("privacy", former_regions=list(former.values()))
    return redirect_to(".show_settings", "That region is no longer blanked in any case.")


def _is_patient_absent(status: Status) -> bool:
    """Absence is unknown until live analysis is ready."""
    return status.healthy and status.live.ready and not status.patient_present


def _blur_preview(jpeg: bytes) -> bytes:
    """Eye detection can fail, and a name can be on screen before the patient arrives."""
    pixels = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    assert pixels is not None
    height, width = pixels.shape[:2]
    regions = context.config.privacy.blank_regions
    blank_regions(pixels, regions, Box(0, 0, width, height), (width, height))
    size = BLURRED_WIDTH_PX, max(round(BLURRED_WIDTH_PX * height / width), 1)
    return cv2.imencode(".jpg", cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))[1].tobytes()


def _list_devices() -> dict[str, str]:
    devices = {str(device.path): device.name for device in find_devices()}
    devices = {
        "auto": "The first HDMI or SDI capture device with a signal",
        **devices,
        "none": "None: record nothing",
    }
    selected = context.config.capture.device
    return devices if selected in devices else devices | {selected: f"{selected} (not connected)"}


def _parse_region(percentages: tuple[str, ...]) -> Region:
    try:
        left, top, width, height = (round(float(text) / 100, 4) for text in percentages)
        if 0 <= left < 1 and 0 <= top < 1 and 0 < width <= 1 and 0 < height <= 1:
            return left, top, width, height
    except ValueError:
        pass
    raise InputError("a region needs a width and a height, and its numbers are from 0 to 100")
