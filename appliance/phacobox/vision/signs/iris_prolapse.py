"""Iris prolapse: the area of iris-coloured tissue that bulges past the limbus, in mm²."""

import cv2
import numpy as np

from phacobox.constants import TYPICAL_LIMBUS_MM
from phacobox.vision.signs.eye_crop import ComplicationSign, EyeCrop
from phacobox.vision.signs.polar import DIRECTIONS, RAYS, PolarOutline, apply_circular_morphology

STEP = 0.025
RADIUS_FRACTIONS = np.arange(1.0, 1.6, STEP, dtype=np.float32)
CELL_MM2 = (TYPICAL_LIMBUS_MM / 2) ** 2 * RADIUS_FRACTIONS * STEP * 2 * np.pi / RAYS
MIN_VISIBLE_FRACTION = 0.25
MAX_WIDTH_RAYS, GLARE_RAYS = 23, 3
# Colours are relative to the same eye's sclera, which cancels illumination and white balance.
DARK, SOLID = 0.76, 0.64  # In the red channel, which blood barely attenuates.
BLOOD_REDNESS, INK_BLUENESS = 3.0, 1.5
OPENING_KERNEL = np.ones((3, 3), np.uint8)
MAX_GAP_CELLS, MIN_DEPTH_CELLS = 5, 5
MIN_TISSUE_FRACTION, NARROWING = 0.5, 0.7
ASPECT_RANGE = 0.25, 0.45  # height over width
SCLERA_BORDER_RANGE = 0.35, 0.65  # The fraction of the border on sclera that scores 0 and 1.


def find_prolapses(eye_crop: EyeCrop) -> list[ComplicationSign] | None:
    """Use colour and shape alone, without SAM 2's masks."""
    annulus = LimbalAnnulus.from_eye_crop(eye_crop)
    if annulus is None:
        return None
    start = int(annulus.tissue.sum(axis=1).argmin())  # Puts the seam where it splits no component.
    count, labels = cv2.connectedComponents(np.roll(annulus.tissue, -start, 0).view(np.uint8))
    labels = np.roll(labels, start, 0)
    return [sign for label in range(1, count) if (sign := annulus.score_region(labels == label))]


class LimbalAnnulus:
    """The annulus around the limbus in polar coordinates, with one row per ray."""

    def __init__(self, eye_crop: EyeCrop, limbus: PolarOutline) -> None:
        self._limbus = limbus
        self._occluded = limbus.to_polar(eye_crop.occluded, RADIUS_FRACTIONS, outside=1) > 0
        rgb = limbus.to_polar(eye_crop.rgb, RADIUS_FRACTIONS)
        visible = ~self._occluded[..., None]
        mean_colour = (rgb * visible).sum(axis=0) // np.maximum(visible.sum(axis=0), 1)
        filled = np.where(visible, rgb, mean_colour.astype(np.uint8))
        without_glare = apply_circular_morphology(filled, cv2.MORPH_OPEN, GLARE_RAYS)
        sclera = apply_circular_morphology(without_glare, cv2.MORPH_CLOSE, MAX_WIDTH_RAYS)
        red, green, blue = np.moveaxis((rgb + np.float32(4)) / (sclera + np.float32(4)), 2, 0)
        self._red = red
        blood = red > BLOOD_REDNESS * green
        ink = (blue > INK_BLUENESS * red) & (rgb[..., 2] > 0.8 * rgb[..., 0])
        coloured = (red < DARK) & ~blood & ~ink & ~self._occluded
        self.tissue = cv2.morphologyEx(coloured.view(np.uint8), cv2.MORPH_OPEN, OPENING_KERNEL) > 0

    @classmethod
    def from_eye_crop(cls, eye_crop: EyeCrop) -> "LimbalAnnulus | None":
        annulus = eye_crop.limbus_outline and cls(eye_crop, eye_crop.limbus_outline)
        return annulus if annulus and 1 - annulus._occluded.mean() >= MIN_VISIBLE_FRACTION else None

    def to_polar(self, mask: np.ndarray) -> np.ndarray:
        return self._limbus.to_polar(mask, RADIUS_FRACTIONS) > 0

    def score_region(self, cells: np.ndarray) -> ComplicationSign | None:
        """A prolapse starts at the limbus and ends; a handle, an eyelid or a shadow continues."""
        columns = np.flatnonzero(cells.any(axis=0))
        if len(columns) < MIN_DEPTH_CELLS or columns[0] > MAX_GAP_CELLS or cells[:, -1].any():
            return None
        if self.tissue[cells].mean() < MIN_TISSUE_FRACTION:
            return None
        # A shadow or a blurred instrument is only slightly dark.
        solid = np.interp(np.median(self._red[cells]), [SOLID, DARK], [1, 0])
        # Under an eyelid the cornea extends past the fitted ellipse, as a wide, flat region.
        width = cells.any(axis=1).sum() * 2 * np.pi / RAYS
        bulging = np.interp((columns[-1] + 1) * STEP / width, ASPECT_RANGE, [0, 1])
        area_mm2 = (cells & self.tissue).sum(axis=0) @ CELL_MM2
        direction = cells.sum(axis=1) @ DIRECTIONS
        x, y = direction / max(np.hypot(*direction), 1)
        size = area_mm2 * self._score_border(cells, columns[-1]) * solid * bulging
        return ComplicationSign(float(size), (x, y, 0, 0))

    def _score_border(self, cells: np.ndarray, last: int) -> float:
        """Return the confidence, from 0 to 1, that the region ends on sclera."""
        sclera = (self._red >= DARK) & ~self._occluded
        dilated = cv2.dilate(cells.view(np.uint8), np.ones((1, 5)))
        rim = apply_circular_morphology(dilated, cv2.MORPH_DILATE, 5) > cells
        tip = rim & (np.arange(len(RADIUS_FRACTIONS)) > last) & cells[:, last, None]
        # The frame's edge can hide the tip. A prolapse narrows towards it; an instrument does not.
        widths = cells.sum(axis=0)
        narrows = widths[last - 1] <= NARROWING * widths.max()
        ends = (sclera | self._occluded if narrows else sclera)[tip].mean()
        return float(np.interp([sclera[rim].mean(), ends], SCLERA_BORDER_RANGE, [0, 1]).prod())

    def find_prompt_point(self, cells: np.ndarray) -> tuple[tuple[int, int], np.ndarray] | None:
        """Return the cell and the pixel at the thickest point of `cells` near the limbus."""
        padded = np.pad(cells.view(np.uint8), 1)
        depth = cv2.distanceTransform(padded, cv2.DIST_L2, 3)[1:-1, 1 : len(RADIUS_FRACTIONS) // 2]
        _, thickest, _, (column, ray) = cv2.minMaxLoc(depth)
        radius = self._limbus.ellipse[ray] * RADIUS_FRACTIONS[column]
        pixel = self._limbus.centre + radius * DIRECTIONS[ray]
        return ((ray, column), pixel) if thickest > 1.5 else None
