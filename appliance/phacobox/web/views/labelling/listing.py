"""The list of frames to label, and COCO export and import."""

from collections import Counter

from flask import Blueprint, render_template, send_file, url_for
from flask.typing import ResponseReturnValue

from phacobox.errors import InputError
from phacobox.labelling import frame_extraction
from phacobox.labelling.coco_export import write_export
from phacobox.labelling.coco_import import import_labels
from phacobox.labelling.frame_store import require_frame_capacity
from phacobox.labelling.mask_propagation import PROPAGATED
from phacobox.web import forms
from phacobox.web.auth.case_access import AuthorisedCase, Permission
from phacobox.web.auth.policy import TEACHERS, allow_roles
from phacobox.web.context import (
    context,
    get_user,
    log_action,
    log_view,
)
from phacobox.web.export_helpers import load_privacy_config, lock_exports, mark_as_download
from phacobox.web.queries import list_cases_to_label
from phacobox.web.responses import redirect_to, redirect_to_url
from phacobox.web.template_filters import format_count
from phacobox.web.views.labelling.common import LABEL_TITLES, load_segmenter

blueprint = Blueprint("labelling", __name__)
RECENT_CASE_COUNT, MAX_PROPOSED_FRAMES, PAGE_SIZE = 20, 30, 48
REASONS = {
    "doubt": "The model is unsure",
    PROPAGATED: "Propagated by SAM 2; checking is optional",
    "variety": "For variety",
    "": "Chosen by a teacher",
} | {name: f"To cover: {title}" for name, title in LABEL_TITLES.items()}
MAX_IMPORT_BYTES = 2 * 10**9
MAX_LISTED_CONFLICTS = 10
# Training treats every frame as ground truth, so drafts are exported separately.
FILE_NAMES = {"done": "labels.zip", "proposed": "drafts-not-for-training.zip"}


@blueprint.get("/labels")
@allow_roles(TEACHERS)
def list_frames() -> str:
    frames = context.frames.list_frames()
    proposed = [frame for frame in frames if frame.label.state == "proposed"]
    finished = [frame for frame in frames if frame.label.state == "done"]
    page, page_count = forms.get_page(len(finished), PAGE_SIZE)
    log_view("viewed the labelled frames")
    return render_template(
        "labelling/list.html",
        proposed=proposed,
        finished=finished,
        shown=finished[(page - 1) * PAGE_SIZE : page * PAGE_SIZE],
        page=page,
        page_count=page_count,
        surgeries=len({frame.label.surgery or frame.case_id for frame in finished}),
        covered=Counter(name for frame in finished for name in frame.label.masks),
        titles=LABEL_TITLES,
        reasons=REASONS,
        latest_cases=RECENT_CASE_COUNT,
        max_proposed=MAX_PROPOSED_FRAMES,
        max_bytes=MAX_IMPORT_BYTES,
    )


@blueprint.post("/labels/propose")
@allow_roles(TEACHERS)
def propose_frames() -> ResponseReturnValue:
    count = forms.get_integer("number_of_frames", 1, MAX_PROPOSED_FRAMES)
    if not (case_ids := list_cases_to_label(RECENT_CASE_COUNT)):
        raise InputError("there is no analysed case with video to take frames from")
    proposed = frame_extraction.propose_frames(context.frames, case_ids, count, load_segmenter())
    for case_id, frame_count in Counter(frame.case_id for frame in proposed).items():
        log_action("took frames to label", case_id, format_count(frame_count, "frame"))
    note = " These cases have no more that differ enough." * (len(proposed) < count)
    return redirect_to(".list_frames", f"Proposed {format_count(len(proposed), 'frame')}.{note}")


@blueprint.post("/cases/<case_id>/label")
@allow_roles(TEACHERS, case=Permission.MANAGE)
def select_frame(case: AuthorisedCase) -> ResponseReturnValue:
    require_frame_capacity(context.frames.list_frames(), 1)
    time_s = forms.get_case_time("at", case.record.duration_s)
    frame = frame_extraction.extract_frame(context.frames, case.id, time_s, load_segmenter())
    log_action("took frames to label", case.id, "1 frame")
    return redirect_to_url(url_for("label_editor.show_editor", name=frame.name))


@blueprint.post("/labels/export")
@allow_roles(TEACHERS)
def export_labels() -> ResponseReturnValue:
    state = forms.get_choice("frames", FILE_NAMES)
    frames = [frame for frame in context.frames.list_frames() if frame.label.state == state]
    if not frames:
        raise InputError("there are no such frames to export yet")
    identified = forms.is_checked("identified")
    kind = "identified" if identified else "pseudonymised"
    with lock_exports(), context.store.create_staging_directory() as staging_directory:
        file = staging_directory / "labels.zip"
        write_export(file, frames, load_privacy_config(), identified)
        for case_id in dict.fromkeys(frame.case_id for frame in frames):
            log_action("exported frames with their labels", case_id, kind)
        # send_file opens the file now, so it outlives the staging directory.
        return mark_as_download(send_file(file, "application/zip", etag=False), FILE_NAMES[state])


@blueprint.post("/labels/import")
@allow_roles(TEACHERS, max_bytes=MAX_IMPORT_BYTES)
def upload_labels() -> ResponseReturnValue:
    file, name = forms.get_uploads("labels")[0]
    with lock_exports():
        outcomes = import_labels(context.frames, file, name, get_user().name, load_privacy_config())
    if set(outcomes) == {"without a picture"}:
        cause = "these frames are not on this unit, so their images must be in the ZIP file"
        raise InputError(f"{name}: {cause}")
    summary = "; ".join(
        format_count(len(names), "frame")
        + (f" {status}" if status in ("updated", "added", "unchanged") else f" left out, {status}")
        for status, names in outcomes.items()
    )
    log_action("imported labels", detail=summary)
    if conflicts := outcomes.get("in conflict"):
        listed = ", ".join(conflicts[:MAX_LISTED_CONFLICTS])
        summary += f". Changed both here and in the file: {listed}"
    return redirect_to("labelling.list_frames", f"{summary}.")
