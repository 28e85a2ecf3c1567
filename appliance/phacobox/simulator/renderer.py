"""Paints the scenes of a simulated operation, with their true labels."""

from dataclasses import dataclass

import cv2
import numpy as np

from phacobox.constants import CLASS_INDEX, LIMBUS, PUPIL, TYPICAL_LIMBUS_MM
from phacobox.simulator.scenario import SimulatedInstrument, SimulatedScene, get_unit_vector

BACKGROUND_LABEL = (
    255  # in a label picture; other values index CLASSES, and LIMBUS marks the iris ring
)
MARGIN_MM = 2.5  # painted beyond the picture, for the eye to drift into
SUBPIXEL_BITS = 4
OPTIC_RADIUS_MM = 2.9
IRIS_COLOURS = ((96, 62, 36), (70, 44, 30), (92, 116, 134), (104, 112, 72), (128, 100, 56))
STEEL, DARK_STEEL = (176, 180, 186), (74, 76, 84)

# Per class, its parts as (colour, stations); a station is (mm from the tip, mm sideways, half
# width). The last station of a handle lies beyond any picture.
SHAPES: dict[str, list[tuple[tuple[int, int, int], list[tuple[float, float, float]]]]] = {
    "blade": [(STEEL, [(0, 0, 0.03), (1.8, 0, 1.1), (4.5, 0, 1.1), (6, 0, 0.5), (40, 0, 0.6)])],
    "forceps": [
        (DARK_STEEL, [(0, side * 0.15, 0.12), (6, side * 0.6, 0.25), (40, side * 2.4, 0.9)])
        for side in (-1, 1)
    ],
    "second_instrument": [
        (DARK_STEEL, [(0, 0, 0.32), (0.6, 0, 0.32), (0.9, 0.1, 0.16), (3, 0.8, 0.18), (40, 2, 0.4)])
    ],
    "sponge": [((240, 236, 220), [(0, 0, 0.2), (8, 0, 2.6), (8.2, 0, 0.7), (40, 0, 0.7)])],
    "cannula": [(STEEL, [(0, 0, 0.2), (7, 0, 0.2), (40, 9, 0.24)])],
    "phaco": [
        (STEEL, [(0, 0, 0.3), (0.3, 0, 0.42), (1.6, 0, 0.42)]),
        ((70, 110, 190), [(1.3, 0, 0.55), (2, 0, 0.8), (9, 0, 0.85), (40, 0, 2.6)]),
    ],
    "irrigation_aspiration": [
        ((226, 150, 70), [(0, 0, 0.25), (0.3, 0, 0.5), (2.2, 0, 0.65), (40, 0, 0.9)])
    ],
    "lens_injector": [((190, 214, 220), [(0, 0, 0.6), (0.8, 0, 1.0), (5, 0, 1.3), (40, 0, 5)])],
}


@dataclass(frozen=True)
class RenderedFrame:
    rgb: np.ndarray
    labels: np.ndarray
    points: dict[str, np.ndarray]  # the pupil's centre and each tip, in pixels


class EyeRenderer:
    """One patient's eye under the microscope. Another seed is another patient."""

    def __init__(self, seed: int = 0, size: tuple[int, int] = (640, 360)) -> None:
        rng = np.random.default_rng([seed, 1])
        self.size = size
        self.px_per_mm = min(size) * rng.uniform(0.62, 0.72) / TYPICAL_LIMBUS_MM
        margin = round(MARGIN_MM * self.px_per_mm)
        shape = (size[1] + 2 * margin, size[0] + 2 * margin)
        self._centre = (np.array(shape[::-1]) - 1) / 2
        y, x = (np.indices(shape) - self._centre[::-1, None, None]) / self.px_per_mm
        radius, angle = np.hypot(x, y)[..., None], np.arctan2(y, x)[..., None]
        pupil_mm, limbus_mm = rng.uniform(3.3, 4.0), TYPICAL_LIMBUS_MM / 2

        fibres = sum(np.sin(angle * k + rng.uniform(0, 7)) for k in rng.integers(9, 90, 8))
        iris = np.array(IRIS_COLOURS[seed % len(IRIS_COLOURS)]) * (1 + 0.05 * fibres)
        eye = _blend(self._render_sclera(rng, shape, radius), iris, (limbus_mm - radius) / 0.5)
        reflex = np.array([214, 74, 34]) * (1 - 0.25 * (radius / pupil_mm) ** 2)
        cataract = np.array([150, 96, 58]) * (1 + 0.09 * _generate_noise(rng, shape, 22))
        in_pupil = (pupil_mm - radius) / 0.08
        glint = (0.25 - np.hypot(x - 0.9, y + 1.1)[..., None]) / 0.1
        optic_edge = np.exp(-(((radius - OPTIC_RADIUS_MM) / 0.12) ** 2))
        iol = reflex * (1 - 0.3 * optic_edge - 0.1 * (radius < OPTIC_RADIUS_MM))
        self._clear, self._cloudy, self._with_iol = (
            _blend(_blend(eye, lens, in_pupil), np.full(3, 255), glint)
            .clip(0, 255)
            .astype(np.uint8)
            for lens in (reflex, cataract, iol)
        )
        rings = np.select(
            [radius < pupil_mm, radius < limbus_mm], [PUPIL, LIMBUS], BACKGROUND_LABEL
        )
        self._labels = rings[..., 0].astype(np.uint8)

    def render(self, scene: SimulatedScene) -> RenderedFrame:
        centre = (np.array(self.size) - 1) / 2 + scene.drift_mm * self.px_per_mm
        shift = np.column_stack([np.eye(2), centre - self._centre])
        clear, opacity = self._with_iol if scene.has_iol else self._clear, scene.cataract_fraction
        eye = cv2.addWeighted(self._cloudy, opacity, clear, 1 - opacity, 0)
        rgb = cv2.warpAffine(eye, shift, self.size, borderMode=cv2.BORDER_REPLICATE)
        labels = cv2.warpAffine(
            self._labels, shift, self.size, flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE
        )
        points = {"pupil": centre}
        for tool in scene.tools:
            points[tool.name] = centre + tool.tip_mm * self.px_per_mm
            self._draw_instrument(tool, points[tool.name], rgb, labels)
        return RenderedFrame(rgb, labels, points)

    def _draw_instrument(
        self, tool: SimulatedInstrument, tip: np.ndarray, rgb: np.ndarray, labels: np.ndarray
    ) -> None:
        axes = (
            np.array([get_unit_vector(tool.handle_deg), get_unit_vector(tool.handle_deg + 90)])
            * self.px_per_mm
        )
        for colour, stations in SHAPES[tool.name]:
            along, sideways, half_width = np.array(stations).T
            # Narrower, brighter layers make the part look round.
            for fraction, brightness in ((1.0, 0.6), (0.7, 0.95), (0.25, 1.3)):
                left = np.column_stack([along, sideways - half_width * fraction])
                right = np.column_stack([along, sideways + half_width * fraction])
                corners = tip + np.vstack([left, right[::-1]]) @ axes
                polygon = [np.round(corners * 2**SUBPIXEL_BITS).astype(np.int32)]
                shade = [min(255.0, channel * brightness) for channel in colour]
                cv2.fillPoly(rgb, polygon, shade, cv2.LINE_AA, SUBPIXEL_BITS)
                cv2.fillPoly(labels, polygon, [CLASS_INDEX[tool.name]], cv2.LINE_8, SUBPIXEL_BITS)

    def _render_sclera(
        self, rng: np.random.Generator, shape: tuple[int, int], radius: np.ndarray
    ) -> np.ndarray:
        white = np.array([224, 200, 182]) * (1 + 0.03 * _generate_noise(rng, shape, 9))
        sclera = white.clip(0, 255).astype(np.uint8)
        thickness = max(1, round(self.px_per_mm / 22))
        for bearing in rng.uniform(0, 360, 46):
            headings = np.radians(bearing + np.cumsum(rng.normal(0, 22, 14)))
            strides = 0.5 * np.column_stack([np.cos(headings), np.sin(headings)])
            path_mm = get_unit_vector(bearing) * rng.uniform(6, 9) + np.cumsum(strides, axis=0)
            path = (self._centre + path_mm * self.px_per_mm).astype(np.int32)
            cv2.polylines(sclera, [path], False, (196, 104, 92), thickness, cv2.LINE_AA)
        return np.asarray(
            cv2.GaussianBlur(sclera, (0, 0), thickness * 0.7) / (1 + (radius / 17) ** 4)
        )


def _generate_noise(rng: np.random.Generator, shape: tuple[int, int], cells: int) -> np.ndarray:
    coarse = rng.normal(size=(cells, cells * shape[1] // shape[0] + 1))
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)[..., None]


def _blend(outside: np.ndarray, inside: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Fade from one layer to the other while `depth` passes from -0.5 to 0.5."""
    return np.asarray(outside + (inside - outside) * np.clip(depth + 0.5, 0, 1))
