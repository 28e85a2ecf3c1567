"""The only pixels that may leave the unit unidentified: the eye region, minus blanking regions.

Any other part of a frame may show a face or a burned-in name.
"""

import math
from collections.abc import Sequence

import numpy as np

from phacobox.config.privacy import Region
from phacobox.constants import DETECTION_THRESHOLD, LIMBUS
from phacobox.util.geometry import Box
from phacobox.video.frame import Frame

EYE_REGION_LIMBUS_RATIO = 1.5  # Includes the incisions and the instruments' shafts.
SAME_FRAME_S = 0.005
MAX_GAP_S = 0.25  # Between two detections, for the frames between them to be shown.
SMOOTHING_WINDOW_S = 2.0
BLEED_PX = 4  # Scaling and chroma subsampling smear a region's edge this far.


class EyeRegionMask:
    """The eye region over time, from one or more FRAME_DTYPE records."""

    def __init__(self, frames: np.ndarray, regions: Sequence[Region] = ()) -> None:
        self._regions, self._frames = regions, frames
        self._times_s = np.ascontiguousarray(frames["time_s"])
        eyes = np.column_stack([frames["point"][:, LIMBUS], frames["axes"][:, LIMBUS, 0]])
        is_confident = frames["score"][:, LIMBUS] >= DETECTION_THRESHOLD
        self._is_detected = is_confident & np.isfinite(eyes).all(axis=1)
        self._detected_times_s = self._times_s[self._is_detected]
        sums = np.cumsum(eyes[self._is_detected], axis=0, dtype=float)
        self._sums = np.vstack([np.zeros(3), sums])

    def get_box(self, time_s: float) -> Box | None:
        """Return None unless the eye was detected in this frame, or just before and after it."""
        after = int(np.searchsorted(self._times_s, time_s - SAME_FRAME_S))
        if after == len(self._times_s) or not self._is_detected[after]:
            return None
        if self._times_s[after] > time_s + SAME_FRAME_S:
            gap_s = self._times_s[after] - self._times_s[after - 1]
            if not after or not self._is_detected[after - 1] or gap_s > MAX_GAP_S:
                return None
        window_s = time_s - SMOOTHING_WINDOW_S / 2, time_s + SMOOTHING_WINDOW_S / 2
        first, last = np.searchsorted(self._detected_times_s, window_s)
        return compute_eye_region(*(self._sums[last] - self._sums[first]) / (last - first))

    def crop_frame(self, frame: Frame, side_px: int) -> np.ndarray:
        """Return the eye region as a square image, which is black if there is no eye."""
        canvas = np.zeros((side_px, side_px, 3), np.uint8)
        if box := self.get_box(frame.time_s):
            inside = _intersect_boxes(box, frame.full_box)
            target = canvas[_get_pixel_slices(inside, box, canvas)]
            if target.size and min(inside.size) >= 4:
                target[:] = frame.to_rgb((target.shape[1], target.shape[0]), inside)
            blank_regions(canvas, self._regions, box, frame.size)
        return canvas

    def mask_image(self, rgb: np.ndarray, time_s: float, shown: Box | None = None) -> np.ndarray:
        """`rgb` is the box `shown` of the frame at `time_s`; by default its content box."""
        index = np.searchsorted(self._times_s, time_s - SAME_FRAME_S)
        if not (box := self.get_box(time_s)):
            return np.zeros_like(rgb)
        shown = shown or Box(*self._frames["picture"][index].tolist())
        masked = mask_outside(rgb, box, shown)
        blank_regions(masked, self._regions, shown, self._frames["size"][index].tolist())
        return masked


def compute_eye_region(x: float, y: float, limbus_diameter: float) -> Box:
    side = max(round(limbus_diameter * EYE_REGION_LIMBUS_RATIO / 2) * 2, 2)
    return Box(round(x - side / 2), round(y - side / 2), side, side)


def mask_outside(pixels: np.ndarray, box: Box, shown: Box) -> np.ndarray:
    """Return a copy that is zero outside `box`. `pixels` is the box `shown`, at any scale."""
    masked, inside = np.zeros_like(pixels), _get_pixel_slices(box, shown, pixels)
    masked[inside] = pixels[inside]
    return masked


def blank_regions(
    pixels: np.ndarray, regions: Sequence[Region], shown: Box, frame_size: Sequence[int]
) -> None:
    """Zero `regions` in place. `pixels` is the box `shown` of a frame, at any scale."""
    frame_width, frame_height = frame_size
    bleed = math.ceil(BLEED_PX * max(shown.width / pixels.shape[1] / 2, 1))
    for left, top, width, height in regions:
        corner = int(left * frame_width) - bleed, int(top * frame_height) - bleed
        size = (math.ceil(x) + 2 * bleed for x in (width * frame_width, height * frame_height))
        pixels[_get_pixel_slices(Box(*corner, *size), shown, pixels)] = 0


def _intersect_boxes(one: Box, other: Box) -> Box:
    left, top = max(one.left, other.left), max(one.top, other.top)
    right = min(one.left + one.width, other.left + other.width)
    bottom = min(one.top + one.height, other.top + other.height)
    return Box(left, top, max(right - left, 0), max(bottom - top, 0))


def _get_pixel_slices(box: Box, shown: Box, pixels: np.ndarray) -> tuple[slice, slice]:
    """Return the rows and columns that `box` covers in `pixels`, an image of `shown`."""
    part = _intersect_boxes(box, shown)
    if not part.width or not part.height:
        return slice(0), slice(0)
    x, y = pixels.shape[1] / shown.width, pixels.shape[0] / shown.height
    left, top = part.left - shown.left, part.top - shown.top
    rows = slice(int(top * y), math.ceil((top + part.height) * y))
    return rows, slice(int(left * x), math.ceil((left + part.width) * x))
