"""Risk curves from the measurements of single frames, and the segments in which they are high."""

import json
from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np

from phacobox.surgery.complications.kinds import KINDS, Span
from phacobox.surgery.observations import RISK_DTYPE, RISK_INTERVAL_S

THRESHOLDS_FILE = Path(__file__).with_name("thresholds.json")
THRESHOLDS: dict[str, float] = json.loads(THRESHOLDS_FILE.read_bytes())["thresholds"]
HALF_WINDOW_ROWS, HALF_WINDOW_S = 5, 1.05  # to either side: the paper's window of 2 s
MIN_ROWS = 4
MAX_POSITION_DISTANCE = 0.3  # about 17 degrees around the eye
MERGE_GAP_S = 5.0


class RiskCurve(NamedTuple):
    time_s: np.ndarray
    risk: np.ndarray  # smoothed, in thresholds: 1 and above is flagged; NaN is not measured
    frame_risk: np.ndarray  # the same sign in that frame alone

    def is_within(self, spans: list[Span]) -> np.ndarray:
        inside = np.zeros(len(self.time_s), bool)
        for start_s, end_s in spans:
            inside |= (self.time_s >= start_s) & (self.time_s <= end_s)
        return inside

    def get_measured_s(self, spans: list[Span]) -> float:
        """A row covers the time until the next, up to HALF_WINDOW_S."""
        intervals_s = np.diff(self.time_s, append=self.time_s[-1:] + RISK_INTERVAL_S)
        scored = self.is_within(spans) & np.isfinite(self.risk)
        searched_s = sum(end - start for start, end in spans)
        return min(float(np.minimum(intervals_s, HALF_WINDOW_S)[scored].sum()), searched_s)


class RiskSegment(NamedTuple):
    start_s: float
    end_s: float
    frame_s: float
    score: float


def compute_risk_curve(risks: np.ndarray, kind: str, baseline_end_s: float = 0.0) -> RiskCurve:
    """The risk is the median size of a sign in one position, over a centred window.

    A sign that persists before `baseline_end_s` is pre-existing, and is subtracted.
    """
    time_s, column = risks["time_s"], KINDS.index(kind)
    sizes = np.ascontiguousarray(risks["size"][:, column].T, "f4") / THRESHOLDS[kind]
    positions = np.ascontiguousarray(risks["place"][:, column].transpose(2, 1, 0), "f4")
    if not len(time_s):
        return RiskCurve(time_s, sizes[0], sizes[0])
    sizes = _subtract_baseline(sizes, positions, time_s < baseline_end_s)
    offsets = np.arange(-HALF_WINDOW_ROWS, HALF_WINDOW_ROWS + 1)
    window = np.arange(len(time_s)) + offsets[:, None]
    rows = window.clip(0, len(time_s) - 1)
    usable = (rows == window) & (np.abs(time_s[rows] - time_s) <= HALF_WINDOW_S)
    usable &= np.isfinite(sizes[0])[rows]
    matched = np.stack(
        [_match_signs(positions, positions.take(x, -1), sizes.take(x, -1)) for x in rows], axis=-1
    )
    ranked = np.sort(np.where(usable.T, matched, np.inf))
    count = usable.sum(axis=0)
    persistent = ranked[:, np.arange(len(time_s)), (count - 1) // 2]
    persistent[:, (count < MIN_ROWS) | np.isnan(sizes[0])] = np.nan
    best = np.nan_to_num(persistent).argmax(axis=0)[None]
    risk, frame_risk = (np.take_along_axis(x, best, axis=0)[0] for x in (persistent, sizes))
    # Fill dips of a single frame.
    neighbours = np.s_[HALF_WINDOW_ROWS - 1 : HALF_WINDOW_ROWS + 2 : 2]
    return RiskCurve(
        time_s, np.fmax(risk, np.where(usable, risk[rows], np.nan)[neighbours].min(0)), frame_risk
    )


def find_risk_segments(curve: RiskCurve, spans: list[Span]) -> list[RiskSegment]:
    """Return the segments within `spans` with a risk of 1 or more, highest first."""
    high = np.flatnonzero((curve.risk >= 1) & curve.is_within(spans))
    breaks = np.flatnonzero(np.diff(curve.time_s[high]) > MERGE_GAP_S) + 1
    segments = []
    for rows in np.split(high, breaks) if len(high) else []:
        times_s, risk = curve.time_s[rows], curve.risk[rows]
        best_index = np.nan_to_num(np.minimum(risk, curve.frame_risk[rows])).argmax()
        start_s, end_s, frame_s = times_s[[0, -1, best_index]].tolist()
        if end_s > start_s:
            segments.append(RiskSegment(start_s, end_s, frame_s, float(risk.max())))
    return sorted(segments, key=lambda segment: -segment.score)


class OnlineRiskEstimator:
    """The latest value of each risk curve, which lags the video by a second."""

    def __init__(self) -> None:
        self._rows: deque[bytes] = deque(maxlen=2 * HALF_WINDOW_ROWS + 3)

    def add(self, risks: np.ndarray) -> None:
        """Add the `FrameAnalysis.risks` of a frame."""
        if len(risks):
            self._rows.append(risks.tobytes())

    def get_latest(self) -> dict[str, float | None]:
        """Return risks in multiples of the threshold; None if currently not measurable."""
        risks = np.frombuffer(b"".join(self._rows), RISK_DTYPE)
        if len(risks) <= HALF_WINDOW_ROWS:
            return dict.fromkeys(KINDS)
        latest = {
            kind: float(compute_risk_curve(risks, kind).risk[-HALF_WINDOW_ROWS - 1])
            for kind in KINDS
        }
        return {kind: None if np.isnan(risk) else risk for kind, risk in latest.items()}


def _match_signs(
    positions: np.ndarray, other_positions: np.ndarray, other_sizes: np.ndarray
) -> np.ndarray:
    """Return the largest of `other_sizes` at each position. Axes: coordinate, sign, row."""
    near = (
        np.square(positions[:, :, None] - other_positions[:, None]).sum(axis=0)
        < MAX_POSITION_DISTANCE**2
    )
    return np.asarray((near * other_sizes).max(axis=1))


def _subtract_baseline(
    sizes: np.ndarray, positions: np.ndarray, is_baseline: np.ndarray
) -> np.ndarray:
    """Subtract a naevus, a corneal scar or posterior synechiae, so that only growth counts."""
    rows = np.flatnonzero(is_baseline & np.isfinite(sizes[0]))[: 10 * HALF_WINDOW_ROWS]
    if len(rows) < MIN_ROWS:
        return sizes
    known = positions[..., rows]
    seen = [_match_signs(known, positions[..., [row]], sizes[:, [row]]) for row in rows]
    baseline = np.quantile(seen, 0.25, axis=0)
    sign, row = np.unravel_index(baseline.argmax(), baseline.shape)
    if baseline[sign, row] < 0.5:
        return sizes
    before = _match_signs(positions, known[:, [sign]][..., [row]], baseline[sign, row])
    return np.asarray(np.maximum(sizes - before, 0))
