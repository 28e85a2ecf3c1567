"""Segments and measures each frame, for both files and live capture."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from phacobox.constants import CLASS_INDEX, LIMBUS
from phacobox.surgery.observations import RISK_DTYPE, create_empty_frames, get_risk_slot
from phacobox.util.geometry import Box
from phacobox.util.parallel import map_in_order
from phacobox.video.content_region import ContentRegionTracker
from phacobox.video.frame import Frame
from phacobox.vision import segmenter as segmentation
from phacobox.vision.segmenter import Detection, Segmenter
from phacobox.vision.signs.eye_crop import EyeCrop, build_eye_crop, compute_eye_box
from phacobox.vision.signs.measure import measure_signs

FOCUS_PATCH_PX = 96
_BLANK_RECORD = create_empty_frames(1)


@dataclass(frozen=True)
class FrameAnalysis:
    frame: Frame
    content_box: Box  # The frame without its black bars.
    rgb: np.ndarray  # `content_box` at the model's input size.
    detections: dict[str, Detection]  # The best confident one of each class.
    record: np.ndarray  # One FRAME_DTYPE record.
    risks: np.ndarray  # One RISK_DTYPE record if the signs were measured, else empty.
    eye_crop: EyeCrop | None = None  # The input of `risks`.


class FrameAnalyser:
    """Analyses the frames of one stream, in order."""

    def __init__(self, segmenter: Segmenter) -> None:
        self.segmenter = segmenter
        self._content_detector = ContentRegionTracker()
        self._slot: int | None = None

    def analyse_frame(self, frame: Frame) -> FrameAnalysis:
        return self._prepare_analysis(frame)()

    def analyse_frames(self, frames: Iterable[Frame]) -> Iterator[FrameAnalysis]:
        """Analyse several frames concurrently."""
        jobs = map(self._prepare_analysis, frames)
        return map_in_order(lambda job: job(), jobs, self.segmenter.callers)

    def _prepare_analysis(self, frame: Frame) -> Callable[[], FrameAnalysis]:
        """Update the state that depends on earlier frames, and return a thread-safe job."""
        content_box = self._content_detector.update(frame)
        slot, self._slot = self._slot, get_risk_slot(frame.time_s)
        measures_signs = slot != self._slot
        return lambda: self._run_analysis(frame, content_box, measures_signs)

    def _run_analysis(self, frame: Frame, content_box: Box, measures_signs: bool) -> FrameAnalysis:
        rgb = frame.to_rgb(segmentation.compute_input_size(content_box.size), content_box)
        detections = self.segmenter.segment(rgb, content_box)
        best_detections = segmentation.select_best_detections(detections)
        row = _build_frame_record(frame, content_box, detections)
        if "limbus" in best_detections:
            row["focus"] = _measure_focus(rgb, content_box, best_detections["limbus"])
        risks, eye_crop = np.zeros(0, RISK_DTYPE), None
        if measures_signs:
            box = compute_eye_box(best_detections, content_box)
            eye_crop = build_eye_crop(frame, content_box, box, detections) if box else None
            risks = measure_signs(frame.time_s, eye_crop)
        return FrameAnalysis(frame, content_box, rgb, best_detections, row, risks, eye_crop)


def _build_frame_record(frame: Frame, content_box: Box, detections: list[Detection]) -> np.ndarray:
    row = _BLANK_RECORD.copy()
    record = row[0]
    record["time_s"], record["size"], record["picture"] = frame.time_s, frame.size, content_box
    for detection in reversed(detections):  # The best of each class is written last.
        label, shape = CLASS_INDEX[detection.name], detection.shape
        record["score"][label] = detection.score
        record["point"][label] = shape.point
        record["angle_deg"][label] = shape.angle_deg
        if label <= LIMBUS:
            record["axes"][label], record["cut_off"][label] = shape.axes, shape.cut_off
        if detection.lens_state is not None:
            record["lens_state"] = detection.lens_state
    return row


def _measure_focus(rgb: np.ndarray, content_box: Box, limbus: Detection) -> float:
    """The patch has a fixed size, so the measure is independent of zoom and resolution."""
    assert limbus.shape.axes
    scale = np.divide(rgb.shape[1::-1], content_box.size)
    centre = (limbus.shape.point - content_box[:2]) * scale
    radius = 0.45 * limbus.shape.axes[0] * scale
    (left, top), (right, bottom) = np.maximum([centre - radius, centre + radius], 0).astype(int)
    patch = rgb[top:bottom, left:right]
    if min(patch.shape[:2]) < 16:
        return np.nan
    zoom = FOCUS_PATCH_PX / (2 * radius)
    grey = cv2.resize(cv2.cvtColor(patch, cv2.COLOR_RGB2GRAY), None, fx=zoom[0], fy=zoom[1])
    blurred = cv2.blur(grey, (3, 3))
    fine = cv2.norm(grey, blurred, cv2.NORM_L1)
    coarse = cv2.norm(blurred, cv2.blur(blurred, (9, 9)), cv2.NORM_L1)
    return fine / max(coarse, 1.0)
