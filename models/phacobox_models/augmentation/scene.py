"""A training image under construction, and the drawing primitives that modify it in place."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from phacobox.constants import LIMBUS, TYPICAL_LIMBUS_MM
from phacobox.simulator.renderer import BACKGROUND_LABEL

SUBPIXEL_BITS = 4
COARSE_STRIDE = 4  # Smooth fields are computed at this stride and upsampled.


@dataclass
class Scene:
    rgb: np.ndarray
    labels: np.ndarray  # As in TrainingExample.
    tips: dict[int, np.ndarray]
    lens_state: int
    centre: np.ndarray  # Of the limbus.
    radius: float

    @property
    def size(self) -> tuple[int, int]:
        return self.labels.shape[1], self.labels.shape[0]

    @property
    def px_per_mm(self) -> float:
        return 2 * self.radius / TYPICAL_LIMBUS_MM

    @property
    def instrument_mask(self) -> np.ndarray:
        """Includes IGNORED pixels."""
        return np.asarray((self.labels > LIMBUS) & (self.labels != BACKGROUND_LABEL))

    def compute_distances(self, axes: ArrayLike = (1, 1), degrees: float = 0) -> np.ndarray:
        """Elliptical distance from `centre`, in units of `axes` × `radius`, at COARSE_STRIDE."""
        y, x = (
            np.arange(COARSE_STRIDE / 2, side, COARSE_STRIDE, dtype=np.float32) - float(offset)
            for side, offset in zip(self.labels.shape, self.centre[::-1], strict=True)
        )
        (a, b), (c, d) = ((create_rotation(degrees) / axes).T / self.radius).tolist()
        return np.asarray(np.sqrt((a * x + b * y[:, None]) ** 2 + (c * x + d * y[:, None]) ** 2))

    def upsample(self, field: np.ndarray) -> np.ndarray:
        return cv2.resize(field.astype(np.float32), self.size)

    def paint(self, colour: ArrayLike, alpha: np.ndarray) -> None:
        """Blend `colour` into `rgb`. `alpha` is uint8."""
        box = find_box(alpha)
        if alpha[box].size:
            layer = cv2.transform(
                cv2.merge([alpha[box]] * 3), np.diag(np.clip(colour, 0, 255) / 255)
            )
            self.rgb[box] = composite(self.rgb[box], layer, alpha[box])


class Tube(NamedTuple):
    """A shaded rod along a polyline."""

    stations: ArrayLike  # Rows of (x, y, half width), in millimetres.
    colour: np.ndarray
    opacity: float = 1.0
    gloss: float = 1.0  # 0 is flat; 1 has dark edges and a specular line.


def render_tubes(
    rng: Generator, scene: Scene, tubes: list[Tube], origin: np.ndarray, degrees: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return premultiplied RGBA and a mask, with the tubes' x axis from `origin` at `degrees`."""
    rgba, mask = np.zeros((*scene.labels.shape, 4), np.uint8), np.zeros_like(scene.labels)
    to_pixels = (create_rotation(degrees) * (1, rng.choice([-1, 1])) * scene.px_per_mm).T
    highlight_offset, glare = rng.uniform(-0.5, 0.5), rng.uniform(0, 1) ** 2
    widths = np.array([1.0, 0.8, 0.55, 0.3, rng.uniform(0.05, 0.2)])
    for stations, colour, opacity, gloss in tubes:
        path, half_widths = np.split(np.asarray(stations, float), [2], axis=1)
        steps = np.diff(path, axis=0)
        steps /= np.linalg.norm(steps, axis=1, keepdims=True) + 1e-9
        tangents = np.vstack([steps[:1], (steps[1:] + steps[:-1]) / 2, steps[-1:]])
        normals = tangents[:, ::-1] * (-1, 1) * half_widths
        gains = 1 + gloss * np.array([-0.55, -0.25, 0, 0.3, 0.5])
        for width, gain, specular in zip(widths, gains, [0, 0, 0, 0.2, 1], strict=True):
            axis = path + normals * highlight_offset * (1 - width)
            outline = np.vstack([axis - normals * width, (axis + normals * width)[::-1]])
            polygon = [to_fixed_point(origin + outline @ to_pixels)]
            shade = (colour * gain + 255 * specular * glare * gloss).clip(0, 255)
            fill = (np.append(shade, 255) * opacity).tolist()
            cv2.fillPoly(rgba, polygon, fill, cv2.LINE_AA, SUBPIXEL_BITS)
            if width == 1:
                cv2.fillPoly(mask, polygon, [1], cv2.LINE_8, SUBPIXEL_BITS)
    return rgba, mask


def render_curves(scene: Scene, curves: np.ndarray, width_px: float = 1) -> np.ndarray:
    """Return the uint8 alpha of polylines of shape (curve, point, 2), in pixels."""
    alpha, thickness = np.zeros_like(scene.labels), max(round(width_px), 1)
    points = list(to_fixed_point(curves))
    return cv2.polylines(alpha, points, False, [255], thickness, cv2.LINE_AA, SUBPIXEL_BITS)


def composite(rgb: np.ndarray, premultiplied: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return cv2.add(cv2.multiply(rgb, cv2.merge([255 - alpha] * 3), scale=1 / 255), premultiplied)


def blend_images(under: np.ndarray, over: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return cv2.blendLinear(over, under, alpha, 1 - alpha)


def find_box(mask: np.ndarray, margin: int = 0) -> tuple[slice, slice]:
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    rows = slice(max(top - margin, 0), top + height + margin)
    return rows, slice(max(left - margin, 0), left + width + margin)


def generate_noise(rng: Generator, shape: tuple[int, ...], cell_count: int) -> np.ndarray:
    """Smooth noise with a standard deviation near 1."""
    coarse = rng.standard_normal((cell_count, cell_count), np.float32)
    return cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def sample_colour(rng: Generator, palette: tuple[tuple[int, int, int], ...]) -> np.ndarray:
    gains = np.exp(rng.normal(0, 0.08, 3) + rng.normal(0, 0.18))
    return np.asarray(palette[rng.integers(len(palette))] * gains)


def sample_steel(rng: Generator) -> np.ndarray:
    return np.asarray(np.exp(rng.uniform(3.3, 5.3)) * rng.uniform(0.93, 1.07, 3))


def create_rotation(degrees: float) -> np.ndarray:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]])


def get_directions(degrees: ArrayLike) -> np.ndarray:
    """Unit vectors, on a new last axis."""
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=-1)


def to_fixed_point(points: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.round(points * 2**SUBPIXEL_BITS), np.int32)
