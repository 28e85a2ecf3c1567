"""A closed outline as a radius per direction, and images resampled along it."""

from dataclasses import dataclass

import cv2
import numpy as np

RAYS = 120
ANGLES = np.arange(RAYS) * 2 * np.pi / RAYS
DIRECTIONS = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]).astype(np.float32)
# An ellipse, seen from near its centre, is a radius with two harmonics.
HARMONICS = np.column_stack([np.ones(RAYS), DIRECTIONS, np.cos(2 * ANGLES), np.sin(2 * ANGLES)])
MIN_VISIBLE_FRACTION, MIN_RADIUS_PX = 0.4, 12
RESIDUAL_SCALE = 0.025  # The residual, as a fraction of the radius, that halves a point's weight.
RADIUS_FRACTIONS = np.arange(0.4, 1.9, 0.015, dtype=np.float32)


@dataclass(frozen=True)
class PolarOutline:
    centre: np.ndarray
    radii: np.ndarray  # Of the mask's edge; NaN where it is occluded.
    ellipse: np.ndarray  # The radii of the robustly fitted ellipse.

    @property
    def radius(self) -> float:
        """The semi-major axis, which does not change with tilt."""
        return float((self.ellipse + np.roll(self.ellipse, RAYS // 2)).max() / 2)

    def to_polar(
        self, pixels: np.ndarray, radius_fractions: np.ndarray, outside: int = 0
    ) -> np.ndarray:
        """Return one row per ray, and one column per fraction of the ellipse's radius."""
        return _sample_rays(pixels, self.centre, self.ellipse[:, None] * radius_fractions, outside)


def trace_outline(mask: np.ndarray, occluded: np.ndarray) -> PolarOutline | None:
    left, top, width, height = cv2.boundingRect(mask)
    radius = max(width, height) / 2
    if radius < MIN_RADIUS_PX:
        return None
    centre = np.array([left + (width - 1) / 2, top + (height - 1) / 2])
    for _ in range(2):  # The second pass starts from the centre that the first found.
        sample_radii = np.broadcast_to(radius * RADIUS_FRACTIONS, (RAYS, len(RADIUS_FRACTIONS)))
        inside = _sample_rays(mask, centre, sample_radii, 0)
        last = len(RADIUS_FRACTIONS) - 1 - inside[:, ::-1].argmax(axis=1)
        radii = sample_radii[0, last].astype(float)
        covered = _sample_rays(occluded, centre, radii[:, None] + [0, 2], 1).any(axis=1)
        radii[covered | (last == len(RADIUS_FRACTIONS) - 1)] = np.nan
        if np.isfinite(radii).mean() < MIN_VISIBLE_FRACTION:
            return None
        terms = fit_harmonics(radii)
        outline = PolarOutline(centre, radii, HARMONICS @ terms)
        if np.hypot(*terms[1:3]) < 0.04 * terms[0]:
            break
        centre, radius = centre + terms[1:3], terms[0]
    return outline if outline.ellipse.min() > MIN_RADIUS_PX / 2 else None


def fit_harmonics(radii: np.ndarray, circle_prior: float = 0.5) -> np.ndarray:
    """Fit robustly, so that neither a notch nor a peak biases the ellipse.

    `circle_prior`, as a number of rays, keeps a half-occluded outline near a circle.
    """
    regulariser = np.diag([1e-6, 0.05, 0.05, circle_prior, circle_prior])
    visible = np.isfinite(radii)
    terms, values = HARMONICS[visible], radii[visible]
    weights = np.ones(len(values))
    for _ in range(5):
        weighted = terms.T * weights
        fitted = np.linalg.solve(weighted @ terms + regulariser, weighted @ values)
        weights = 1 / (1 + ((values - terms @ fitted) / (RESIDUAL_SCALE * fitted[0])) ** 2)
    return fitted


def apply_circular_morphology(
    polar_image: np.ndarray, operation: int, ray_count: int
) -> np.ndarray:
    """Apply a morphological operation along the outline, wrapping at the ends."""
    wrapped = cv2.copyMakeBorder(polar_image, ray_count, ray_count, 0, 0, cv2.BORDER_WRAP)
    return cv2.morphologyEx(wrapped, operation, np.ones((ray_count, 1), np.uint8))[
        ray_count:-ray_count
    ]


def _sample_rays(
    pixels: np.ndarray, centre: np.ndarray, sample_radii: np.ndarray, outside: int
) -> np.ndarray:
    x, y = (
        (centre[axis] + sample_radii * DIRECTIONS[:, axis, None]).astype("f4") for axis in (0, 1)
    )
    return cv2.remap(pixels, x, y, cv2.INTER_LINEAR, borderValue=[outside] * 3)
