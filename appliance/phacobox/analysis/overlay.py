"""Renders the detections over the video."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cv2
import numpy as np

from phacobox.analysis.eye_region import EyeRegionMask
from phacobox.analysis.frame_analyser import FrameAnalysis
from phacobox.constants import INSTRUMENTS, OVERLAY_COLOURS
from phacobox.video.images import limit_size
from phacobox.video.reader import SIMULATED_TAG
from phacobox.video.writer import open_video_writer

MAX_SIDE_PX = 960
TRAIL_S = 1.0
LABEL_OFFSET_PX = 110
FONT = cv2.FONT_HERSHEY_SIMPLEX, 0.55


class OverlayRenderer:
    def __init__(self, simulated: bool = False) -> None:
        self._simulated = simulated
        self._recent_points: deque[tuple[float, dict[str, np.ndarray]]] = deque()

    def render_frame(self, analysis: FrameAnalysis) -> np.ndarray:
        frame = analysis.frame
        rgb = frame.to_rgb(limit_size(frame.size, MAX_SIDE_PX))
        rgb = EyeRegionMask(analysis.record).mask_image(rgb, frame.time_s, frame.full_box)
        scale = max(rgb.shape[:2]) / max(frame.size)
        points = {name: x.shape.point * scale for name, x in analysis.detections.items()}
        self._recent_points.append((frame.time_s, points))
        while self._recent_points[0][0] < frame.time_s - TRAIL_S:
            self._recent_points.popleft()
        for name, detection in analysis.detections.items():
            colour, point = OVERLAY_COLOURS[name], _round_points(points[name]).tolist()
            outline = [_round_points(contour * scale) for contour in detection.shape.contours]
            cv2.polylines(rgb, outline, True, colour, 1, cv2.LINE_AA)
            if name == "limbus":
                continue
            trail = np.array([past[name] for _, past in self._recent_points if name in past])
            cv2.polylines(rgb, [_round_points(trail)], False, colour, 2, cv2.LINE_AA)
            cv2.circle(rgb, point, 4, colour, -1, cv2.LINE_AA)
            if name in INSTRUMENTS:
                # The label is on the shaft, because the tips are close together.
                angle = np.radians(detection.shape.angle_deg)
                offset = LABEL_OFFSET_PX * np.array([np.cos(angle), np.sin(angle)])
                _draw_label(rgb, name.replace("_", " "), points[name] - offset, colour)
        if self._simulated:
            _draw_label(rgb, "SIMULATED", np.zeros(2), (255, 255, 255))
        return rgb


@contextmanager
def open_overlay_writer(file: Path, simulated: bool) -> Iterator[Callable[[FrameAnalysis], None]]:
    """Yield a frame callback for `observe_video`. The first frame sets the video's size."""
    overlay, write = OverlayRenderer(simulated), None
    with ExitStack() as stack:

        def write_frame(analysis: FrameAnalysis) -> None:
            nonlocal write
            rgb = overlay.render_frame(analysis)
            if write is None:
                size, tag = (rgb.shape[1], rgb.shape[0]), SIMULATED_TAG if simulated else ""
                write = stack.enter_context(open_video_writer(file, size, tag))
            write(rgb, analysis.frame.time_s)

        yield write_frame


def _round_points(points: np.ndarray) -> np.ndarray:
    return points.round().astype(np.int32)


def _draw_label(rgb: np.ndarray, text: str, position: np.ndarray, colour: tuple[int, ...]) -> None:
    """Centre `text` above `position`, clamped to the image."""
    (width, height), _ = cv2.getTextSize(text, *FONT, 1)
    left = min(max(round(position[0] - width / 2), 10), rgb.shape[1] - width - 10)
    bottom = min(max(round(position[1]) - 10, height + 10), rgb.shape[0] - 10)
    for offset, shade in ((1, (0, 0, 0)), (0, colour)):
        cv2.putText(rgb, text, (left + offset, bottom + offset), *FONT, shade, 1, cv2.LINE_AA)
