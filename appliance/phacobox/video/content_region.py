"""Finds the content of a frame: inside black bars, or inside an eyepiece's dark surround."""

from collections import deque
from collections.abc import Sequence

import cv2
import numpy as np

from phacobox.util.geometry import Box, Size
from phacobox.video.frame import Frame

BLACK_LEVEL = 6  # bars are flat; a camera's dark surround is noisier than this
MIN_BAR_FRACTION, MAX_BAR_FRACTION = 0.03, 0.36  # a portrait clip in 16:9 has bars of 0.34
DARK_LEVEL = 24  # above a phone's sensor noise, below any usable image
MIN_DISC_DIAMETER, MAX_DISC_DIAMETER = 0.25, 1.2  # relative to the frame's short side
MIN_DISC_FILL = 0.82  # a square fills 0.64 of its enclosing circle
MAX_BRIGHT_OUTSIDE_DISC = 0.05  # relative to the disc's area; allows a reflection or a caption
SAMPLE_INTERVAL_S, HISTORY_LENGTH = 0.25, 40
DISC_HISTORY_LENGTH = 8  # shorter, since a phone moves


class ContentRegionTracker:
    """Smooths the region over recent frames, so that a dim frame does not shrink it."""

    def __init__(self) -> None:
        self._boxes: deque[Box] = deque(maxlen=HISTORY_LENGTH)
        self._discs: deque[Box | None] = deque(maxlen=HISTORY_LENGTH)
        self._last_sample_s = -np.inf
        self._frame_box = self._region = Box(0, 0, 0, 0)

    def update(self, frame: Frame) -> Box:
        if frame.full_box != self._frame_box:
            self._boxes.clear()
            self._discs.clear()
            self._frame_box = self._region = frame.full_box
        if not self._boxes or abs(frame.time_s - self._last_sample_s) >= SAMPLE_INTERVAL_S:
            self._last_sample_s = frame.time_s
            luma = np.ascontiguousarray(frame.sample_luma(max(frame.size) // 240 + 1))
            if box := find_non_black_box(luma, frame.size):
                self._boxes.append(box)
                self._discs.append(find_eyepiece_box(luma, frame.size))
                discs = [disc for disc in self._discs if disc]
                is_eyepiece = len(discs) > len(self._discs) / 2
                boxes = discs[-DISC_HISTORY_LENGTH:] if is_eyepiece else self._boxes
                self._region = _get_union(boxes)
        return self._region


def find_non_black_box(luma: np.ndarray, size: Size) -> Box | None:
    """Return the centred box that contains every non-black pixel, or None if there is none."""
    non_black = luma > BLACK_LEVEL
    if not non_black.any():
        return None
    left, top = (_measure_bar_px(np.asarray(non_black.any(axis)), size[axis]) for axis in (0, 1))
    return Box(left, top, size[0] - 2 * left, size[1] - 2 * top)


def find_eyepiece_box(luma: np.ndarray, size: Size) -> Box | None:
    """Return the bounding square, clipped to the frame, of a bright disc on a dark background."""
    blurred = cv2.blur(luma, (3, 3))
    bright = (blurred > DARK_LEVEL).view(np.uint8)
    contours, _ = cv2.findContours(bright, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return None
    outline = cv2.convexHull(max(contours, key=cv2.contourArea))
    (x, y), radius = cv2.minEnclosingCircle(outline)
    if not MIN_DISC_DIAMETER < 2 * radius / min(bright.shape) < MAX_DISC_DIAMETER:
        return None
    disc = cv2.circle(np.zeros_like(bright), (round(x), round(y)), round(radius), [1], -1) > 0
    if (
        blurred[disc].mean() < 2 * DARK_LEVEL  # only the brightest patch of a dim frame
        or cv2.contourArea(outline) < MIN_DISC_FILL * disc.sum()
        or bright[~disc].sum() > MAX_BRIGHT_OUTSIDE_DISC * disc.sum()
    ):
        return None
    corners = (np.array([[x, y]]) + np.array([[-radius], [radius + 1]])) * size / bright.shape[::-1]
    low, high = corners.clip(0, size).round().astype(int)
    return Box(*low.tolist(), *(high - low).tolist())


def _get_union(boxes: Sequence[Box]) -> Box:
    left, top = min(box.left for box in boxes), min(box.top for box in boxes)
    right = max(box.left + box.width for box in boxes)
    return Box(left, top, right - left, max(box.top + box.height for box in boxes) - top)


def _measure_bar_px(non_black: np.ndarray, side_px: int) -> int:
    bar_width = min(non_black.argmax(), non_black[::-1].argmax())
    fraction = min(bar_width / len(non_black), MAX_BAR_FRACTION)
    return 0 if fraction < MIN_BAR_FRACTION else int(fraction * side_px / 2) * 2
