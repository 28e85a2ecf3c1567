"""The eye, cropped and scaled to a fixed size, so that signs are independent of zoom."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from phacobox.constants import INSTRUMENTS, TYPICAL_LIMBUS_MM
from phacobox.util.geometry import Box
from phacobox.video.frame import Frame
from phacobox.vision.segmenter import Detection
from phacobox.vision.signs.polar import PolarOutline, trace_outline

CROP_PX = 320
LIMBUS_PX = 100  # The radius.
PX_PER_MM = 2 * LIMBUS_PX / TYPICAL_LIMBUS_MM
MIN_LIMBUS_PX = 60  # The diameter in the frame.
MIN_INSTRUMENT_SCORE = 0.25  # Even at this score, an instrument is likelier than a complication.
PERILIMBAL_RADII = 0.7, 1.55  # In limbus radii.
MARGIN_KERNEL = cv2.getStructuringElement(cv2.MORPH_RECT, (7, 7))


class ComplicationSign(NamedTuple):
    size: float
    position: tuple[float, float, float, float]  # Matches the sign between frames.


@dataclass(frozen=True)
class EyeCrop:
    """Masks are 0 or 1, and all arrays are CROP_PX square."""

    rgb: np.ndarray
    pupil: np.ndarray
    limbus: np.ndarray
    tools: np.ndarray
    out_of_frame: np.ndarray

    @cached_property
    def occluded(self) -> np.ndarray:
        """The pixels that are under an instrument or outside the frame.

        Prolapsed iris can be misclassified as an instrument. A real one has a handle, so a
        component that lies wholly within PERILIMBAL_RADII does not count.
        """
        limbus = self.limbus_outline
        if limbus is None:
            return add_margin(self.tools | self.out_of_frame)
        covered = self.out_of_frame.copy()
        for contour in cv2.findContours(self.tools, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
            distance = np.hypot(*(contour[:, 0] - limbus.centre).T) / limbus.radius
            if distance.min() < PERILIMBAL_RADII[0] or distance.max() > PERILIMBAL_RADII[1]:
                cv2.fillPoly(covered, [contour], [1])
        return add_margin(covered)

    @cached_property
    def pupil_outline(self) -> PolarOutline | None:
        return trace_outline(self.pupil, self.occluded)

    @cached_property
    def limbus_outline(self) -> PolarOutline | None:
        return trace_outline(self.limbus, add_margin(self.tools | self.out_of_frame))


def add_margin(mask: np.ndarray) -> np.ndarray:
    """Masks are inexact, and pixels next to an instrument's often belong to it."""
    return cv2.dilate(mask, MARGIN_KERNEL)


def compute_eye_box(detections: dict[str, Detection], content_box: Box) -> Box | None:
    """Return the square around the eye, which may extend beyond `content_box`."""
    if "limbus" not in detections:
        return None
    limbus = detections["limbus"].shape
    assert limbus.axes
    (x, y), diameter = limbus.point, limbus.axes[0]
    left, top, width, height = content_box
    in_view = 0 <= x - left < width and 0 <= y - top < height
    if not in_view or not MIN_LIMBUS_PX < diameter < 1.5 * max(content_box.size):
        return None
    side = round(diameter * CROP_PX / (2 * LIMBUS_PX))
    return Box(round(x - side / 2), round(y - side / 2), side, side)


def crop_square(frame: Frame, content_box: Box, box: Box, side_px: int) -> np.ndarray:
    """Return `box` as a square image, black outside `content_box`."""
    visible_box, (rows, columns) = _intersect_box(content_box, box, side_px)
    rgb = np.zeros((side_px, side_px, 3), np.uint8)
    size = columns.stop - columns.start, rows.stop - rows.start
    rgb[rows, columns] = frame.to_rgb(size, visible_box)
    return rgb


def build_eye_crop(
    frame: Frame, content_box: Box, box: Box, detections: list[Detection]
) -> EyeCrop:
    out_of_frame = np.ones((CROP_PX, CROP_PX), np.uint8)
    out_of_frame[_intersect_box(content_box, box, CROP_PX)[1]] = 0
    pupil, limbus = ([x for x in detections if x.name == name][:1] for name in ("pupil", "limbus"))
    tools = [x for x in detections if x.name in INSTRUMENTS and x.score >= MIN_INSTRUMENT_SCORE]
    pupil_mask, limbus_mask, tool_mask = (_rasterise_masks(x, box) for x in (pupil, limbus, tools))
    rgb = crop_square(frame, content_box, box, CROP_PX)
    return EyeCrop(rgb, pupil_mask, limbus_mask, tool_mask, out_of_frame)


def _intersect_box(content_box: Box, box: Box, side_px: int) -> tuple[Box, tuple[slice, slice]]:
    """Return the part of `box` inside `content_box`, and its slices in the square image."""
    low = np.maximum(box[:2], content_box[:2])
    high = np.minimum(np.add(box[:2], box.size), np.add(content_box[:2], content_box.size))
    corners = np.round((np.array([low, high]) - box[:2]) * side_px / box.width).astype(int)
    (left, top), (right, bottom) = corners.tolist()
    return Box(*low.tolist(), *(high - low).tolist()), (slice(top, bottom), slice(left, right))


def _rasterise_masks(detections: list[Detection], box: Box) -> np.ndarray:
    mask = np.zeros((CROP_PX, CROP_PX), np.uint8)
    to_crop = np.linalg.inv(box.from_raster((CROP_PX, CROP_PX)))[:2]
    for detection in detections:
        for contour in detection.shape.contours:
            corners = cv2.transform(contour[None], to_crop * 8).astype(np.int32)
            cv2.fillPoly(mask, list(corners), [1], shift=3)
    return mask
