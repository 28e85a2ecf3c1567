"""Feeds analysed frames to the case boundary detector, for live video and for files."""

import math
from collections import deque

import cv2
import numpy as np

from phacobox.analysis.boundary_detector import (
    STEPS_RESTARTED_WARNING,
    BoundaryInput,
    CaseBoundaryDetector,
    RecordingInterval,
)
from phacobox.analysis.frame_analyser import FrameAnalysis
from phacobox.surgery.steps.online import OnlineStepDetector
from phacobox.vision.vessel_features import extract_vessel_features

VESSEL_INTERVAL_S = 0.5
SCENE_CUT_THRESHOLD = 6  # Mean difference between consecutive thumbnails, in grey levels.
MAX_RECENT_ROWS = 600


class BoundaryFeatureExtractor:
    def __init__(self) -> None:
        self._thumbnail: np.ndarray | None = None
        self._rows: deque[np.ndarray] = deque(maxlen=MAX_RECENT_ROWS)
        self._vessels_sampled_s = -math.inf
        self._steps = OnlineStepDetector()

    def extract_features(self, analysis: FrameAnalysis, live_since_s: float = 0.0) -> BoundaryInput:
        time_s, has_eye = analysis.frame.time_s, "limbus" in analysis.detections
        self._rows.append(analysis.record)
        step = self._steps.update(analysis.record)
        restarted_s, self._steps.restart_time_s = self._steps.restart_time_s, None
        frame = BoundaryInput(time_s, live_since_s, has_eye, self._detect_scene_cut(analysis.rgb))
        # Prefer frames without risk measurement, to even out the latency.
        interval_s = VESSEL_INTERVAL_S * (1.3 if len(analysis.risks) else 1)
        if has_eye and time_s - self._vessels_sampled_s >= interval_s:
            self._vessels_sampled_s = time_s
            box, detections = analysis.content_box, analysis.detections
            vessels = extract_vessel_features(analysis.rgb, box, detections)
            frame = frame._replace(vessels_sampled=True, vessels=vessels)
        return frame._replace(step=step, steps_restarted_s=restarted_s)

    def reset_steps(self, interval: RecordingInterval) -> None:
        """A case is detected after its start, so replay its rows through a new step detector."""
        if interval.start_warning != STEPS_RESTARTED_WARNING:
            self._steps = OnlineStepDetector()
            for row in self._rows:
                if row["time_s"][0] >= interval.start_s:
                    self._steps.update(row)

    def _detect_scene_cut(self, rgb: np.ndarray) -> bool:
        """Detect an abrupt change, as when a video switcher selects another microscope."""
        current = cv2.resize(rgb[::4, ::4], (32, 18), interpolation=cv2.INTER_AREA)
        previous = current if self._thumbnail is None else self._thumbnail
        self._thumbnail = current
        return float(cv2.absdiff(previous, current).mean()) > SCENE_CUT_THRESHOLD


class OperationFinder:
    """Finds where live capture would have started each case of a file."""

    def __init__(self, pause_s: float) -> None:
        self._starts_s: list[float] = []
        self._features = BoundaryFeatureExtractor()
        self._detector = CaseBoundaryDetector(self, pause_s, RecordingInterval("footage", 0), False)

    def add_frame(self, analysis: FrameAnalysis) -> None:
        self._detector.process_frame(self._features.extract_features(analysis))

    def finish_recording(self) -> list[float]:
        """Return the start of each operation after the first."""
        self._detector.finish_interval()
        return self._starts_s[1:]

    def begin_interval(self, interval: RecordingInterval) -> None:
        self._features.reset_steps(interval)
        if interval.kind == "case":
            self._starts_s.append(float(interval.start_s))

    def pause_interval(self, interval: RecordingInterval) -> None:
        pass

    def end_interval(self, interval: RecordingInterval, end_s: float, warning: str) -> None:
        pass
