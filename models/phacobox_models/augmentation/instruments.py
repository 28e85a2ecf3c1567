"""Adds real or synthetic instruments to a scene, in combinations that occur in surgery."""

from collections import Counter, defaultdict

import cv2
import numpy as np
from numpy.random import Generator

from phacobox.constants import CLASS_INDEX, CLASSES, INSTRUMENTS, LENS_STATES
from phacobox_models.augmentation import photometric
from phacobox_models.augmentation.instrument_cutouts import InstrumentCutout
from phacobox_models.augmentation.instrument_shapes import SHAPES
from phacobox_models.augmentation.scene import (
    Scene,
    composite,
    create_rotation,
    find_box,
    generate_noise,
    get_directions,
    render_tubes,
)
from phacobox_models.dataset import UNKNOWN_STATE, find_entry_point

SYNTHETIC_PROBABILITY = 0.55
# Relative frequency of the main instrument, in the order of INSTRUMENTS, per lens state.
FREQUENCIES = {
    "cataract": (2, 3, 0.1, 0.4, 2.5, 6, 0.1, 0.2),
    "empty": (0.3, 0.3, 0.2, 0.3, 2, 0.3, 7, 2.5),
    "iol": (0.1, 0.5, 1, 0.6, 3, 0.1, 5, 1),
}
# Per instrument: the probability of a second one, and its possible classes.
COMPANIONS = {
    "blade": (0.4, ("forceps", "forceps", "sponge")),
    "forceps": (0.25, ("blade", "cannula", "forceps", "lens_injector")),
    "second_instrument": (0.3, ("phaco", "lens_injector")),
    "sponge": (0.3, ("cannula", "blade")),
    "cannula": (0.15, ("forceps", "forceps", "sponge")),
    "phaco": (0.75, ("second_instrument",)),
    "irrigation_aspiration": (0.3, ("irrigation_aspiration",) * 3 + ("second_instrument",)),
    "lens_injector": (0.45, ("forceps", "second_instrument")),
}


class InstrumentSampler:
    def __init__(self, cutouts: list[InstrumentCutout]) -> None:
        self._cutouts: dict[int, list[InstrumentCutout]] = defaultdict(list)
        for cutout in cutouts:
            if cutout.rgba[:, -1, 3].any():  # Otherwise its shaft would end inside the scene.
                self._cutouts[cutout.label].append(cutout)
        counts = Counter(cutout.source_class for cutout in cutouts)
        self._weights = {
            label: np.array([1 / max(counts[cutout.source_class], 30) for cutout in of_class])
            for label, of_class in self._cutouts.items()
        }

    def add_main_instrument(self, rng: Generator, scene: Scene) -> None:
        state = 0 if scene.lens_state == UNKNOWN_STATE else scene.lens_state
        weights = np.array(FREQUENCIES[LENS_STATES[state]])
        name = INSTRUMENTS[rng.choice(len(weights), p=weights / weights.sum())]
        degrees = rng.normal(90, 30) if rng.random() < 0.5 else rng.uniform(0, 360)
        self._add_instrument(rng, scene, name, degrees)

    def add_companion(self, rng: Generator, scene: Scene) -> None:
        """Possibly add a second instrument to a scene that has exactly one."""
        if len(scene.tips) != 1 or not (mask := scene.labels == min(scene.tips)).any():
            return
        probability, names = COMPANIONS[CLASSES[min(scene.tips)]]
        if rng.random() < probability:
            x, y = find_entry_point(mask, scene.centre) - scene.centre
            degrees = np.degrees(np.arctan2(y, x)) + rng.choice([-1, 1]) * rng.uniform(35, 130)
            self._add_instrument(rng, scene, names[rng.integers(len(names))], degrees)

    def _add_instrument(self, rng: Generator, scene: Scene, name: str, degrees: float) -> None:
        """`degrees` is the direction from the eye's centre to the incision."""
        label = donor = CLASS_INDEX[name]
        if name == "irrigation_aspiration" and rng.random() < 0.6:
            donor = CLASS_INDEX[
                "phaco"
            ]  # The two share a sleeve, which no real aspirator has here.
        if donor in self._weights and rng.random() > SYNTHETIC_PROBABILITY:
            weights = self._weights[donor]
            cutout = self._cutouts[donor][rng.choice(len(weights), p=weights / weights.sum())]
            rgba, mask, tip = _place_cutout(rng, scene, cutout, degrees)
        else:
            rgba, mask, tip = _place_synthetic(rng, scene, name, degrees)
        label += len(INSTRUMENTS) * (label in scene.tips)
        if mask.any():
            _composite_instrument(rng, scene, rgba, mask)
            scene.labels[mask > 0], scene.tips[label] = label, tip


def _place_cutout(
    rng: Generator, scene: Scene, cutout: InstrumentCutout, degrees: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    source, source_tip = cutout.source, cutout.source.tips[cutout.label]
    source_centre, source_radius = source.eye
    to_cutout = np.linalg.inv(cutout.to_source)[:2]
    axes = create_rotation(degrees) * (1, rng.choice([-1, 1])) * scene.radius / source_radius
    # The tip keeps its position relative to the eye, so the shaft crosses the limbus where it did.
    tip = scene.centre + axes @ to_cutout[:, :2] @ (source_tip - source_centre)
    tip += rng.normal(0, 0.1 * scene.radius, 2)
    linear = axes * np.exp(rng.normal(0, (0.12, 0.17)))
    transform = np.column_stack([linear, tip - linear @ to_cutout @ [*source_tip, 1]])
    rgba = cv2.warpAffine(cutout.rgba, transform, scene.size)
    illuminants = [photometric.estimate_illuminant(x.rgb, x.labels) for x in (scene, source)]
    gains = (illuminants[0] / illuminants[1]) ** rng.uniform(0.5, 1)
    return cv2.transform(rgba, np.diag([*gains, 1])), (rgba[..., 3] > 127).view(np.uint8), tip


def _place_synthetic(
    rng: Generator, scene: Scene, name: str, degrees: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    build_tubes, depths = SHAPES[name]
    depth = rng.uniform(*depths) if rng.random() < 0.93 else rng.uniform(0.8, 1.5)
    pivot = np.clip(rng.normal(0, 13), -30, 30)  # About the incision.
    offset = get_directions(degrees) + (depth - 1) * get_directions(degrees + pivot)
    tip = scene.centre + scene.radius * offset
    rgba, mask = render_tubes(rng, scene, build_tubes(rng), tip, degrees + pivot)
    gains = photometric.estimate_illuminant(scene.rgb, scene.labels) ** rng.uniform(0.4, 1)
    return cv2.transform(rgba, np.diag([*gains, 1])), mask, tip


def _composite_instrument(rng: Generator, scene: Scene, rgba: np.ndarray, mask: np.ndarray) -> None:
    """Blend `rgba` in with sheen, defocus, a shadow, and the haze of the cornea and incision."""
    distances, box = scene.compute_distances(), find_box(mask, 8)
    inside = np.clip((1 - distances) * 8, 0, 1)
    incision = np.exp(-(((distances - rng.uniform(0.85, 1)) / rng.uniform(0.05, 0.16)) ** 2))
    opacity = (1 - inside * max(rng.uniform(-0.5, 0.55), 0)) * (1 - incision * rng.uniform(0, 0.8))
    sheen = rng.uniform(0.1, 0.5) * generate_noise(rng, distances.shape, int(rng.integers(5, 40)))
    gain = scene.upsample(np.exp(sheen - inside * rng.uniform(-0.1, 0.9)))[box]
    sharp = cv2.multiply(rgba[box], cv2.merge([gain] * 3 + [np.ones_like(gain)]), dtype=cv2.CV_8U)
    sharp = cv2.min(sharp, cv2.merge([sharp[..., 3]] * 4))
    sharp = cv2.GaussianBlur(sharp, (5, 5), rng.uniform(0.4, 1.2))
    blurred = cv2.blur(sharp, (int(rng.integers(1, 5)) * 2 + 1,) * 2)
    defocus = scene.upsample(np.clip((distances - 1) * rng.uniform(0, 0.9), 0, 1))[box]
    opacity = scene.upsample(opacity)[box]
    layer = cv2.blendLinear(blurred, sharp, defocus, 1 - defocus)
    layer = cv2.multiply(layer, cv2.merge([opacity] * 4), dtype=cv2.CV_8U)
    if rng.random() < 0.4:
        shift = np.column_stack([np.eye(2), rng.normal(0, 0.5 * scene.px_per_mm, 2)])
        shadow = cv2.warpAffine(cv2.blur(rgba[..., 3], (7, 7)), shift, scene.size)
        scene.paint(np.zeros(3), cv2.convertScaleAbs(shadow, alpha=rng.uniform(0.1, 0.4)))
    colour = cv2.cvtColor(layer, cv2.COLOR_RGBA2RGB)
    scene.rgb[box] = composite(scene.rgb[box], colour, layer[..., 3])
