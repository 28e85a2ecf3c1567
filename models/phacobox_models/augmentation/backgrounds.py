"""What surrounds the eye and is not an instrument: lids, lashes, drapes, specula and gloves."""

from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from phacobox.constants import LIMBUS
from phacobox.simulator.renderer import BACKGROUND_LABEL
from phacobox_models.augmentation import photometric
from phacobox_models.augmentation.instrument_cutouts import inpaint
from phacobox_models.augmentation.scene import (
    Scene,
    Tube,
    blend_images,
    composite,
    create_rotation,
    generate_noise,
    get_directions,
    render_curves,
    render_tubes,
    sample_colour,
    sample_steel,
)
from phacobox_models.dataset import TrainingExample

TEXTURE_COUNT, TEXTURE_PX = 150, 320
SKINS = ((205, 150, 125), (170, 110, 75), (95, 60, 45), (190, 120, 50))
DRAPES = ((70, 130, 190), (60, 140, 130), (150, 190, 210), (170, 170, 170), (35, 35, 40))
GLOVES = ((225, 215, 190), (200, 200, 205), (160, 120, 80), (110, 150, 200), (110, 150, 120))


def erase_eye(example: TrainingExample) -> np.ndarray:
    """`example` must show no instrument."""
    mask = cv2.dilate((example.labels != BACKGROUND_LABEL).view(np.uint8), np.ones((25, 25)))
    return inpaint(example.rgb, mask, stride=8)


def warp_real_background(
    rng: Generator, scene: Scene, rgb: np.ndarray, eye: tuple[np.ndarray, float]
) -> np.ndarray:
    """Place `rgb`, from `erase_eye`, so that its `eye` lies under the scene's."""
    scale = scene.radius / eye[1] * rng.uniform(0.8, 1.15)
    linear = create_rotation(90 * rng.integers(4) + rng.normal(0, 15)) * scale
    linear *= (1, rng.choice([-1, 1]))
    transform = np.column_stack([linear, scene.centre - linear @ eye[0]])
    return _tile_image(rgb, transform, scene.size)


def generate_drape(rng: Generator, size: tuple[int, int]) -> np.ndarray:
    """Skin or cloth with folds, and the specular streaks of an adhesive drape."""
    linear = create_rotation(rng.uniform(0, 360)) * np.exp(rng.uniform(-0.2, 0.9, 2))
    transform = np.column_stack([linear, rng.uniform(0, TEXTURE_PX, 2)])
    texture = _get_texture(int(rng.integers(TEXTURE_COUNT)))
    texture = _tile_image(texture, transform, size)
    colours = [sample_colour(rng, SKINS + DRAPES) / 128, rng.normal(0, 0.06, 3)]
    return cv2.transform(texture, np.column_stack([*colours, np.full(3, rng.uniform(0, 1))]))


def replace_surround(rng: Generator, scene: Scene, rgb: np.ndarray, keep: np.ndarray) -> None:
    """Show `rgb` where the float mask `keep` is 0. Labelled pixels stay."""
    labelled = cv2.blur((scene.labels != BACKGROUND_LABEL).astype(np.float32), (3, 3))
    scene.rgb = blend_images(rgb, scene.rgb, np.maximum(keep, labelled))


def add_lids(rng: Generator, scene: Scene) -> None:
    """Draw an opening between the lids, with any of a drape, lashes and a speculum."""
    axes, degrees = rng.uniform((1.15, 1.6), (1.8, 2.9)), 90 * rng.integers(2) + rng.normal(0, 20)
    original, labelled = scene.rgb.copy(), (scene.labels != BACKGROUND_LABEL).view(np.uint8)
    if rng.random() < 0.65:
        distances = scene.compute_distances(axes, degrees)
        distances += 0.04 * generate_noise(rng, distances.shape, 7)
        outside = np.clip((distances - 1) * rng.uniform(4, 40), 0, 1) * rng.uniform(0.75, 1)
        drape = generate_drape(rng, scene.size)
        scene.rgb = blend_images(scene.rgb, drape, scene.upsample(outside))
        margin = np.exp(-(((distances - 1) / 0.07) ** 2)) * rng.uniform(0, 200)
        scene.paint((50, 15, 15), scene.upsample(margin).astype(np.uint8))
    to_pixels = (create_rotation(degrees) * axes * scene.radius).T
    if rng.random() < 0.5:
        angles = rng.uniform(-55, 55, count := rng.integers(15, 110)) + 180 * rng.integers(
            2, size=count
        )
        turns = rng.normal(0, 15, (count, 1)) + rng.normal(0, 15) * np.arange(5)
        steps = get_directions(angles[:, None] + turns) * rng.uniform(0.02, 0.1, (count, 1, 1))
        lashes = scene.centre + (get_directions(angles)[:, None] + steps.cumsum(axis=1)) @ to_pixels
        scene.paint(rng.uniform(0, 40, 3), render_curves(scene, lashes))
    if rng.random() < 0.75:
        _add_speculum(rng, scene, axes[0] * scene.radius / scene.px_per_mm, degrees)
    cv2.copyTo(original, labelled, scene.rgb)


def _add_speculum(rng: Generator, scene: Scene, lid_mm: float, degrees: float) -> None:
    """Wire loops or solid blades on both lids, `lid_mm` from the eye's centre."""
    steel, wire, is_solid = sample_steel(rng), rng.uniform(0.3, 0.7), rng.random() < 0.5
    tubes = []
    for side in (-1, 1):
        inner, outer = side * (lid_mm - rng.uniform(0, 1.5)), side * (lid_mm + rng.uniform(2, 6))
        half, arm_x = rng.uniform(4, 7.5), outer + side * rng.uniform(-8, 25)
        arm = [[inner, half, wire], [outer - side, half, wire], [outer, half + 1, wire]]
        tubes.append(Tube([*arm, [outer, half + 5, wire], [arm_x, 60, wire * 1.5]], steel))
        if is_solid:
            width = rng.uniform(0.9, 2.4)
            y = np.array([-1.1, -1, -0.5, 0, 0.5, 1, 1.1]) * half
            x = side * (lid_mm + width * 0.6 - y**2 * rng.uniform(0, 0.035))
            blade = np.column_stack([x, y, np.array([0.6, 1, 1, 1, 1, 1, 0.6]) * width])
            tubes.append(Tube(blade, steel, gloss=rng.uniform(0.3, 1)))
        else:
            prong = [[inner, -half, wire], [outer, -half - rng.normal(0, 1), wire]]
            tubes.append(Tube(prong + [[outer, half, wire]] * rng.integers(2), steel))
    rgba, _ = render_tubes(rng, scene, tubes, scene.centre, degrees)
    rgba = cv2.GaussianBlur(rgba, (0, 0), rng.uniform(0.5, 2))
    gains = photometric.estimate_illuminant(scene.rgb, scene.labels) ** 0.7
    colour = cv2.transform(rgba, np.column_stack([np.diag(gains), np.zeros(3)]))
    sheen = scene.upsample(np.exp(0.4 * generate_noise(rng, (36, 64), int(rng.integers(5, 30)))))
    colour = cv2.multiply(colour, cv2.merge([sheen] * 3), dtype=cv2.CV_8U)
    scene.rgb = composite(scene.rgb, colour, rgba[..., 3])


def add_glove(rng: Generator, scene: Scene) -> None:
    """A defocused finger, which hides any instrument under it."""
    degrees, width = rng.uniform(0, 360), rng.uniform(4, 8)
    stations = [[width * (1 - x), 0, width * y] for x, y in get_directions([12, 35, 60, 90])]
    colour = sample_colour(rng, GLOVES) * photometric.estimate_illuminant(scene.rgb, scene.labels)
    finger = Tube([*stations, [70, 0, width * 1.3]], colour, gloss=0.25)
    origin = scene.centre + get_directions(degrees) * scene.radius * rng.uniform(1.6, 3)
    rgba, mask = render_tubes(rng, scene, [finger], origin, degrees + rng.normal(0, 25))
    rgba = cv2.blur(rgba, (int(rng.integers(2, 8)) * 2 + 1,) * 2)
    scene.rgb = composite(scene.rgb, cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), rgba[..., 3])
    scene.labels[(mask > 0) & (scene.labels > LIMBUS)] = BACKGROUND_LABEL


def _tile_image(rgb: np.ndarray, transform: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """With mirrored borders, this takes a third of the time of linear interpolation."""
    tiled = cv2.warpAffine(rgb, transform, size, None, cv2.INTER_NEAREST, cv2.BORDER_REFLECT)
    return cv2.GaussianBlur(tiled, (3, 3), 0.6)


@cache
def _get_texture(seed: int) -> np.ndarray:
    """Channels: shading around 128, tint and specular highlights."""
    rng, shape = np.random.default_rng(seed), (TEXTURE_PX, TEXTURE_PX)
    stretched = rng.standard_normal((rng.integers(2, 6), rng.integers(4, 22)), np.float32)
    folds = cv2.resize(stretched, shape, interpolation=cv2.INTER_CUBIC)
    folds += rng.uniform(0.1, 0.6) * generate_noise(rng, shape, int(rng.integers(4, 20)))
    creases = np.exp(-np.abs(folds) * rng.uniform(2, 12))
    grain = generate_noise(rng, shape, int(rng.integers(40, 220)))
    shading = rng.uniform(0.05, 0.4) * folds - rng.uniform(0, 1.5) * creases
    shading += rng.uniform(0.01, 0.12) * grain
    glints = np.exp(-np.abs(folds - 0.5) * 14) * (generate_noise(rng, shape, 14) + 0.4 * grain)
    tint = 60 * np.abs(generate_noise(rng, shape, 6))
    return np.dstack([128 * np.exp(shading), tint, 300 * glints]).clip(0, 255).astype(np.uint8)
