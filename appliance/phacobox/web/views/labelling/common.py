"""Shared by the labelling views. Labels affect every trainee's metrics, so only teachers label."""

from flask import abort, url_for

from phacobox.constants import CLASSES, OVERLAY_COLOURS
from phacobox.datasets.coco_reader import OTHER_INSTRUMENT
from phacobox.labelling.frame_store import StoredFrame
from phacobox.labelling.mask_propagation import PROPAGATED
from phacobox.report.rendering import LANDMARK_TITLES
from phacobox.vision.segmenter import Segmenter
from phacobox.web.auth.case_access import Permission, open_case
from phacobox.web.context import context

LABEL_TITLES = {name: LANDMARK_TITLES[name].removesuffix(" centre") for name in CLASSES}
LABEL_TITLES[OTHER_INSTRUMENT] = "Other instrument"
LABEL_COLOURS = OVERLAY_COLOURS | {OTHER_INSTRUMENT: (255, 145, 0)}


def require_no_operation() -> None:
    """Refuse inference during an operation, whose analysis needs the CPU and memory."""
    if (status := context.get_status()) and status.live.operating:
        context.sam_cache.unload_model()
        abort(409, "Models are unavailable during an operation. The brush and outline still work.")


def load_segmenter() -> Segmenter:
    require_no_operation()
    config = context.config.segmentation
    return Segmenter(config.model, config.backend, threads=1)


def open_frame(name: str) -> StoredFrame:
    frame = context.frames.load_frame(name)
    if frame.case_id:
        open_case(frame.case_id, Permission.MANAGE)
    return frame


def get_next_frame_url(after: str = "") -> str:
    """Return the URL of the next proposed frame, or of the list if there is none."""
    names = [
        frame.name
        for frame in context.frames.list_frames()
        if (frame.label.state == "proposed" and frame.label.why != PROPAGATED)
        or frame.name == after
    ]
    index = names.index(after) if after in names else -1
    for name in names[index + 1 :] + names[: max(index, 0)]:
        return url_for("label_editor.show_editor", name=name)
    return url_for("labelling.list_frames")
