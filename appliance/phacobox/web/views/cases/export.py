"""Reports, clips and metrics CSV. Each is pseudonymised unless `identified` is set."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from flask import Blueprint, Response, abort, render_template, send_file, stream_with_context
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import NotFound

from phacobox.analysis.eye_region import EyeRegionMask
from phacobox.analysis.results import build_result
from phacobox.cases import pseudonymisation
from phacobox.cases.reports import compute_case_findings
from phacobox.cohort.loader import TIDY_HEADER, generate_tidy_rows
from phacobox.errors import InputError
from phacobox.report.case_figures import draw_figures
from phacobox.report.figure_archive import FigureArchive
from phacobox.surgery.metrics.definitions import STEP_METRICS
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import OBSERVATIONS_FILE, CaseResult
from phacobox.tables import generate_csv_chunks
from phacobox.web import forms
from phacobox.web.auth.case_access import AuthorisedCase, Permission, Row, open_case
from phacobox.web.auth.policy import CLINICIANS, allow_roles
from phacobox.web.context import context
from phacobox.web.export_helpers import (
    IDENTIFYING_COLUMNS,
    is_identified,
    load_privacy_config,
    lock_exports,
    log_export,
    mark_as_download,
)
from phacobox.web.queries import FILTER_NAMES, CaseSearch, get_step_metrics
from phacobox.web.report_context import build_report_context, load_report
from phacobox.web.template_filters import format_precise_time

blueprint = Blueprint("export", __name__, url_prefix="/cases")
MAX_CLIP_S = 3600
BATCH_SIZE = 500

CaseRows = Iterator[tuple[Row, list[tuple[Any, ...]]]]  # Each case with its CSV rows.


@blueprint.get("/<case_id>/report")
@allow_roles(CLINICIANS, case=Permission.EDIT)
def show_printable_report(case: AuthorisedCase) -> str:
    """The short form of the report, without images."""
    result, figures = load_report(case)
    result = result or abort(404, "This case has no report yet.")
    identified = forms.is_checked("identified")
    return render_template(
        "case/print.html",
        **_build_export_context(case, result, figures, identified),
        code=log_export("opened the report to print", case.id, identified),
    )


@blueprint.post("/<case_id>/report")
@allow_roles(CLINICIANS, case=Permission.EDIT)
def export_report(case: AuthorisedCase) -> ResponseReturnValue:
    identified, video = forms.is_checked("identified"), case.directory.find_video()
    with lock_exports():
        observations = _load_observations(case)
        findings = compute_case_findings(case.directory, observations)
        result = build_result(observations, findings)
        if not identified:
            mask = _make_eye_mask(case, observations)
            observations = pseudonymisation.pseudonymise_observations(observations, mask)
            for flag in findings.complications.flags if findings.complications else []:
                flag.image = (
                    pseudonymisation.extract_eye_image(video, flag.frame_s, mask) if video else b""
                )
        figures = draw_figures(observations, findings)
    code = log_export("exported the report", case.id, identified)
    page = render_template(
        "case/file.html",
        **_build_export_context(case, result, figures, identified),
        code=code,
        picture_url=lambda name: _encode_data_url(figures.images[name]),
    )
    return mark_as_download(Response(page, mimetype="text/html"), f"report-{code}.html")


@blueprint.post("/<case_id>/clip")
@allow_roles(CLINICIANS, case=Permission.EDIT)
def export_clip(case: AuthorisedCase) -> ResponseReturnValue:
    video = case.directory.find_video() or abort(404, "This case has no video.")
    start_s = forms.get_case_time("start", case.record.duration_s)
    end_s = forms.get_case_time("end", case.record.duration_s)
    if not 0 < end_s - start_s <= MAX_CLIP_S:
        raise InputError(f"a clip must end 0 to {MAX_CLIP_S // 60} minutes after its start")
    identified = forms.is_checked("identified")
    with lock_exports(), context.store.create_staging_directory() as staging_directory:
        mask = None if identified else _make_eye_mask(case, _load_observations(case))
        file = staging_directory / "clip.mp4"
        pseudonymisation.write_clip(video, file, start_s, end_s, mask, case.record.simulated)
        interval = f"{format_precise_time(start_s)} to {format_precise_time(end_s)}"
        code = log_export("exported a clip", case.id, identified, interval)
        # send_file opens the file now, so it outlives the staging directory.
        return mark_as_download(send_file(file, "video/mp4", etag=False), f"clip-{code}.mp4")


def _build_export_context(
    case: AuthorisedCase, result: CaseResult, figures: FigureArchive, identified: bool
) -> dict[str, Any]:
    """Unless `identified`, the templates receive only allowlisted fields."""
    annotations = case.annotations
    if not identified:
        result = pseudonymisation.pseudonymise_result(result)
        annotations = pseudonymisation.pseudonymise_annotations(annotations)
    values = build_report_context(result, figures, annotations)
    return values | {"case": case, "identified": identified}


def _load_observations(case: AuthorisedCase) -> Observations:
    file = case.directory.path / OBSERVATIONS_FILE
    if not file.exists():
        raise InputError("this case has not been analysed yet, so the eye region is unknown")
    return Observations.load(file)


def _make_eye_mask(case: AuthorisedCase, observations: Observations) -> EyeRegionMask:
    regions = load_privacy_config().get_regions(case.record.started_at)
    return EyeRegionMask(observations.frames, regions)


def _encode_data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


@blueprint.post("/metrics.csv")
@allow_roles(CLINICIANS)
def export_metrics() -> ResponseReturnValue:
    forms.require_known_parameters(*FILTER_NAMES, "identified", "tidy")
    identified, tidy = is_identified(), forms.is_checked("tidy")
    cases = CaseSearch(Permission.EDIT).list_cases()[::-1]
    columns = [*(IDENTIFYING_COLUMNS if identified else ()), "technique", "simulated"]
    header = ["case", *columns, "surgeon", *(TIDY_HEADER if tidy else ("step", *STEP_METRICS))]
    case_rows = _iterate_tidy_rows(cases) if tidy else _iterate_step_rows(cases)
    groups = (([case[name] for name in ("id", *columns)], rows) for case, rows in case_rows)
    code = log_export("exported metrics", "", identified, f"{len(cases)} cases")
    chunks = stream_with_context(generate_csv_chunks(header, groups))
    return mark_as_download(Response(chunks, mimetype="text/csv"), f"metrics-{code}.csv")


def _iterate_step_rows(cases: list[Row]) -> CaseRows:
    columns = ("surgeon", "step", *STEP_METRICS)
    for first in range(0, len(cases), BATCH_SIZE):
        batch = cases[first : first + BATCH_SIZE]
        steps = get_step_metrics([case["id"] for case in batch])
        for case in batch:
            yield case, [tuple(map(step.get, columns)) for step in steps.get(case["id"], [])]


def _iterate_tidy_rows(cases: list[Row]) -> CaseRows:
    for case, steps in _iterate_step_rows(cases):
        operators = {step: name for name, step, *_ in steps}
        with suppress(NotFound):  # Deleted during the export.
            if result := open_case(case["id"], Permission.EDIT).result:
                yield case, [(operators.get(row[0]), *row) for row in generate_tidy_rows(result)]
