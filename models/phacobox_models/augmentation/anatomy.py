"""Variations of the eye that the labelled surgeries lack or rarely show."""

import cv2
import numpy as np
from numpy.random import Generator

from phacobox.constants import LENS_STATES, LIMBUS, PUPIL
from phacobox.simulator.renderer import BACKGROUND_LABEL
from phacobox_models.augmentation.photometric import recolour_region
from phacobox_models.augmentation.scene import (
    Scene,
    find_box,
    generate_noise,
    get_directions,
    render_curves,
    sample_colour,
)

CATARACT, EMPTY, IOL = range(len(LENS_STATES))
IRISES = ((60, 38, 26), (36, 26, 22), (120, 84, 48), (110, 136, 156), (150, 152, 115))
REFLEXES = ((244, 92, 38), (190, 50, 36), (245, 175, 100), (24, 22, 26), (80, 48, 40))
DENSE_CATARACTS = ((214, 214, 204), (124, 116, 92), (150, 160, 150), (140, 100, 40))
TRYPAN_BLUE = ((50, 76, 150), (60, 110, 170), (40, 50, 100))


def recolour_eye(rng: Generator, scene: Scene) -> None:
    if rng.random() < 0.55:
        iris = scene.labels == LIMBUS
        eye = (scene.labels != BACKGROUND_LABEL).astype(np.float32)
        alpha = cv2.blur(eye, (int(rng.integers(3, 22)),) * 2)
        alpha *= cv2.blur((iris | (eye == 0)).astype(np.float32), (3, 3))
        alpha *= cv2.dilate(iris.view(np.uint8), np.ones((15, 15)))
        recolour_region(rng, scene, iris, sample_colour(rng, IRISES), alpha)
    if rng.random() < 0.5:
        palette = REFLEXES + (DENSE_CATARACTS + TRYPAN_BLUE[:2]) * (scene.lens_state == CATARACT)
        recolour_region(rng, scene, scene.labels == PUPIL, sample_colour(rng, palette))


def constrict_pupil(rng: Generator, scene: Scene) -> None:
    """Stretch the iris inwards over the lens."""
    box, (centre, radius) = find_box(scene.labels <= LIMBUS), _locate_pupil(scene)
    if not 12 < radius < 0.9 * scene.radius:
        return
    y, x = np.mgrid[box].astype(np.float32) - centre[::-1, None, None].astype(np.float32)
    distance, target = np.hypot(x, y) + 1e-3, radius * rng.uniform(0.3, 0.85)
    knots = [0, target - 1, target, scene.radius, 9999], [0, 0, radius + 2, scene.radius, 9999]
    scale = np.interp(distance, *knots) / distance
    maps = [(axis * scale + centre[i]).astype(np.float32) for i, axis in enumerate((x, y))]
    iris = cv2.remap(scene.rgb, maps[0], maps[1], cv2.INTER_LINEAR)
    source_labels = cv2.remap(scene.labels, maps[0], maps[1], cv2.INTER_NEAREST)
    iris[source_labels != LIMBUS] = cv2.mean(scene.rgb, (scene.labels == LIMBUS).view(np.uint8))[:3]
    fibres = np.interp(np.arctan2(y, x), np.linspace(-np.pi, np.pi, 150), rng.normal(1, 0.06, 150))
    covered = (scene.labels[box] <= LIMBUS) & (distance > target) & (distance < scene.radius * 0.9)
    scene.rgb[box][covered] = (iris[covered] * fibres[covered, None]).clip(0, 255)
    scene.labels[box][covered] = LIMBUS


def add_pupil_peak(rng: Generator, scene: Scene) -> None:
    """Pull the pupil's edge to a point, as vitreous does."""
    box, (centre, radius) = find_box(scene.labels <= LIMBUS), _locate_pupil(scene)
    if radius < 15:
        return
    direction = get_directions(rng.uniform(0, 360))
    pixels = np.mgrid[box][::-1].transpose(1, 2, 0)
    offsets = pixels - centre - direction * radius
    along, across = offsets @ direction, offsets @ (direction[::-1] * (1, -1))
    falloff = np.abs(across) / rng.uniform(0.2, 0.45) + np.maximum(-along, 0) / 0.6
    pull = radius * rng.uniform(0.15, 0.45) * np.exp(-falloff / radius)
    x, y = np.moveaxis(pixels - pull[..., None] * direction, 2, 0).astype(np.float32)
    labels = cv2.remap(scene.labels, x, y, cv2.INTER_NEAREST, borderValue=[BACKGROUND_LABEL])
    moved = (scene.labels[box] <= LIMBUS) & (labels <= LIMBUS)
    scene.rgb[box][moved] = cv2.remap(scene.rgb, x, y, cv2.INTER_LINEAR)[moved]
    scene.labels[box][moved] = labels[moved]


def add_capsule_marks(rng: Generator, scene: Scene) -> None:
    """A stained capsule with its opening, or a tear."""
    centre, radius = _locate_pupil(scene)
    if rng.random() < 0.5:
        ends = centre + radius * (
            rng.normal(0, 0.3, (2, 2)) + get_directions(rng.uniform(0, 360)) * [[-0.7], [0.7]]
        )
        alpha, colour = render_curves(scene, ends[None]), np.full(3, rng.choice([10, 240]))
    else:
        distances = scene.compute_distances()
        distances += 0.015 * generate_noise(rng, distances.shape, 8)
        alpha = (scene.upsample(distances) > rng.uniform(0.4, 0.52)).view(np.uint8) * 200
        colour = sample_colour(rng, TRYPAN_BLUE)
    _paint_on(scene, PUPIL, colour, alpha, rng.uniform(0.3, 0.9))


def add_iol(rng: Generator, scene: Scene) -> None:
    """Draw the edge of an optic, its haptics and its reflection in an empty capsule."""
    pupil_centre, pupil_radius = _locate_pupil(scene)
    radius = scene.radius * rng.uniform(0.5, 0.6)
    if scene.lens_state != EMPTY or pupil_radius < radius * 1.05:
        return
    centre, phase = pupil_centre + rng.normal(0, 0.05 * scene.radius, 2), rng.uniform(0, 180)
    optic = centre + radius * get_directions(np.linspace(0, 360, 50))
    sweep, turn = np.linspace(0, 1, 12)[:, None], rng.choice([-1, 1]) * rng.uniform(40, 90)
    haptics = [
        centre + radius * (1 + 0.6 * sweep**0.7) * get_directions(start + turn * sweep[:, 0] ** 2)
        for start in phase + np.array([0, 20, 180, 200])
    ]
    width_px = scene.px_per_mm * rng.uniform(0.06, 0.2)
    alpha = render_curves(scene, optic[None], width_px) | render_curves(scene, np.array(haptics))
    colour = np.full(3, 10 if rng.random() < 0.7 else 235)
    _paint_on(scene, PUPIL, colour, cv2.blur(alpha, (2, 2)), rng.uniform(0.35, 0.85))
    disc = cv2.blur(render_curves(scene, np.array([[centre, centre]]), 2 * radius), (3, 3))
    _paint_on(scene, PUPIL, np.full(3, rng.choice([20, 200])), disc, rng.uniform(0, 0.2))
    spot = centre + rng.normal(0, 0.25 * radius, 2) + rng.normal(0, 2, (1, 2, 2))
    reflection = cv2.blur(render_curves(scene, spot, radius * rng.uniform(0.06, 0.25)), (3, 3))
    _paint_on(scene, PUPIL, np.array([255, 245, 225]), reflection, rng.uniform(0, 0.9))
    scene.lens_state = IOL


def add_scleral_marks(rng: Generator, scene: Scene) -> None:
    """Prolapsed iris, a haemorrhage or ink beside the limbus."""
    position = scene.centre + get_directions(rng.uniform(0, 360)) * scene.radius * rng.uniform(
        1, 1.3
    )
    stroke = position + rng.normal(0, 0.06 * scene.radius, (1, 4, 2)).cumsum(axis=1)
    alpha = render_curves(scene, stroke, scene.radius * rng.uniform(0.06, 0.4))
    colour = sample_colour(rng, ((90, 40, 25), (90, 40, 25), (150, 20, 25), (50, 25, 80)))
    alpha = cv2.blur(alpha, (int(rng.integers(1, 6)),) * 2)
    _paint_on(scene, BACKGROUND_LABEL, colour, alpha, rng.uniform(0.6, 1))


def add_iris_hooks(rng: Generator, scene: Scene) -> None:
    """Four or five nylon hooks with their stoppers. They stay in place, so they are background."""
    count, (_, radius) = rng.integers(4, 6), _locate_pupil(scene)
    angles = rng.uniform(0, 90) + np.arange(count) * 360 / count + rng.normal(0, 8, count)
    roots, directions = get_directions(angles), get_directions(angles + rng.normal(0, 12, count))
    lengths = np.array([[0], [scene.radius * 1.1 - radius], [scene.radius * rng.uniform(0.9, 1.5)]])
    hooks = scene.centre + roots[:, None] * radius + directions[:, None] * lengths
    uncovered = ~scene.instrument_mask
    stoppers = render_curves(scene, hooks[:, [1, 1]], scene.px_per_mm * rng.uniform(0.6, 1.1))
    scene.paint(rng.uniform(150, 230) * np.ones(3), stoppers // 2 * uncovered)
    colour = sample_colour(rng, ((30, 50, 130), (25, 25, 45)))
    scene.paint(colour, render_curves(scene, hooks, scene.px_per_mm * 0.1) * uncovered)


def _locate_pupil(scene: Scene) -> tuple[np.ndarray, float]:
    left, top, width, height = cv2.boundingRect((scene.labels == PUPIL).view(np.uint8))
    return np.array([left + width / 2, top + height / 2]), max(width, height) / 2


def _paint_on(
    scene: Scene, label: int, colour: np.ndarray, alpha: np.ndarray, opacity: float
) -> None:
    scene.paint(colour, cv2.convertScaleAbs(alpha * (scene.labels == label), alpha=opacity))
