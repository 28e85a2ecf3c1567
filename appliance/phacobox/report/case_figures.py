"""Computes the figures of a case report."""

from typing import Any

import numpy as np

from phacobox.constants import INSTRUMENTS, WHOLE_CASE
from phacobox.report import trajectories
from phacobox.report.figure_archive import FigureArchive
from phacobox.report.key_frames import KeyFrameRenderer
from phacobox.report.timeline import draw_timeline
from phacobox.report.trajectories import FRAME_WIDTH, UNITS_PER_MM, draw_dots, draw_trajectory
from phacobox.surgery.complications.flags import Flag
from phacobox.surgery.complications.kinds import COMPLICATION_TITLES
from phacobox.surgery.eye_geometry import EyeGeometry
from phacobox.surgery.findings import Findings
from phacobox.surgery.metrics.case_meter import CaseMeter
from phacobox.surgery.metrics.intervals import MetricPeriod, build_periods
from phacobox.surgery.observations import Observations
from phacobox.surgery.time_series import to_complex

MIN_DRAWN_FRACTION = 0.2  # of the most seen instrument's time, for another to be drawn in a step


def draw_figures(observations: Observations, findings: Findings) -> FigureArchive:
    """Every image is a crop of the eye from `observations.stills`, or comes from a flag."""
    figures, eye, meter = FigureArchive(), findings.eye, findings.meter
    if eye is None or meter is None:
        return figures
    duration_s = observations.source.duration_s
    key_frames = KeyFrameRenderer(observations, eye, findings.tracks)
    cards = []
    for period in build_periods(findings.steps, duration_s):
        instruments = _select_instruments(findings, period)
        card = _draw_eye_panel(findings, eye, meter, period, instruments)
        if period.name == WHOLE_CASE:
            card["in_picture"] = _draw_frame_panel(observations, findings, meter, period)
        if period.name != WHOLE_CASE or not findings.steps:
            card["key_frame"] = key_frames.draw(period, instruments, figures)
        cards.append(card)
    figures.data = {
        "timeline": draw_timeline(findings, meter.view.pupil, duration_s),
        "cards": cards,
    }
    flags = findings.complications.flags if findings.complications else []
    images = [_select_flag_image(flag, key_frames, figures) for flag in flags]
    # Release 0.1.0 reads "titles" after a rollback.
    figures.data["flags"] = {"titles": COMPLICATION_TITLES, "pictures": images}
    return figures


def _select_flag_image(
    flag: Flag, key_frames: KeyFrameRenderer, figures: FigureArchive
) -> str | None:
    """Before verification, use a still from within the flag: any other could mislead."""
    if flag.image:
        return figures.add_image(flag.image)
    period = MetricPeriod(flag.kind, np.array([[flag.start_s, flag.end_s]]))
    still = key_frames.draw(period, [], figures)
    return still["picture"] if still else None


def _select_instruments(findings: Findings, period: MetricPeriod) -> list[str]:
    """Return the most visible first. The whole case includes those of every step."""
    rows = [row for row in findings.metrics if row.landmark in INSTRUMENTS and row.seen_pct]
    rows.sort(key=lambda row: -(row.seen_pct or 0))
    max_pct = {row.step: row.seen_pct or 0 for row in reversed(rows)}
    selected = (
        row.landmark
        for row in rows
        if period.name in (row.step, WHOLE_CASE)
        and (row.seen_pct or 0) >= MIN_DRAWN_FRACTION * max_pct[row.step]
    )
    return list(dict.fromkeys(selected))


def _was_measured(findings: Findings, period: MetricPeriod, landmark: str, metric: str) -> bool:
    """An unmeasured path is drawn as dots: a line would show only its tracked parts."""
    return any(
        (row.step, row.landmark) == (period.name, landmark) and getattr(row, metric) is not None
        for row in findings.metrics
    )


def _draw_eye_panel(
    findings: Findings,
    eye: EyeGeometry,
    meter: CaseMeter,
    period: MetricPeriod,
    instruments: list[str],
) -> dict[str, Any]:
    trails, tips_mm, seconds = [], [np.zeros(0, complex)], [np.zeros(0)]
    for name in instruments:
        track, motion = findings.tracks[name], meter.landmarks[name].on_eye
        seen = period.select_indices(track.time_s)
        seen = seen[eye.seen[track.frame[seen]]]
        tips_mm.append(eye.to_eye_mm(track.frame[seen], track.point[seen]))
        seconds.append(meter.timing.durations_s[track.frame[seen]])
        if motion and _was_measured(findings, period, name, "path_on_eye_mm"):
            samples = period.select_indices(motion.time_s)
            trails.append(
                {"landmark": name, "path": draw_trajectory(motion, samples, UNITS_PER_MM)}
            )
        else:
            trails.append({"landmark": name, "dots": draw_dots(tips_mm[-1] * UNITS_PER_MM)})
    heat = trajectories.draw_heat_map(np.concatenate(tips_mm), np.concatenate(seconds))
    return {"step": period.name, "trails": trails, "heat": heat}


def _draw_frame_panel(
    observations: Observations, findings: Findings, meter: CaseMeter, period: MetricPeriod
) -> dict[str, Any]:
    track, motion = findings.tracks["pupil"], meter.landmarks["pupil"].in_frame
    widths, heights = observations.frames["size"][track.frame].T.astype(float)
    boxes = observations.frames["picture"][track.frame]
    centre = np.median((boxes[:, :2] + boxes[:, 2:] / 2) / widths[:, None], axis=0)
    panel = {
        "width": FRAME_WIDTH,
        "height": round(FRAME_WIDTH * heights[0] / widths[0]),
        "middle": (FRAME_WIDTH * centre).round().tolist(),  # of the content region
    }
    if _was_measured(findings, period, "pupil", "path_px"):
        samples = period.select_indices(motion.time_s)
        return panel | {"landmark": "pupil", "path": draw_trajectory(motion, samples, FRAME_WIDTH)}
    return panel | {
        "landmark": "pupil",
        "dots": draw_dots(to_complex(track.point) / widths * FRAME_WIDTH),
    }
