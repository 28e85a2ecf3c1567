"""Vitreous loss: how far one sector of the pupil protrudes, as a fraction of the radius.

The paper divides by the mean radius. Dividing by the fitted ellipse tolerates a tilted eye, and
omitting occluded rays tolerates an instrument's notch and an eye at the edge of the frame.
"""

import cv2
import numpy as np

from phacobox.vision.signs.eye_crop import ComplicationSign, EyeCrop
from phacobox.vision.signs.polar import DIRECTIONS, HARMONICS, RAYS, PolarOutline, fit_harmonics

RADIUS_FRACTIONS = np.arange(0.72, 1.7, 0.02, dtype=np.float32)
INNER_SAMPLES = 9  # This many of RADIUS_FRACTIONS are certainly inside the pupil.
# Pupil and iris differ in redness more reliably than in brightness.
OPPONENTS = np.array([[0.25, 0.35, 0.1], [1, -1, 0], [0, 0.5, -0.5]], np.float32)
NOISE, MASK_WEIGHT = 6.0, 0.5
DOWNSAMPLING = 6
RAY_SEPARATION = np.abs((np.arange(RAYS)[:, None] - np.arange(RAYS) + RAYS // 2) % RAYS - RAYS // 2)
SEPARATION_DEG = RAY_SEPARATION * 360 / RAYS
SECTOR_DEG = 15  # The paper's 30 averages out a narrow peak.
SECTORS = (SEPARATION_DEG < SECTOR_DEG / 2) / (SEPARATION_DEG[0] < SECTOR_DEG / 2).sum()
CIRCLE_PRIOR = 10.0  # Stops a teardrop from being fitted as an ellipse. A tilt's two lobes cancel.
MIN_PEAK_SEPARATION_DEG = 50


def find_peaks(eye_crop: EyeCrop) -> list[ComplicationSign] | None:
    pupil = eye_crop.pupil_outline
    if pupil is None or eye_crop.limbus_outline is None:
        return None
    radii = _locate_edge_by_colour(eye_crop, pupil)
    if np.isfinite(radii).mean() < 0.5:
        return None
    deviation = radii / (HARMONICS @ fit_harmonics(radii, CIRCLE_PRIOR)) - 1
    sectors = SECTORS @ np.nan_to_num(deviation)
    best = int(sectors.argmax())
    # Iris hooks and a ragged mask give several peaks. Vitreous pulls towards one wound.
    second_peak = max(sectors[SEPARATION_DEG[best] > MIN_PEAK_SEPARATION_DEG].max(), 0)
    x, y = DIRECTIONS[best]
    return [ComplicationSign(sectors[best] - second_peak, (x, y, 0, 0))]


def _locate_edge_by_colour(eye_crop: EyeCrop, pupil: PolarOutline) -> np.ndarray:
    """The model smooths peaks away, so extend each ray while it has the pupil's colour."""
    rgb = pupil.to_polar(eye_crop.rgb, RADIUS_FRACTIONS)
    occluded = pupil.to_polar(eye_crop.occluded, RADIUS_FRACTIONS, outside=1) > 0
    coarse = cv2.resize(
        rgb, (len(RADIUS_FRACTIONS), RAYS // DOWNSAMPLING), interpolation=cv2.INTER_AREA
    )
    background = cv2.medianBlur(cv2.copyMakeBorder(coarse, 4, 4, 0, 0, cv2.BORDER_WRAP), 7)
    background = cv2.resize(background, None, fx=1, fy=DOWNSAMPLING)[
        4 * DOWNSAMPLING : -4 * DOWNSAMPLING
    ]
    background[:, : INNER_SAMPLES + 11] = background[:, INNER_SAMPLES + 11, None]
    colour, iris = (cv2.transform(x.astype(np.float32), OPPONENTS) for x in (rgb, background))
    within = colour[:, 2:INNER_SAMPLES].mean(axis=1, keepdims=True)
    to_iris, to_pupil, contrast = (
        np.sqrt(np.einsum("ijk,ijk->ij", x, x))
        for x in (colour - iris, colour - within, iris - within)
    )
    evidence = (to_iris - to_pupil) / (contrast + NOISE)
    evidence += MASK_WEIGHT * (2.0 * pupil.to_polar(eye_crop.pupil, RADIUS_FRACTIONS) - 1)
    evidence[pupil.to_polar(eye_crop.limbus, RADIUS_FRACTIONS * 0.95) == 0] = -1
    evidence[occluded] = 0
    last = INNER_SAMPLES + cv2.blur(evidence, (1, 3))[:, INNER_SAMPLES:].cumsum(axis=1).argmax(
        axis=1
    )
    rays = np.arange(RAYS)
    covered = (
        occluded[rays, np.minimum(last + 2, len(RADIUS_FRACTIONS) - 1)] | occluded[:, INNER_SAMPLES]
    )
    return np.where(covered, np.nan, pupil.ellipse * RADIUS_FRACTIONS[last])
