"""Accumulates frame analyses into observations, at a few hundred bytes per frame."""

import cv2
import numpy as np

from phacobox.analysis.eye_region import EyeRegionMask
from phacobox.analysis.frame_analyser import FrameAnalysis
from phacobox.constants import CLASS_INDEX
from phacobox.surgery import observations as schema
from phacobox.surgery.observations import MAX_STILLS, OUTLINE_POINTS, Observations
from phacobox.video.images import encode_jpeg

STILL_INTERVAL_S = 1.0
OUTLINE_INTERVAL_S = 0.095
CODEC_NOISE, MIN_CHANGED_FRACTION = 3, 0.004  # In grey levels, and of the pixels.
MAX_CONTOURS = 3
NEW_INSTRUMENT_WEIGHT = 8  # Keeps a still of a short step.


class ObservationBuilder:
    def __init__(self) -> None:
        self._frames, self._outlines, self._risks = bytearray(), bytearray(), bytearray()
        self._stills: dict[float, bytes] = {}
        self._classes_by_still: dict[float, set[str]] = {}
        self._next_still_s = self._next_outline_s = -np.inf
        self._last_sample = np.zeros(0, np.uint8)

    def add_frame(self, analysis: FrameAnalysis) -> None:
        time_s = analysis.frame.time_s
        record = analysis.record.copy()
        record["is_repeat"] = self._is_repeat(analysis.rgb)
        self._frames += record.tobytes()
        self._risks += analysis.risks.tobytes()
        if time_s >= self._next_outline_s:
            self._next_outline_s = time_s + OUTLINE_INTERVAL_S
            self._outlines += encode_outlines(analysis).tobytes()
        # A frame without an eye may show a face or a name, so it is never a still.
        if time_s >= self._next_still_s and "limbus" in analysis.detections:
            still = EyeRegionMask(analysis.record).mask_image(analysis.rgb, time_s)
            self._stills[time_s] = encode_jpeg(still)
            self._classes_by_still[time_s] = set(analysis.detections)
            self._next_still_s = time_s + STILL_INTERVAL_S
            if len(self._stills) > MAX_STILLS:
                self._evict_still()

    def _is_repeat(self, rgb: np.ndarray) -> bool:
        """Compare with the last distinct image, so that slow movement accumulates."""
        sample = np.ascontiguousarray(rgb[::2, ::2, 1])
        if sample.shape == self._last_sample.shape:
            changed_count = np.count_nonzero(cv2.absdiff(sample, self._last_sample) > CODEC_NOISE)
            if changed_count < MIN_CHANGED_FRACTION * sample.size:
                return True
        self._last_sample = sample
        return False

    def _evict_still(self) -> None:
        times_s, classes = list(self._classes_by_still), list(self._classes_by_still.values())

        def compute_loss(index: int) -> float:
            weight = NEW_INSTRUMENT_WEIGHT if classes[index] - classes[index - 1] else 1
            return weight * (times_s[index + 1] - times_s[index - 1])

        dropped_s = times_s[min(range(1, len(times_s) - 1), key=compute_loss)]
        del self._stills[dropped_s], self._classes_by_still[dropped_s]

    def build_observations(self, source: schema.ObservationSource) -> Observations:
        frames = np.frombuffer(self._frames, schema.FRAME_DTYPE).copy()
        outlines = np.frombuffer(self._outlines, schema.OUTLINE_DTYPE).copy()
        risks = np.frombuffer(self._risks, schema.RISK_DTYPE).copy()
        return Observations(source, frames, outlines, dict(self._stills), risks)


def encode_outlines(analysis: FrameAnalysis) -> np.ndarray:
    tolerance = analysis.content_box.width / 700
    rows = [
        (analysis.frame.time_s, CLASS_INDEX[name], _simplify_contour(contour, tolerance))
        for name, detection in analysis.detections.items()
        for contour in detection.shape.contours[:MAX_CONTOURS]
    ]
    return np.array(rows, schema.OUTLINE_DTYPE)


def _simplify_contour(contour: np.ndarray, tolerance: float) -> np.ndarray:
    while len(corners := cv2.approxPolyDP(contour, tolerance, True)) > OUTLINE_POINTS:
        tolerance *= 1.4
    return corners.reshape(-1, 2)[np.minimum(np.arange(OUTLINE_POINTS), len(corners) - 1)].round()
