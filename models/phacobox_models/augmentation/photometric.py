"""Changes of colour, illumination and camera response."""

from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from phacobox.constants import CLASS_INDEX
from phacobox.simulator.renderer import BACKGROUND_LABEL
from phacobox_models.augmentation.instrument_shapes import PLASTICS
from phacobox_models.augmentation.scene import (
    Scene,
    blend_images,
    find_box,
    generate_noise,
    sample_colour,
    sample_steel,
)
from phacobox_models.dataset import IGNORED

SLEEVED = [CLASS_INDEX[name] for name in ("phaco", "irrigation_aspiration")]
NEUTRAL_SCLERA = np.array([190, 170, 160])
# Below these gains an instrument is labelled background and IGNORED. Keeping its label in the dark
# would teach the network to predict instruments where nothing is visible.
INVISIBLE_GAIN, DIM_GAIN = 0.07, 0.16


def estimate_illuminant(rgb: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Channel gains of the background, relative to NEUTRAL_SCLERA."""
    background = (labels[::8, ::8] == BACKGROUND_LABEL).view(np.uint8)
    return np.asarray(np.add(cv2.mean(rgb[::8, ::8], background)[:3], 20) / NEUTRAL_SCLERA)


def neutralise_white_balance(rng: Generator, scene: Scene) -> None:
    gains = estimate_illuminant(scene.rgb, scene.labels) ** -rng.uniform(0.5, 1.15)
    scene.rgb = cv2.transform(scene.rgb, np.diag(gains / max(gains.mean(), 1) ** 0.5))


def recolour_region(
    rng: Generator,
    scene: Scene,
    region: np.ndarray,
    colour: np.ndarray,
    alpha: np.ndarray | None = None,
) -> None:
    """Move the mean of `region` to `colour`, keeping its texture."""
    box = find_box(region, 8)
    rgb, region = scene.rgb[box], region[box]
    alpha = cv2.blur(region.astype(np.float32), (3, 3)) if alpha is None else alpha[box]
    mean = np.array(cv2.mean(rgb, region.view(np.uint8))[:3])
    contrast = min(rng.uniform(0.6, 1.7) * (colour.mean() + 30) / (mean.mean() + 30), 2.5)
    texture = contrast * (0.3 * np.eye(3) + 0.7 * (colour / colour.mean())[:, None] / 3)
    recoloured = cv2.transform(rgb, np.column_stack([texture, colour - texture @ mean]))
    rgb[:] = blend_images(rgb, recoloured, alpha * np.float32(rng.uniform(0.6, 1)))


def recolour_instruments(rng: Generator, scene: Scene) -> None:
    for label in scene.tips:
        if rng.random() < 0.4:
            has_sleeve = label in SLEEVED and rng.random() < 0.8
            colour = sample_colour(rng, PLASTICS) * 0.8 if has_sleeve else sample_steel(rng)
            recolour_region(rng, scene, scene.labels == label, colour)


def apply_lighting(rng: Generator, scene: Scene, has_spotlight: bool) -> None:
    """Uneven light, optionally confined to a spot with a dim or black surround."""
    distances = scene.compute_distances(rng.uniform(0.88, 1.15, 2), rng.uniform(0, 180))
    noise = generate_noise(rng, distances.shape, int(rng.integers(2, 6)))
    gain = np.exp(rng.uniform(0, 0.22) * noise)[..., None] * np.ones(3, np.float32)
    if has_spotlight:
        distances += 0.2 * generate_noise(rng, distances.shape, 2)
        lit = 1 / (1 + np.clip(distances / rng.uniform(1.4, 2.7), 0, 3) ** rng.uniform(4, 30))
        ambient = rng.uniform(0, 0.65) ** 2 * rng.uniform(0.7, 1.2, 3)
        gain *= ambient + lit[..., None] * (rng.uniform(0.9, 1.25) - ambient)
        brightness, instruments = scene.upsample(gain[..., 1]), scene.instrument_mask
        scene.labels[instruments & (brightness < DIM_GAIN)] = IGNORED
        scene.labels[instruments & (brightness < INVISIBLE_GAIN)] = BACKGROUND_LABEL
    scene.rgb = cv2.multiply(scene.rgb, scene.upsample(gain), dtype=cv2.CV_8U)


def add_glints(rng: Generator, scene: Scene) -> None:
    """Specular reflections and air bubbles."""
    for _ in range(rng.integers(1, 8)):
        centre = rng.normal(scene.centre, scene.radius * 0.8).astype(int).tolist()
        axes, thickness = (int(rng.uniform(1, 4.5) ** 2), int(rng.integers(1, 4))), -1
        if rng.random() < 0.2:
            axes, thickness = (int(scene.radius * rng.uniform(0.03, 0.15)),) * 2, 1
        colour, degrees = (250, 250, 255), rng.uniform(0, 180)
        cv2.ellipse(scene.rgb, centre, axes, degrees, 0, 360, colour, thickness, cv2.LINE_AA)


def apply_camera_response(rng: Generator, rgb: np.ndarray, strength: float) -> np.ndarray:
    """White balance, saturation, tone curve, defocus, sharpening, motion blur and noise."""
    saturation = np.exp(rng.normal(0, 0.3 * strength))
    mixing = saturation * np.eye(3) + (1 - saturation) / 3 + rng.normal(0, 0.045 * strength, (3, 3))
    gains = np.exp(rng.normal(0, 0.09 * strength, 3) + rng.normal(0.02, 0.2) * strength)
    rgb = cv2.transform(rgb, gains[:, None] * mixing)
    tones = np.linspace(0, 1, 256) ** np.exp(rng.normal(0, 0.22 * strength))
    tones += rng.normal(0.3, 0.5) * strength * (tones * tones * (3 - 2 * tones) - tones)
    black = rng.uniform(-0.02, 0.08, 3) * strength
    curves = (black + tones[:, None] * (1 - black)).clip(0, 1) * 255
    rgb = cv2.LUT(rgb, curves.astype(np.uint8)[None])
    focus = rng.random()
    if focus < 0.17 * strength:
        rgb = cv2.GaussianBlur(rgb, (0, 0), rng.uniform(0.5, 1.8))
    elif focus < 0.6 * strength:
        amount, blurred = rng.uniform(0.4, 2), cv2.GaussianBlur(rgb, (0, 0), rng.uniform(0.8, 2.2))
        rgb = cv2.addWeighted(rgb, 1 + amount, blurred, -amount, 0)
    elif focus > 0.92:
        kernel, (x, y) = np.zeros((9, 9), np.float32), rng.integers(0, 9, 2).tolist()
        cv2.line(kernel, (x, y), (8 - x, 8 - y), [1])
        rgb = cv2.filter2D(rgb, -1, kernel / kernel.sum())
    if rng.random() < 0.4:
        top, left = rng.integers(0, 128, 2)
        noise = _get_noise_texture()[top : top + rgb.shape[0], left : left + rgb.shape[1]]
        amount = rng.uniform(0.03, 0.25) * strength
        rgb = cv2.addWeighted(rgb, 1, noise, amount, -128 * amount)
    return rgb


def compress_image(rgb: np.ndarray, quality: int) -> np.ndarray:
    _, encoded = cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))


@cache
def _get_noise_texture() -> np.ndarray:
    return np.random.default_rng(0).normal(128, 32, (768, 768, 3)).clip(0, 255).astype(np.uint8)
