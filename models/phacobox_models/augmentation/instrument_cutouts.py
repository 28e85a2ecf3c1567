"""Extracts instruments from real frames, and erases them so that others can be added."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from phacobox.constants import CLASSES, LIMBUS, PUPIL
from phacobox.simulator.renderer import BACKGROUND_LABEL
from phacobox_models.dataset import IGNORED, TrainingExample, find_convex_hull, find_entry_point

CUTOUT_LENGTH_PX, CUTOUT_WIDTH_PX = 900, 260
AVERAGED_SHAFT_PX = 6
MIN_LENGTH_PX = 30


@dataclass(frozen=True)
class InstrumentCutout:
    """An instrument along +x, with its shaft extended past the edge of `source`."""

    source: TrainingExample
    label: int
    rgba: np.ndarray  # Premultiplied.
    to_source: np.ndarray  # 3×3

    @property
    def source_class(self) -> tuple[int, str]:
        return self.label, self.source.source_classes.get(CLASSES[self.label], "")


def extract_cutouts(example: TrainingExample) -> list[InstrumentCutout]:
    return [cutout for label in example.tips if (cutout := _extract_cutout(example, label))]


def erase_instruments(example: TrainingExample) -> TrainingExample:
    mask = np.isin(example.labels, list(example.tips))
    mask = cv2.dilate(mask.view(np.uint8), np.ones((15, 15))) & (example.labels != IGNORED)
    labels = np.where(mask, BACKGROUND_LABEL, example.labels).astype(np.uint8)
    for label in (LIMBUS, PUPIL):  # Both are convex, so the hull fills the instrument's notch.
        if (hull := find_convex_hull(example.labels <= label)) is not None:
            labels[(cv2.fillConvexPoly(np.zeros_like(mask), hull, [1]) & mask) > 0] = label
    return replace(example, rgb=inpaint(example.rgb, mask), labels=labels, tips={})


def inpaint(rgb: np.ndarray, mask: np.ndarray, stride: int = 3) -> np.ndarray:
    if not mask.any():
        return rgb
    coarse_mask = cv2.dilate(mask, np.ones((stride, stride)))[::stride, ::stride]
    coarse = cv2.inpaint(rgb[::stride, ::stride].copy(), coarse_mask.copy(), 2, cv2.INPAINT_TELEA)
    return cv2.copyTo(cv2.resize(coarse, mask.shape[::-1]), mask, rgb.copy())


def _extract_cutout(example: TrainingExample, label: int) -> InstrumentCutout | None:
    mask, tip = example.labels == label, example.tips[label]
    if not mask.any():
        return None
    shaft = find_entry_point(mask, example.eye[0]) - tip
    if (length := np.linalg.norm(shaft)) < MIN_LENGTH_PX:
        return None
    rotation = np.array([[shaft[0], -shaft[1]], [shaft[1], shaft[0]]]) / length
    to_source = np.column_stack([rotation, tip - rotation @ [20, CUTOUT_WIDTH_PX / 2]])

    def straighten(image: np.ndarray) -> np.ndarray:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, to_source, (CUTOUT_LENGTH_PX, CUTOUT_WIDTH_PX), flags=flags)

    alpha = straighten(mask.view(np.uint8) * 255)
    _, top, _, height = cv2.boundingRect(alpha)
    rows = slice(max(top - 2, 0), top + height + 2)
    rgba = np.dstack([straighten(example.rgb)[rows], alpha[rows]])
    in_frame = straighten(np.full(mask.shape, 255, np.uint8))[rows] == 255
    # Beyond the frame, each row continues with the mean of its last AVERAGED_SHAFT_PX pixels.
    y, x = np.ogrid[: len(rgba), :CUTOUT_LENGTH_PX]
    last = np.where(in_frame, x, 0).max(axis=1, keepdims=True)
    extension = cv2.blur(rgba, (AVERAGED_SHAFT_PX, 1), anchor=(AVERAGED_SHAFT_PX - 1, 0))[y, last]
    extension[..., 3] = 255 * (rgba[y, last, 3] > 127)
    rgba = np.where((x > last)[..., None], extension, rgba)
    to_source = np.vstack([to_source, [0, 0, 1]]) @ [[1, 0, 0], [0, 1, rows.start], [0, 0, 1]]
    return InstrumentCutout(example, label, cv2.cvtColor(rgba, cv2.COLOR_RGBA2mRGBA), to_source)
