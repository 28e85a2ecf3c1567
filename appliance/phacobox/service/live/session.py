"""Tracks the live operation frame by frame: its step, risks, alerts and case boundaries."""

import logging
import math
from collections import deque

import numpy as np

from phacobox.analysis.boundary_detector import (
    CaseBoundaryDetector,
    RecordingInterval,
)
from phacobox.analysis.case_detection import BoundaryFeatureExtractor
from phacobox.analysis.eye_identity import EyeIdentityTracker
from phacobox.analysis.frame_analyser import FrameAnalysis
from phacobox.analysis.observation_builder import encode_outlines
from phacobox.constants import CLASSES, LiveCommand
from phacobox.service.ipc.messages import LiveAlert, LiveStatus
from phacobox.service.live.alerts import AlertDebouncer, AlertKind
from phacobox.service.live.case_writer import INTERRUPTED_WARNING, CaseWriter
from phacobox.service.live.skip_state import SkipState, StoredVessels
from phacobox.storage.case import CaseAlert
from phacobox.surgery.complications.scores import OnlineRiskEstimator
from phacobox.surgery.metrics.iris_proximity import is_near_iris

RISK_INTERVAL_S, SKIP_STATE_INTERVAL_S = 1.0, 2.0
OPERATING_TIMEOUT_S = 20.0  # After the eye was last seen.
MAX_STATUS_ALERTS = 20

log = logging.getLogger(__name__)


class LiveSession:
    def __init__(
        self, writer: CaseWriter, skip_state: SkipState, pause_s: float, now_s: float
    ) -> None:
        self._writer = writer
        interval = self._create_first_interval(skip_state, now_s)
        self.detector = CaseBoundaryDetector(writer, pause_s, interval, skip_state.armed)
        known_samples = map(StoredVessels.to_features, skip_state.eye or ())
        self.detector.eye_identity = EyeIdentityTracker(known_samples)
        self.detector.eye_last_seen_s = now_s - 2  # A gap, so that the first eye is matched.
        self._latest: FrameAnalysis | None = None
        self._risks_s = self._skip_saved_s = -math.inf
        self._saved_skip_flags: tuple[object, ...] = ()
        self._features = BoundaryFeatureExtractor()
        self._reset_interval_state()

    @property
    def withholding(self) -> bool:
        return self.detector.interval.kind == "withheld"

    def process_frame(self, analysis: FrameAnalysis, live_since_s: float) -> None:
        time_s, has_eye = analysis.frame.time_s, "limbus" in analysis.detections
        self._writer.advance_time(time_s)
        if not self.withholding:
            self._writer.add_frame(analysis)
        self._latest = analysis
        self._risks.add(analysis.risks)
        frame = self._features.extract_features(analysis, live_since_s)
        self._step = frame.step
        self.detector.process_frame(frame)
        self._sync_with_detector()
        near_iris = "phaco" in analysis.detections and bool(is_near_iris(analysis.record)[0])
        self._update_alert("near_iris", near_iris)
        self._update_alert("eye_left_view", not has_eye)

    def advance_time(self, time_s: float) -> None:
        """Advance to `time_s` when there is no frame, or no model to analyse it."""
        self._writer.advance_time(time_s)
        self.detector.advance_time(time_s)
        self._sync_with_detector()
        self._update_alert("near_iris", False)

    def apply_command(self, command: LiveCommand) -> None:
        log.info("Command: %s", command)
        self.detector.apply_command(command)
        self._sync_with_detector()

    def finish_case(self, interrupted: bool) -> None:
        """End the open case. A skip stays in force, because the patient may outlast a restart."""
        if not self.withholding:
            is_truncated = interrupted and self.detector.eye_in_view
            self.detector.finish_interval(INTERRUPTED_WARNING if is_truncated else "")
        self._writer.flush_observations()
        self._sync_with_detector()

    def update_status(self, status: LiveStatus, include_outlines: bool) -> None:
        detector, interval, latest = self.detector, self.detector.interval, self._latest
        is_case = interval.kind == "case"
        status.case_id = interval.id if is_case else None
        status.case_s = max(detector.time_s - interval.start_s, 0) if is_case else 0.0
        status.manual, status.eye_in_view = interval.manual, detector.eye_in_view
        absent_s = detector.time_s - detector.eye_last_seen_s
        was_seen = interval.has_eye and absent_s < OPERATING_TIMEOUT_S
        status.operating = interval.manual or detector.eye_in_view or (was_seen and is_case)
        status.skip = "armed" if detector.skip_armed else "skipping" if self.withholding else "off"
        status.alerts, status.alerting = list(self._recent_alerts), sorted(self._alerts.active)
        if not latest or self.withholding or detector.time_s - latest.frame.time_s > 1:
            status.step, status.landmarks, status.outlines, status.risks = None, {}, {}, {}
            return
        status.step = self._step if is_case else None
        if detector.time_s - self._risks_s >= RISK_INTERVAL_S:
            self._risks_s, status.risks = detector.time_s, {**self._risks.get_latest()}
        size = np.array(latest.frame.size)
        points = {name: detection.shape.point for name, detection in latest.detections.items()}
        status.landmarks = {name: _normalise_point(point, size) for name, point in points.items()}
        polygons: dict[str, list[list[tuple[float, float]]]] = {}
        for outline in encode_outlines(latest) if include_outlines else ():
            corners = [_normalise_point(point, size) for point in outline["points"]]
            polygons.setdefault(CLASSES[outline["label"]], []).append(list(dict.fromkeys(corners)))
        status.outlines = polygons

    def _create_first_interval(self, skip_state: SkipState, now_s: float) -> RecordingInterval:
        case = self._writer.recover_open_cases(skip_state)
        has_eye = skip_state.eye is not None
        if case and case.span and case.kind != "footage":
            has_eye |= case.kind == "case"
            return RecordingInterval(case.kind, case.span.start_s, case.id, has_eye=has_eye)
        if not (skip_state.armed or skip_state.withholding):
            return RecordingInterval("footage", 0.0)
        start_s = 0.0 if now_s < 60 else math.floor(now_s)
        interval = RecordingInterval("withheld", start_s, has_eye=has_eye)
        self._writer.begin_interval(interval)
        return interval

    def _reset_interval_state(self) -> None:
        interval = self.detector.interval
        self._interval_id, self._step = interval.id, None
        self._risks: OnlineRiskEstimator = OnlineRiskEstimator()
        self._alerts = AlertDebouncer()
        self._recent_alerts: deque[LiveAlert] = deque(maxlen=MAX_STATUS_ALERTS)
        self._features.reset_steps(interval)

    def _sync_with_detector(self) -> None:
        detector = self.detector
        if detector.interval.id != self._interval_id:
            self._reset_interval_state()
        state = detector.skip_armed, self.withholding, detector.interval.has_eye
        is_due = any(state[:2]) and detector.time_s - self._skip_saved_s >= SKIP_STATE_INTERVAL_S
        if state != self._saved_skip_flags or (is_due and detector.eye_in_view):
            self._saved_skip_flags, self._skip_saved_s = state, detector.time_s
            skip_state = SkipState(armed=detector.skip_armed, withholding=self.withholding)
            if self.withholding and detector.interval.has_eye:
                samples = detector.eye_identity.known_samples[-3:]
                skip_state.eye = [StoredVessels.from_features(sample) for sample in samples]
            elif detector.interval.has_eye:
                skip_state.confirmed_s = detector.confirmed_until_s
            self._writer.save_skip_state(skip_state)

    def _update_alert(self, kind: AlertKind, condition: bool) -> None:
        interval = self.detector.interval
        is_active = condition and interval.kind == "case" and interval.has_eye
        if (since_s := self._alerts.update(kind, is_active, self.detector.time_s)) is not None:
            time_s = round(max(since_s - interval.start_s, 0), 2)
            self._recent_alerts.append(LiveAlert(kind=kind, time_s=time_s))
            self._writer.add_alert(interval, CaseAlert(kind=kind, time_s=time_s))


def _normalise_point(point: np.ndarray, size: np.ndarray) -> tuple[float, float]:
    x, y = (point / size).tolist()
    return round(x, 4), round(y, 4)
