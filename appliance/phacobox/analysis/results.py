"""Writes the result directory of a case."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import cast

import numpy as np

from phacobox import __version__
from phacobox.report.case_figures import draw_figures
from phacobox.report.rendering import render_report
from phacobox.surgery import result_schema as schema
from phacobox.surgery.findings import Findings
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import OBSERVATIONS_FILE
from phacobox.util.files import atomic_write, write_file
from phacobox.util.formats import FORMAT_VERSION

TRACKS_CHUNK_FRAMES = 4096


def write_results(
    folder: Path,
    observations: Observations,
    findings: Findings,
    *,
    surgeon: str | None = None,
    date: str | None = None,
    extra: Mapping[str, object] | None = None,
    observations_changed: bool = True,
) -> schema.CaseResult:
    """Return the content of result.json. Earlier files stay until all new ones are complete.

    `date` is in ISO 8601, and `extra` adds fields. `observations_changed=False` skips
    observations.npz, as after corrected steps.
    """
    result = build_result(observations, findings, surgeon=surgeon, date=date, **(extra or {}))
    figures = draw_figures(observations, findings)
    names = [x for x in schema.RESULT_FILES if observations_changed or x != OBSERVATIONS_FILE]
    with replace_files(folder, names) as paths:
        if observations_changed:
            observations.save(paths[OBSERVATIONS_FILE])
        _write_tracks(paths[schema.TRACKS_FILE], findings, len(observations.frames))
        figures.save(paths[schema.FIGURES_FILE])
        write_file(paths[schema.REPORT_FILE], render_report(result, figures))
        write_file(paths[schema.RESULT_FILE], json.dumps(result, indent=1, allow_nan=False) + "\n")
    return result


@contextmanager
def replace_files(directory: Path, names: Sequence[str]) -> Iterator[dict[str, Path]]:
    """Yield a temporary path for each name. If the block succeeds, rename them in that order."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        yield {name: stack.enter_context(atomic_write(directory / name)) for name in names[::-1]}


def build_result(
    observations: Observations, findings: Findings, **extra: object
) -> schema.CaseResult:
    source, widths = observations.source, observations.frames["size"][:, 0]
    result = schema.CaseResult(
        format=FORMAT_VERSION,
        phacobox=__version__,
        model=source.model,
        backend=source.backend,
        simulated=source.simulated,
        notices=[*source.notices, *findings.notices],
        duration_s=round(source.duration_s, 3),
        frames_analysed=len(observations.frames),
        width_px=int(np.median(widths)) if len(widths) else None,
        eye_seen=findings.eye_seen,
        technique=findings.technique,
        limbus_mm=findings.limbus_mm,
        limbus_measured=findings.limbus_measured,
        tracking_quality=findings.tracking_quality,
        steps_given=findings.steps_given,
        steps=findings.serialise_steps(),
        metrics=[asdict(row) for row in findings.metrics],
        step_metrics=[asdict(row) for row in findings.step_metrics],
        flags=[],
        surgeon=None,
        date=None,
    )
    complications = findings.complications.to_json() if findings.complications else {}
    return cast(schema.CaseResult, {**result, **complications, **extra})


def _write_tracks(file: Path, findings: Findings, frame_count: int) -> None:
    """Write in chunks, so that memory use does not grow with the duration of the case."""
    with atomic_write(file) as temporary_path, temporary_path.open("w", encoding="utf-8") as table:
        table.write("time_s,landmark,x_px,y_px,angle_deg\n")
        for first in range(0, frame_count, TRACKS_CHUNK_FRAMES):
            lines, order = [], []
            for name, track in findings.tracks.items():
                rows = slice(*track.frame.searchsorted([first, first + TRACKS_CHUNK_FRAMES]))
                columns = (track.time_s[rows], *track.point[rows].T, track.angle_deg[rows])
                line = f"%.6f,{name},%.2f,%.2f,%.0f\n"
                lines += [line % row for row in zip(*(c.tolist() for c in columns), strict=True)]
                order += track.frame[rows].tolist()
            table.writelines(lines[n] for n in sorted(range(len(lines)), key=order.__getitem__))
