"""The mask editor for one frame. The browser holds the masks until they are saved."""

import json

from flask import Blueprint, Response, flash, jsonify, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import Conflict

from phacobox.constants import ANATOMY
from phacobox.datasets.masks import decode_runs, encode_runs
from phacobox.errors import InputError
from phacobox.labelling.click_refinement import MaskClick
from phacobox.labelling.frame_store import encode_masks
from phacobox.labelling.mask_propagation import propagate_masks
from phacobox.labelling.sam_cache import is_sam_available
from phacobox.video.frame import resize_antialiased
from phacobox.video.images import encode_jpeg
from phacobox.web import form_states as states
from phacobox.web.auth.policy import TEACHERS, allow_roles
from phacobox.web.context import (
    context,
    get_user,
    log_action,
    log_view,
)
from phacobox.web.responses import redirect_to_url
from phacobox.web.revisions import check_revision
from phacobox.web.template_filters import format_count
from phacobox.web.views.labelling.common import (
    LABEL_COLOURS,
    LABEL_TITLES,
    get_next_frame_url,
    load_segmenter,
    open_frame,
    require_no_operation,
)

blueprint = Blueprint("label_editor", __name__, url_prefix="/labels/frames/<name>")
MAX_MASK_BYTES = 450_000  # About 50 times a typical frame's masks.
MAX_CLICKS = 12  # The mask already reflects earlier clicks.
THUMBNAIL_PX = 320
INVALID_MASKS_MESSAGE = "the mask data is invalid; reload the page"
PARSE_ERRORS = ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError


@blueprint.get("")
@allow_roles(TEACHERS)
def show_editor(name: str) -> str:
    frame = open_frame(name)
    log_view("viewed frames to label", frame.case_id)
    return render_template(
        "labelling/editor.html",
        frame=frame,
        masks={label: encode_runs(mask) for label, mask in frame.decode_masks().items()},
        titles=LABEL_TITLES,
        colours=LABEL_COLOURS,
        has_sam=is_sam_available(context.config.second_look),
        next_page=get_next_frame_url(name),
    )


@blueprint.get("/picture.jpg")
@allow_roles(TEACHERS)
def get_image(name: str) -> ResponseReturnValue:
    frame = open_frame(name)
    log_view("viewed frames to label", frame.case_id)
    if "small" not in request.args:
        return Response(frame.image_path.read_bytes(), mimetype="image/jpeg")
    width, height = frame.label.size
    scale = THUMBNAIL_PX / max(width, height)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    return Response(encode_jpeg(resize_antialiased(frame.read_rgb(), size)), mimetype="image/jpeg")


@blueprint.post("/prepare")
@allow_roles(TEACHERS)
def prepare_sam(name: str) -> ResponseReturnValue:
    require_no_operation()
    context.sam_cache.prepare_frame(open_frame(name), context.config.second_look)
    return jsonify(ready=True)


@blueprint.post("/click")
@allow_roles(TEACHERS, max_bytes=MAX_MASK_BYTES)
def apply_click(name: str) -> ResponseReturnValue:
    frame = open_frame(name)
    width, height = size = frame.label.size
    try:
        mask = decode_runs(json.loads(request.form["mask"]), size)
        submitted = json.loads(request.form["clicks"])[-MAX_CLICKS:]
        clicks = [MaskClick(int(x), int(y), bool(adds)) for x, y, adds in submitted]
    except PARSE_ERRORS as error:
        raise InputError(INVALID_MASKS_MESSAGE) from error
    if not clicks or not all(0 <= x < width and 0 <= y < height for x, y, _ in clicks):
        raise InputError("a click must be inside the image")
    is_round, config = request.form.get("label") in ANATOMY, context.config.second_look
    require_no_operation()
    refined = context.sam_cache.refine_mask(frame, config, mask, clicks, is_round)
    return jsonify(mask=encode_runs(refined))


@blueprint.post("")
@allow_roles(TEACHERS, max_bytes=MAX_MASK_BYTES)
@check_revision(lambda name: states.describe_frame(open_frame(name).label))
def finish_frame(name: str) -> ResponseReturnValue:
    frame = open_frame(name)
    try:
        submitted = json.loads(request.form["masks"])
        if not submitted.keys() <= LABEL_TITLES.keys():
            raise ValueError("not a class")
        masks = {label: decode_runs(runs, frame.label.size) for label, runs in submitted.items()}
    except PARSE_ERRORS as error:
        raise InputError(INVALID_MASKS_MESSAGE) from error
    context.frames.save_masks(frame, encode_masks(masks), get_user().name)
    log_action("labelled a frame", frame.case_id)
    return redirect_to_url(get_next_frame_url(name), "Saved.")


@blueprint.post("/propagate")
@allow_roles(TEACHERS, max_bytes=MAX_MASK_BYTES)
def propagate_frame(name: str) -> ResponseReturnValue:
    """Save the masks, then propagate them outside the edit lock, because that takes seconds."""
    response, frame, count = finish_frame(name), open_frame(name), 0
    try:
        segmenter = load_segmenter()
        sam, embedding = context.sam_cache.prepare_frame(frame, context.config.second_look)
        for _ in propagate_masks(context.frames, frame, sam, embedding, segmenter):
            count += 1
            require_no_operation()
        reason = "" if count else ": SAM 2 lost a mask"
    except InputError as error:
        reason = f": {error}"
    except Conflict:
        reason = ": an operation is in progress"
    flash(f"Saved. Propagated to {format_count(count, 'frame')}{reason}.")
    return response


@blueprint.post("/discard")
@allow_roles(TEACHERS, max_bytes=MAX_MASK_BYTES)
@check_revision(lambda name: states.describe_frame(open_frame(name).label))
def discard_frame(name: str) -> ResponseReturnValue:
    frame = open_frame(name)
    context.frames.discard_frame(frame)
    log_action("discarded a frame to label", frame.case_id)
    return redirect_to_url(get_next_frame_url(name), "Discarded.")
