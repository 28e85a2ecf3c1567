"""A case's page, and its video, overlay and report images."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from flask import Blueprint, abort, jsonify, render_template, request, send_file, url_for
from flask.typing import ResponseReturnValue
from werkzeug.wsgi import FileWrapper

from phacobox.admin.lens_model import load_site_lens_model
from phacobox.admin.rubrics import list_rubrics
from phacobox.constants import CLASSES, DETECTION_THRESHOLD
from phacobox.iol.biometry import Biometry
from phacobox.iol.form import get_form_fields
from phacobox.report.figure_archive import FigureArchive
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import FIGURES_FILE, OBSERVATIONS_FILE
from phacobox.video.reader import MAX_CASE_DURATION_S
from phacobox.web import forms, queries
from phacobox.web.auth.case_access import AuthorisedCase, Permission
from phacobox.web.auth.policy import CLINICIANS, allow_roles
from phacobox.web.baseline import MIN_BASELINE_CASES, compare_with_baseline
from phacobox.web.context import context, log_view
from phacobox.web.report_context import build_report_context, load_report

blueprint = Blueprint("case", __name__, url_prefix="/cases/<case_id>")
WINDOW_S, TRAIL_S = 10, 2
BLOCK_BYTES = 1 << 18  # Werkzeug's default of 8 kB takes several times the CPU.


@blueprint.get("")
@allow_roles(CLINICIANS, case=Permission.VIEW)
def show_case(case: AuthorisedCase) -> str:
    log_view("viewed", case.id)
    result, figures = load_report(case)
    annotations = case.annotations
    biometry = Biometry.from_json(annotations.biometry).to_form() if annotations.biometry else {}
    return render_template(
        "case/page.html",
        **build_report_context(result, figures, annotations),
        picture_url=lambda name: url_for(".get_image", case_id=case.id, name=name),
        case=case,
        row=case.row,
        has_video=case.directory.find_video() is not None,
        playable=case.is_playable,
        comparisons=compare_with_baseline(case),
        baseline_range=(MIN_BASELINE_CASES, queries.MAX_BASELINE_CASES),
        neighbours=queries.find_merge_candidates(case.row) if case.is_manageable else {},
        surgeons=queries.list_surgeons() if case.is_editable else [],
        rubrics=list_rubrics(context.store),
        lens_fields=get_form_fields(load_site_lens_model(context.store.site_directory)),
        biometry={"eye": annotations.eye} | biometry,
    )


@blueprint.get("/video")
@allow_roles(CLINICIANS, case=Permission.VIEW, background=True)
def get_video(case: AuthorisedCase) -> ResponseReturnValue:
    file = case.get_video()
    if not file:
        abort(404, "This case has no video: it is still being prepared, or has been removed.")
    log_view("watched", case.id)
    request.environ["wsgi.file_wrapper"] = lambda stream, _: FileWrapper(stream, BLOCK_BYTES)
    # The file's mtime would reveal the date of the operation.
    return send_file(file, "video/mp4", last_modified=0, etag=str(file.stat().st_size))


@blueprint.get("/marks")
@allow_roles(CLINICIANS, case=Permission.VIEW, background=True)
def get_overlay(case: AuthorisedCase) -> ResponseReturnValue:
    """Return outlines and tips, in video pixels, for one window plus TRAIL_S on each side."""
    start_s = forms.get_integer("window", 0, MAX_CASE_DURATION_S // WINDOW_S) * WINDOW_S
    file = case.directory.path / OBSERVATIONS_FILE
    frames, outlines = (
        _slice_by_time(rows, start_s - TRAIL_S, start_s + WINDOW_S + TRAIL_S)
        for rows in _load_overlay_data(file, file.stat().st_mtime_ns)
    )
    tip_classes = {name: index for index, name in enumerate(CLASSES) if name != "limbus"}
    return jsonify(
        size=frames["size"][0].tolist() if len(frames) else None,
        outlines=[
            [round(time_s, 3), CLASSES[label], points.ravel().tolist()]
            for time_s, label, points in outlines.tolist()
        ],
        tips={name: _list_tip_positions(frames, index) for name, index in tip_classes.items()},
    )


@blueprint.get("/pictures/<name>")
@allow_roles(CLINICIANS, case=Permission.EDIT, background=True)
def get_image(case: AuthorisedCase, name: str) -> ResponseReturnValue:
    jpeg = FigureArchive.load(case.directory.path / FIGURES_FILE).images.get(name) or abort(404)
    log_view("viewed", case.id)
    return jpeg, {"Content-Type": "image/jpeg"}


@lru_cache(maxsize=3)
def _load_overlay_data(file: Path, _mtime_ns: int) -> tuple[np.ndarray, np.ndarray]:
    observations = Observations.load(file)
    return observations.frames, observations.outlines


def _slice_by_time(rows: np.ndarray, start_s: float, end_s: float) -> np.ndarray:
    return rows[(start_s <= rows["time_s"]) & (rows["time_s"] < end_s)]


def _list_tip_positions(frames: np.ndarray, index: int) -> list[list[float]]:
    detected = frames[frames["score"][:, index] >= DETECTION_THRESHOLD]
    rows = np.column_stack([detected["time_s"].round(3), detected["point"][:, index].round()])
    return list(rows[np.isfinite(rows).all(axis=1)].tolist())
