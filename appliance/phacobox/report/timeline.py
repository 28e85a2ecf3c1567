"""The curves of the timeline: pupil size and the risk of each complication."""

import math
from typing import Any

import numpy as np

from phacobox.report import svg
from phacobox.surgery.complications.kinds import COMPLICATION_TITLES
from phacobox.surgery.findings import Findings
from phacobox.surgery.time_series import find_runs, get_median_interval_s

WIDTH, HEIGHT = 1000, 100  # of a lane, in viewBox units
MAX_RISK = 2.0  # in thresholds


def draw_timeline(findings: Findings, pupil: np.ndarray, duration_s: float) -> dict[str, Any]:
    lanes: list[dict[str, Any]] = []
    times_s, pupil_mm = pupil
    if len(times_s):
        low, high = math.floor(pupil_mm.min() - 0.6), math.ceil(pupil_mm.max() + 0.6)
        curve = _draw_curve(times_s, (pupil_mm - low) / (high - low), duration_s)
        lanes.append(
            {"kind": "pupil", "title": "Pupil", "scale": f"{low} to {high} mm", "path": curve}
        )
    for kind, search in (findings.complications.searches if findings.complications else {}).items():
        lanes.append(
            {
                "kind": kind,
                "title": COMPLICATION_TITLES[kind],
                "scale": "risk" if search.measured_s else "not measured",
                "path": _draw_curve(search.curve.time_s, search.curve.risk / MAX_RISK, duration_s),
                "threshold": 1 / MAX_RISK,
                "searched": [[float(start_s), float(end_s)] for start_s, end_s in search.spans],
            }
        )
    return {"ticks_s": svg.choose_time_ticks(duration_s), "lanes": lanes}


def _draw_curve(times_s: np.ndarray, heights: np.ndarray, duration_s: float) -> str:
    """Draw the maximum of each column, so that no peak is lost, with a break at each gap."""
    known = np.isfinite(heights)
    if not known.any():
        return ""
    columns = np.floor(times_s[known] / max(duration_s, 1e-3) * WIDTH)
    starts, stops = find_runs(columns)
    peaks = np.maximum.reduceat(heights[known], starts).clip(0, 1)
    gaps_s = times_s[known][starts[1:]] - times_s[known][stops[:-1] - 1]
    segment_ids = np.cumsum(np.append(False, gaps_s > 3 * get_median_interval_s(times_s)))
    return svg.format_path(columns[starts] + 1j * HEIGHT * (1 - peaks), segment_ids)
