"""Graphics in the video signal: captions, logos, read-outs, insets, bars and test patterns."""

import string

import cv2
import numpy as np
from numpy.random import Generator

from phacobox.constants import LIMBUS
from phacobox.simulator.renderer import BACKGROUND_LABEL
from phacobox_models.augmentation.scene import Scene
from phacobox_models.dataset import IGNORED, TrainingExample

CHARACTERS = list(string.ascii_letters + string.digits + "     :/.")
# Where a phaco machine's overlay names its mode and lists its settings, as fractions of the frame.
READOUT_REGIONS = ((0.28, 0.25), (0.12, 0.8))


def blur_readout(example: TrainingExample) -> np.ndarray:
    """Hide the machine's mode, from which the network could read the instrument's class."""
    rgb, (centre, radius) = example.rgb.copy(), example.eye
    mask = (example.labels == BACKGROUND_LABEL).view(np.uint8)
    cv2.circle(mask, centre.astype(int).tolist(), int(1.4 * radius), [0], -1)
    for width, height in np.multiply(READOUT_REGIONS, mask.shape[::-1]).astype(int):
        box = np.s_[:height, :width]
        rgb[box] = cv2.copyTo(cv2.blur(rgb[box], (45, 45)), mask[box], rgb[box].copy())
    return rgb


def add_graphics(rng: Generator, scene: Scene, inset: np.ndarray) -> None:
    """Draw text, panels, gauges and the image `inset` along the edges of the frame."""
    canvas, size = scene.rgb.copy(), np.array(scene.size)
    covered = np.zeros(scene.labels.shape, bool)
    for _ in range(rng.integers(1, 7)):
        extent = (size * rng.uniform((0.04, 0.03), (0.3, 0.25))).astype(int) + 1
        position = rng.random(2)
        position[rng.integers(2)] = abs(rng.integers(2) - rng.uniform(0, 0.08))
        left, top = (position * (size - extent)).astype(int)
        box = np.s_[top : top + extent[1], left : left + extent[0]]
        kind = rng.integers(5)
        if kind == 0:
            _draw_text(rng, canvas, (int(left * 0.7), int(top + extent[1] // 2)), 1.0)
        elif not (scene.labels[box] <= LIMBUS).any():
            if kind == 1:
                canvas[box] = cv2.resize(inset, extent.tolist(), interpolation=cv2.INTER_AREA)
            else:
                canvas[box] = _draw_panel(rng, canvas[box].copy())
            covered[box] = True
    opacity = min(rng.uniform(0.3, 1.6), 1)
    scene.rgb = cv2.addWeighted(canvas, opacity, scene.rgb, 1 - opacity, 0)
    scene.labels[covered & scene.instrument_mask] = IGNORED


def add_bars(rng: Generator, scene: Scene) -> None:
    """Black borders that the capture did not crop."""
    axis = rng.integers(2)
    side = scene.labels.shape[axis]
    thickness = int(side * rng.uniform(0.02, 0.14))
    for image, value in ((scene.rgb, rng.integers(20)), (scene.labels, BACKGROUND_LABEL)):
        image.swapaxes(0, axis)[np.r_[:thickness, side - thickness : side]] = value


def generate_test_pattern(rng: Generator, backdrop: np.ndarray) -> np.ndarray:
    """Colour bars, noise and shapes: what a capture shows between patients."""
    size, kind = backdrop.shape[1::-1], rng.integers(4)
    if kind == 0:
        return backdrop
    cells = (1, rng.integers(1, 9)) if kind == 1 else (int(2 ** rng.uniform(1, 8)),) * 2
    colours = rng.integers(0, rng.integers(20, 256), (*cells, 3), dtype=np.uint8)
    interpolation = cv2.INTER_NEAREST if kind == 1 else cv2.INTER_CUBIC
    rgb = backdrop if kind == 3 else cv2.resize(colours, size, interpolation=interpolation)
    for _ in range(rng.integers(0, 9)):
        corners = (rng.uniform(-0.1, 1.1, (rng.integers(3, 6), 2)) * size).astype(np.int32)
        colour = rng.uniform(0, 255, 3).tolist()
        if rng.random() < 0.35:
            cv2.circle(rgb, corners[0].tolist(), int(rng.integers(8, 110)), colour, -1, cv2.LINE_AA)
        else:
            cv2.fillConvexPoly(rgb, cv2.convexHull(corners), colour, cv2.LINE_AA)
    return rgb


def _draw_panel(rng: Generator, panel: np.ndarray) -> np.ndarray:
    height, width = panel.shape[:2]
    if rng.random() < 0.5:
        panel[:] = rng.uniform(0, 255, 3) * rng.random()
    colour, pitch = _sample_ink(rng), int(rng.integers(10, 26))
    if rng.random() < 0.3:  # A dial or a round logo.
        centre, radius = (width // 2, height // 2), min(width, height) * 2 // 5
        cv2.circle(panel, centre, radius, colour, int(rng.choice([-1, 1, 3])), cv2.LINE_AA)
    for y in range(pitch // 2, height, pitch):
        if rng.random() < 0.5:  # A bar gauge.
            end, thickness = int(width * rng.uniform(0.4, 0.9)), int(rng.uniform(1, pitch * 0.7))
            cv2.line(panel, (pitch // 2, y), (end, y), colour, thickness, cv2.LINE_AA)
        if rng.random() < 0.6:
            _draw_text(rng, panel, (2, y + 4), 0.45)
    return panel


def _draw_text(rng: Generator, rgb: np.ndarray, origin: tuple[int, int], max_scale: float) -> None:
    text = "".join(rng.choice(CHARACTERS, rng.integers(3, 30)))
    font, scale = int(rng.choice([0, 2, 3])), rng.uniform(0.25, max_scale)
    thickness = int(rng.integers(1, int(2 + 2 * scale)))
    cv2.putText(rgb, text, origin, font, scale, _sample_ink(rng), thickness, cv2.LINE_AA)


def _sample_ink(rng: Generator) -> list[float]:
    return [255.0] * 3 if rng.random() < 0.5 else list(rng.uniform(0, 255, 3))
