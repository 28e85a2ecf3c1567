"""Capsule rupture: the longest thin, straight lines in the pupil, in millimetres.

Only a ridge counts, darker or brighter than both its sides. The edge of an instrument, a shadow
or the red reflex is a step; the capsulorhexis and the IOL's rim are curved.
"""

from typing import NamedTuple

import cv2
import numpy as np

from phacobox.constants import TYPICAL_LIMBUS_MM
from phacobox.vision.signs.eye_crop import CROP_PX, PX_PER_MM, ComplicationSign, EyeCrop, add_margin
from phacobox.vision.signs.polar import DIRECTIONS

RIM_PX = 2  # Excludes the edge of the pupil.
MIN_CLEAR_MM2 = 6.0
THICK_INSTRUMENT_KERNEL = np.ones((9, 9), np.uint8)
# Log intensity normalises dim and bright pupils. One unit is 1%.
LOG_TABLE = (np.log1p(np.arange(256) / 24) * 100).astype(np.float32)
RIDGE_OFFSETS = ((3, 0), (2, 2), (0, 3), (-2, 2))  # From a ridge's crest to its base.
MIN_RIDGE_HEIGHT = 2.5
MAX_RIDGE_POINTS = 900
ANGLE_BINS, ANGLE_SPREAD = 90, np.arange(-5, 6)
NORMALS = np.array([f(np.arange(ANGLE_BINS) * np.pi / ANGLE_BINS) for f in (np.cos, np.sin)], "f4")
MAX_LINES = 4
STRIP, ALONG_PX = 6, 5
RIDGE_SCORE_CURVE = [0, 3.5, 6], [-1, 0, 1]  # Maps ridge height to the score of a pixel.
INSTRUMENT_MARGIN_PX = 8


class RidgeLine(NamedTuple):
    normal: np.ndarray
    offset: float
    sign: int  # 1 for a bright line, -1 for a dark one

    def sample_strip(
        self, pixels: np.ndarray, half_width: int, flags: int = cv2.INTER_LINEAR
    ) -> np.ndarray:
        """Sample `pixels` along the line, `half_width` rows to either side."""
        along = np.array([-self.normal[1], self.normal[0]])
        start = self.normal * (self.offset - half_width) + along * (along.sum() - 1) * CROP_PX / 2
        transform = np.column_stack([along, self.normal, start])
        return cv2.warpAffine(
            pixels, transform, (CROP_PX, 2 * half_width + 1), flags=flags | cv2.WARP_INVERSE_MAP
        )


def find_tears(eye_crop: EyeCrop) -> list[ComplicationSign] | None:
    """Return None if less than MIN_CLEAR_MM2 of the pupil is unoccluded."""
    pupil, limbus = eye_crop.pupil_outline, eye_crop.limbus_outline
    if pupil is None or limbus is None:
        return None
    rim = pupil.centre + DIRECTIONS * (pupil.ellipse[:, None] - RIM_PX)
    inside = cv2.fillPoly(np.zeros_like(eye_crop.pupil), [rim.round().astype(np.int32)], [1])
    # A tear can be misclassified as a thin instrument, so those are checked per line.
    thick_tools = cv2.morphologyEx(eye_crop.tools, cv2.MORPH_OPEN, THICK_INSTRUMENT_KERNEL)
    clear = inside > add_margin(thick_tools | eye_crop.out_of_frame)
    if np.count_nonzero(clear) < MIN_CLEAR_MM2 * PX_PER_MM**2:
        return None
    log_image = cv2.LUT(cv2.cvtColor(eye_crop.rgb, cv2.COLOR_RGB2GRAY), LOG_TABLE)
    signs = []
    for line in _find_lines(log_image, clear):
        length_px = _measure_length(line, log_image, clear.view(np.uint8), inside, eye_crop)
        x, y = line.normal
        foot = line.normal * (line.offset - limbus.centre @ line.normal) / limbus.radius
        length_mm = length_px * TYPICAL_LIMBUS_MM / (2 * limbus.radius)
        signs.append(ComplicationSign(length_mm, (*foot, (x * x - y * y) / 2, x * y)))
    return signs


def _find_lines(log_image: np.ndarray, clear: np.ndarray) -> list[RidgeLine]:
    """A Hough transform in which a pixel votes only for lines with its own orientation."""
    points, headings, heights = _find_ridge_points(log_image, clear)
    nearest_bins = (headings * ANGLE_BINS / np.pi).round().astype(int)
    angle_bins = (nearest_bins[:, None] + ANGLE_SPREAD) % ANGLE_BINS
    offsets = points[:, :1] * NORMALS[0][angle_bins] + points[:, 1:] * NORMALS[1][angle_bins]
    offset_bins = ((offsets + CROP_PX) / 2).astype(int)
    cells = (offset_bins * ANGLE_BINS + angle_bins) * 2 + (heights > 0)[:, None]
    bin_ids, cells = np.unique(cells, return_inverse=True)
    weights = np.sqrt(np.minimum(np.abs(heights), 3 * MIN_RIDGE_HEIGHT))
    lines: list[RidgeLine] = []
    while len(lines) < MAX_LINES and np.count_nonzero(weights) > PX_PER_MM:
        best = np.bincount(cells.ravel(), np.repeat(weights, len(ANGLE_SPREAD))).argmax()
        members = (cells == best).any(axis=1)
        same_polarity = (heights > 0) == bin_ids[best] % 2
        for _ in range(2):
            dx, dy, x, y = cv2.fitLine(points[members], cv2.DIST_L2, 0, 0.01, 0.01).ravel()
            normal = np.array([-dy, dx])
            offset = float(normal @ [x, y])
            aligned = np.abs(np.sin(headings - np.arctan2(dx, -dy))) < 0.3
            members = members | (np.abs(points @ normal - offset) < 1.2) & aligned & same_polarity
        lines.append(RidgeLine(normal, offset, 1 if bin_ids[best] % 2 else -1))
        weights[members] = 0
    return lines


def _find_ridge_points(
    log_image: np.ndarray, clear: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the strongest ridge pixels, their normals, and their heights (negative if dark)."""
    left, top, width, height = cv2.boundingRect(clear.view(np.uint8))
    part = np.s_[top : top + height, left : left + width]
    padded = cv2.copyMakeBorder(log_image[part], 3, 3, 3, 3, cv2.BORDER_REPLICATE)
    blurred = cv2.GaussianBlur(padded, (3, 3), 0)
    centre = blurred[3:-3, 3:-3]
    floor, ceiling = centre.copy(), centre.copy()
    for dx, dy in RIDGE_OFFSETS:
        one, other = (blurred[3 + s * dy :, 3 + s * dx :][:height, :width] for s in (1, -1))
        np.minimum(floor, np.maximum(one, other), out=floor)
        np.maximum(ceiling, np.minimum(one, other), out=ceiling)
    heights = 2 * centre - floor - ceiling
    y, x = np.nonzero((np.abs(heights) > MIN_RIDGE_HEIGHT) & clear[part])
    heights = heights[y, x]
    blurred = cv2.GaussianBlur(blurred, (3, 3), 0)

    def at(right: int | np.ndarray, down: int | np.ndarray) -> np.ndarray:
        return blurred[y + 3 + down, x + 3 + right] * np.sign(heights)

    xx_less_yy = at(1, 0) + at(-1, 0) - at(0, 1) - at(0, -1)
    twice_xy = (at(1, 1) + at(-1, -1) - at(1, -1) - at(-1, 1)) / 2
    headings = np.arctan2(-twice_xy, -xx_less_yy) / 2
    right, down = np.cos(headings).round().astype(int), np.sin(headings).round().astype(int)
    crest = np.flatnonzero(at(0, 0) >= np.maximum(at(right, down), at(-right, -down)))
    crest = crest[np.argsort(-np.abs(heights[crest]))[:MAX_RIDGE_POINTS]]
    points = np.column_stack([x + left, y + top]).astype(np.float32)
    return points[crest], headings[crest], heights[crest]


def _measure_length(
    line: RidgeLine, log_image: np.ndarray, clear: np.ndarray, inside: np.ndarray, eye_crop: EyeCrop
) -> float:
    """Return the best interval's ridge length minus its gaps. Occluded pixels score zero."""
    strip = cv2.blur(line.sample_strip(log_image, STRIP) * line.sign, (ALONG_PX, 1))
    crests, before, after = (strip[STRIP - 1 + side :][:3] for side in (0, -2, 2))
    # Cortex and folds form many parallel lines, and a tear does not.
    clutter = (np.abs(strip[0] - strip[3]) + np.abs(strip[-1] - strip[-4])) / 4
    height = (crests - np.maximum(before, after)).max(axis=0) - clutter
    visible = line.sample_strip(clear, 0, cv2.INTER_NEAREST)[0] > 0
    gains = np.interp(height, *RIDGE_SCORE_CURVE) * visible
    tools = line.sample_strip(eye_crop.tools, INSTRUMENT_MARGIN_PX, cv2.INTER_NEAREST)
    in_pupil = line.sample_strip(inside, 0, cv2.INTER_NEAREST)[0] > 0
    gains[_find_instrument_overlap(tools.max(axis=0) > 0, in_pupil)] = -1
    total = np.concatenate([[0], np.cumsum(gains)])
    return float((total - np.minimum.accumulate(total)).max())


def _find_instrument_overlap(near_instrument: np.ndarray, in_pupil: np.ndarray) -> np.ndarray:
    """An instrument enters from outside, so its mask follows the line beyond the pupil."""
    along = np.zeros_like(near_instrument)
    edges = np.flatnonzero(np.diff(near_instrument, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2):
        along[start:stop] = np.count_nonzero(~in_pupil[start:stop]) > 0.8 * PX_PER_MM
    return along
