"""Draws the sign of a complication into an image of an eye, real or simulated.

These are drawings from the textbook description. They test the software, not clinical accuracy.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from phacobox.constants import LIMBUS, PUPIL, TYPICAL_LIMBUS_MM
from phacobox.simulator.renderer import BACKGROUND_LABEL, RenderedFrame
from phacobox.simulator.scenario import get_unit_vector
from phacobox.surgery.complications.kinds import PROLAPSE, RUPTURE, VITREOUS
from phacobox.vision.landmarks import fit_ellipse

IRIS_BROWNS = ((92, 44, 30), (70, 36, 26), (104, 58, 34), (58, 34, 24), (96, 40, 34))
MAX_ATTEMPTS = 200
MIN_VISIBLE_FRACTION = 0.9  # a sign under an instrument or outside the image would test nothing


@dataclass(frozen=True)
class MaskedEye:
    """An image and its true masks, all boolean. `limbus` is the whole disc."""

    rgb: np.ndarray
    pupil: np.ndarray
    limbus: np.ndarray
    tools: np.ndarray

    @classmethod
    def from_rendered(cls, rendered: RenderedFrame) -> "MaskedEye":
        labels = rendered.labels
        tools = (labels > LIMBUS) & (labels != BACKGROUND_LABEL)
        return cls(rendered.rgb, labels == PUPIL, labels <= LIMBUS, tools)


@dataclass(frozen=True)
class SignSpec:
    kind: str
    size: float  # from 0, the smallest that is drawn, to 1, the largest
    contrast: float  # likewise


def draw_sign(eye: MaskedEye, spec: SignSpec, rng: np.random.Generator) -> np.ndarray | None:
    """Return the image with the sign at a random position, or None if it does not fit."""
    if not (eye.pupil.any() and eye.limbus.any()):
        return None
    draw = {PROLAPSE: _draw_prolapse, RUPTURE: _draw_tear, VITREOUS: _draw_peak}[spec.kind]
    pupil, limbus = _MaskEllipse(eye.pupil), _MaskEllipse(eye.limbus)
    for _ in range(MAX_ATTEMPTS):
        if layer := draw(eye, pupil, limbus, spec, rng):
            colour, alpha = layer
            alpha = (cv2.GaussianBlur(alpha, (0, 0), 0.02 * limbus.px_per_mm) * ~eye.tools)[
                ..., None
            ]
            return np.asarray((eye.rgb + (colour - eye.rgb) * alpha).clip(0, 255).astype(np.uint8))
    return None


Layer = tuple[np.ndarray, np.ndarray] | None  # colour and alpha


class _MaskEllipse:
    def __init__(self, mask: np.ndarray) -> None:
        hull = cv2.convexHull(cv2.findNonZero(mask.astype(np.uint8))).reshape(-1, 2)
        inner = ((hull > 1) & (hull < np.array(mask.shape[::-1]) - 2)).all(axis=1)
        arc = hull[inner] if inner.sum() >= 5 else hull
        self.centre, self._axes, self._angle_deg = fit_ellipse(arc.astype(float))
        self.px_per_mm = self._axes[0] / TYPICAL_LIMBUS_MM

    def get_edge_point(self, degrees: float) -> np.ndarray:
        radius = 0.5 / np.linalg.norm(get_unit_vector(degrees - self._angle_deg) / self._axes)
        return np.asarray(self.centre + radius * get_unit_vector(degrees))

    def contains(self, point: np.ndarray) -> bool:
        x, y = point - self.centre
        edge = self.get_edge_point(np.degrees(np.arctan2(y, x)))
        return bool(np.hypot(x, y) < np.linalg.norm(edge - self.centre))


def _draw_prolapse(
    eye: MaskedEye,
    pupil: _MaskEllipse,
    limbus: _MaskEllipse,
    spec: SignSpec,
    rng: np.random.Generator,
) -> Layer:
    """A knuckle 2 to 4 mm wide that stands 1.2 to 2.5 mm past the limbus."""
    degrees = rng.uniform(0, 360)
    out, wide = (np.interp(spec.size, [0, 1], mm) for mm in ([1.2, 2.5], [2.0, 4.0]))
    angles = np.linspace(0, 2 * np.pi, 40)
    lumpy = 1 + 0.06 * np.sin(3 * angles + rng.uniform(0, 7))
    shape = np.column_stack([np.cos(angles) * (out / 2 + 0.3), np.sin(angles) * wide / 2])
    outline_mm = shape * lumpy[:, None] + [out / 2 - 0.3, 0]
    axes = np.array([get_unit_vector(degrees), get_unit_vector(degrees + 90)]) * limbus.px_per_mm
    outline = limbus.get_edge_point(degrees) + outline_mm @ axes
    if not _is_visible(outline, ~eye.tools):
        return None
    alpha = _fill_polygon(outline, eye)
    # The iris colour scales with the illumination.
    illumination = np.median(eye.rgb[(alpha > 0) & ~eye.limbus][:, 0]) / 190
    folds = cv2.resize(rng.normal(1, 0.1, (40, 70)), alpha.shape[::-1], None, 0, 0, cv2.INTER_CUBIC)
    colour = np.array(IRIS_BROWNS[rng.integers(len(IRIS_BROWNS))]) * illumination * folds[..., None]
    return colour, alpha * (0.75 + 0.25 * spec.contrast)


def _draw_tear(
    eye: MaskedEye,
    pupil: _MaskEllipse,
    limbus: _MaskEllipse,
    spec: SignSpec,
    rng: np.random.Generator,
) -> Layer:
    """A line 3.5 to 6 mm long and 0.06 to 0.14 mm wide, 20 to 60% darker or brighter."""
    degrees, along = rng.uniform(0, 180), np.linspace(-0.5, 0.5, 30)[:, None]
    length_mm, bow_mm = 3.5 + 2.5 * spec.size, rng.uniform(-0.08, 0.08)
    middle_mm = rng.uniform(-2, 2, 2) + get_unit_vector(degrees + 90) * bow_mm * (1 - 4 * along**2)
    line = (
        pupil.centre + (middle_mm + get_unit_vector(degrees) * along * length_mm) * limbus.px_per_mm
    )
    if not _is_visible(line, eye.pupil):
        return None
    side = get_unit_vector(degrees + 90) * rng.uniform(0.03, 0.07) * limbus.px_per_mm
    change = (0.2 + 0.4 * spec.contrast) * rng.choice([-1, 1])
    colour = eye.rgb + change * (
        eye.rgb if change < 0 else eye.rgb.mean(axis=2, keepdims=True) + 20
    )
    return colour, _fill_polygon(np.vstack([line + side, line[::-1] - side]), eye) * eye.pupil


def _draw_peak(
    eye: MaskedEye,
    pupil: _MaskEllipse,
    limbus: _MaskEllipse,
    spec: SignSpec,
    rng: np.random.Generator,
) -> Layer:
    """The pupil's edge, drawn out by 25 to 50% of its radius over 50 to 90 degrees."""
    degrees, half_deg, reach = rng.uniform(0, 360), rng.uniform(25, 45), 0.25 + 0.25 * spec.size
    apex = pupil.centre + (pupil.get_edge_point(degrees) - pupil.centre) * (1 + reach)
    feet = [pupil.get_edge_point(degrees + side * half_deg) for side in (-1, 1)]
    flanks = np.vstack([np.linspace(foot, apex, 12) for foot in feet])
    if not (limbus.contains(apex) and _is_visible(flanks, ~eye.tools)):
        return None
    alpha = _fill_polygon(np.array([feet[0], apex, feet[1]]), eye)
    # The peak shows what lies within the pupil's edge, mirrored.
    y, x = np.nonzero(cv2.dilate(alpha, np.ones((9, 9))))
    offsets = np.column_stack([x, y]) - pupil.centre
    radius = np.linalg.norm(pupil.get_edge_point(degrees) - pupil.centre)
    fractions = np.linalg.norm(offsets, axis=1, keepdims=True) / radius
    source = (pupil.centre + offsets / fractions * (0.9 - 0.3 * np.abs(fractions - 0.9))).astype(
        int
    )
    if not _is_visible(source, eye.pupil):
        return None
    colour = eye.rgb.astype(float)
    colour[y, x] = eye.rgb[
        source[:, 1].clip(0, len(alpha) - 1), source[:, 0].clip(0, alpha.shape[1] - 1)
    ]
    return colour, alpha * (0.75 + 0.25 * spec.contrast)


def _is_visible(points: np.ndarray, visible: np.ndarray) -> bool:
    x, y = points.round().astype(int).T
    inside = (x >= 0) & (y >= 0) & (x < visible.shape[1]) & (y < visible.shape[0])
    return bool(inside.all() and visible[y, x].mean() >= MIN_VISIBLE_FRACTION)


def _fill_polygon(corners: np.ndarray, eye: MaskedEye) -> np.ndarray:
    alpha = np.zeros(eye.pupil.shape, np.uint8)
    cv2.fillPoly(alpha, [(corners * 16).round().astype(np.int32)], [255], cv2.LINE_AA, shift=4)
    return alpha / np.float32(255)
