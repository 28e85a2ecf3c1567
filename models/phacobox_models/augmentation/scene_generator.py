"""Composes unlimited training scenes from a few hundred labelled frames."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
from numpy.random import Generator

from phacobox.constants import ANATOMY, CLASSES, LIMBUS
from phacobox.simulator.renderer import BACKGROUND_LABEL
from phacobox.util.geometry import Size
from phacobox_models.augmentation import anatomy, backgrounds, overlays, photometric
from phacobox_models.augmentation.instrument_cutouts import (
    InstrumentCutout,
    erase_instruments,
    extract_cutouts,
)
from phacobox_models.augmentation.instruments import InstrumentSampler
from phacobox_models.augmentation.scene import Scene, composite, create_rotation, generate_noise
from phacobox_models.dataset import SIMULATED, STORED_SCALE, UNKNOWN_STATE, TrainingExample

NO_EYE_FRACTION = 0.03
RESTYLED_RADII_PX = (42, 90, 185)  # Minimum, mode and maximum of the limbus radius.
LENS_STATE_WEIGHTS = {anatomy.EMPTY: 3.0}
ANATOMY_EFFECTS = (
    (0.2, anatomy.add_iol),
    (0.1, anatomy.add_capsule_marks),
    (0.12, anatomy.constrict_pupil),
    (0.04, anatomy.add_pupil_peak),
    (0.15, anatomy.add_scleral_marks),
    (0.04, anatomy.add_iris_hooks),
)


class SceneGenerator:
    """`restyled_fraction` of the scenes imitate other theatres; the rest stay near their source.

    In `replaced_fraction` of the real frames, the instruments are erased and others added.
    """

    def __init__(
        self,
        examples: list[TrainingExample],
        restyled_fraction: float = 0.65,
        simulated_fraction: float = 0.05,
        replaced_fraction: float = 0.35,
    ) -> None:
        self._examples = examples
        self._restyled_fraction, self._replaced_fraction = restyled_fraction, replaced_fraction
        real = [example for example in examples if example.surgery != SIMULATED]
        present = {label for example in real for label in example.tips}
        self.absent_classes = tuple(sorted(set(range(len(ANATOMY), len(CLASSES))) - present))
        with ThreadPoolExecutor() as pool:
            self._cutouts = list(pool.map(extract_cutouts, examples))
            self._erased = list(pool.map(erase_instruments, real))
            self._surrounds = list(pool.map(backgrounds.erase_eye, self._erased))
        cutouts = [cutout for of_frame in self._cutouts for cutout in of_frame]
        self._instruments = InstrumentSampler([c for c in cutouts if c.source.surgery != SIMULATED])
        self._probabilities = _weigh_examples(examples, self._cutouts, simulated_fraction)
        # Prefer little inpainting; whole eyes for instruments, and small eyes for surrounds.
        radii = np.array([example.eye[1] for example in self._erased])
        areas = np.array([np.count_nonzero(example.labels <= LIMBUS) for example in self._erased])
        weights = _weigh_examples(self._erased, [[]] * len(real), 0)
        weights /= [1 + np.isin(e.labels, list(e.tips)).mean() * 60 for e in real]
        self._erased_probabilities = _normalise(weights * (0.2 + areas / (np.pi * radii**2)) ** 3)
        self._surround_probabilities = _normalise(weights / radii**2)

    def generate_scene(self, rng: Generator, size: Size) -> Scene:
        has_eye = rng.random() > NO_EYE_FRACTION
        is_restyled = not has_eye or rng.random() < self._restyled_fraction
        scene = self._compose(rng, size, is_restyled) if has_eye else self._omit_eye(rng, size)
        photometric.apply_lighting(rng, scene, is_restyled and rng.random() < 0.45)
        scene.rgb = photometric.apply_camera_response(rng, scene.rgb, 1 if is_restyled else 0.5)
        if is_restyled and rng.random() < 0.08:
            overlays.add_bars(rng, scene)
        if is_restyled and rng.random() < 0.4:
            overlays.add_graphics(rng, scene, self._sample_surround(rng, scene))
        if rng.random() < 0.3:
            scene.rgb = photometric.compress_image(scene.rgb, int(rng.integers(20, 90)))
        return scene

    def _omit_eye(self, rng: Generator, size: Size) -> Scene:
        labels = np.full(size[::-1], BACKGROUND_LABEL, np.uint8)
        centre, radius = np.array(size) / 2, rng.uniform(40, 120)
        scene = Scene(np.dstack([labels] * 3), labels, {}, UNKNOWN_STATE, centre, radius)
        scene.rgb = overlays.generate_test_pattern(rng, self._sample_surround(rng, scene))
        return scene

    def _compose(self, rng: Generator, size: Size, is_restyled: bool) -> Scene:
        index = rng.choice(len(self._examples), p=self._probabilities)
        source, cutouts = self._examples[index], self._cutouts[index]
        is_real = source.surgery != SIMULATED
        if is_real and rng.random() < self._replaced_fraction:
            source = self._erased[rng.choice(len(self._erased), p=self._erased_probabilities)]
            cutouts = []
        scene = self._place(rng, source, cutouts, size, is_restyled)
        if is_restyled:
            if rng.random() < 0.7:
                photometric.neutralise_white_balance(rng, scene)
            anatomy.recolour_eye(rng, scene)
            photometric.recolour_instruments(rng, scene)
            if rng.random() < 0.45:
                backgrounds.add_lids(rng, scene)
        for probability, apply_effect in ANATOMY_EFFECTS:
            if rng.random() < probability:
                apply_effect(rng, scene)
        if is_real and self._replaced_fraction:
            if not scene.tips and rng.random() < 0.75:
                self._instruments.add_main_instrument(rng, scene)
            self._instruments.add_companion(rng, scene)
        if is_restyled and rng.random() < 0.15:
            backgrounds.add_glove(rng, scene)
        if rng.random() < 0.4:
            photometric.add_glints(rng, scene)
        if rng.random() < 0.4:
            apply_elastic_warp(rng, scene)
        return scene

    def _place(
        self,
        rng: Generator,
        source: TrainingExample,
        cutouts: list[InstrumentCutout],
        size: Size,
        is_restyled: bool,
    ) -> Scene:
        """Warp `source` into a scene, and fill what it does not cover with another surround."""
        transform = _sample_transform(rng, source, size, is_restyled)
        linear, shift = transform[:, :2], transform[:, 2]
        scale = float(np.sqrt(abs(np.linalg.det(linear))))
        rgb = overlays.blur_readout(source) if rng.random() < 0.5 else source.rgb
        rgb = rgb if scale > 0.6 else cv2.GaussianBlur(rgb, (3, 3), 0.36 / scale)
        scene = Scene(
            cv2.warpAffine(rgb, transform, size, borderMode=cv2.BORDER_REPLICATE),
            cv2.warpAffine(
                source.labels,
                transform,
                size,
                None,
                cv2.INTER_NEAREST,
                borderValue=[BACKGROUND_LABEL],
            ),
            {label: linear @ tip + shift for label, tip in source.tips.items()},
            source.lens_state,
            linear @ source.eye[0] + shift,
            source.eye[1] * scale,
        )
        covered = cv2.warpAffine(np.ones_like(source.labels), transform, size)
        keep = 2 * cv2.blur(covered.astype(np.float32), (int(rng.integers(3, 40)),) * 2) - 1
        if is_restyled and rng.random() < 0.4:
            fade = (rng.uniform(1.3, 2) - scene.compute_distances()) * rng.uniform(2, 5)
            keep = np.minimum(keep, scene.upsample(fade))
        if keep.min() < 0.99:
            surround = self._sample_surround(rng, scene)
            backgrounds.replace_surround(rng, scene, surround, keep.clip(0, 1))
        uncovered = cv2.dilate(1 - covered, np.ones((3, 3)))
        for cutout in cutouts if uncovered.any() else ():
            rgba = cv2.warpAffine(cutout.rgba, transform @ cutout.to_source, size)
            rgba = cv2.copyTo(cv2.GaussianBlur(rgba, (3, 3), 0.7), uncovered)
            scene.rgb = composite(scene.rgb, cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), rgba[..., 3])
            scene.labels[rgba[..., 3] > 127] = cutout.label
        return scene

    def _sample_surround(self, rng: Generator, scene: Scene) -> np.ndarray:
        if not self._erased or rng.random() < 0.12:
            return backgrounds.generate_drape(rng, scene.size)
        index = rng.choice(len(self._erased), p=self._surround_probabilities)
        source = self._erased[index]
        rgb = backgrounds.warp_real_background(rng, scene, self._surrounds[index], source.eye)
        own, other = (photometric.estimate_illuminant(x.rgb, x.labels) for x in (scene, source))
        return cv2.transform(rgb, np.diag((own / other) ** rng.uniform(0.6, 1)))


def apply_elastic_warp(rng: Generator, scene: Scene) -> None:
    height, width = shape = scene.labels.shape
    cell_count = int(rng.integers(3, 8))
    amplitude = np.float32(rng.uniform(0.03, 0.09) * height / cell_count)
    flow_x, flow_y = (amplitude * generate_noise(rng, shape, cell_count) for _ in "xy")
    y, x = np.arange(height, dtype=np.float32)[:, None], np.arange(width, dtype=np.float32)
    scene.rgb, scene.labels = (
        cv2.remap(image, x + flow_x, y + flow_y, interpolation, borderMode=cv2.BORDER_REPLICATE)
        for image, interpolation in (
            (scene.rgb, cv2.INTER_LINEAR),
            (scene.labels, cv2.INTER_NEAREST),
        )
    )
    for label, tip in scene.tips.items():
        for _ in range(4):  # Invert the flow by fixed-point iteration.
            column, row = scene.tips[label].round().clip(0, (width - 1, height - 1)).astype(int)
            scene.tips[label] = tip - (flow_x[row, column], flow_y[row, column])


def _sample_transform(
    rng: Generator, source: TrainingExample, size: Size, is_restyled: bool
) -> np.ndarray:
    centre, radius = source.eye
    scale = np.exp(rng.uniform(-0.22, 0.22)) / STORED_SCALE
    if is_restyled:
        scale = min(np.exp(rng.triangular(*np.log(RESTYLED_RADII_PX))) / radius, 1.7)
    degrees = rng.uniform(0, 360) if rng.random() < (0.6 if is_restyled else 0.1) else 0
    linear = create_rotation(degrees + rng.normal(0, 10)) * scale * np.exp(rng.normal(0, 0.05, 2))
    linear *= (rng.choice([-1, 1]), 1)
    shift = size * rng.normal(0.5, 0.11, 2) - linear @ np.mean([centre, *source.tips.values()], 0)
    if not is_restyled and rng.random() < 0.7:  # Keep the scene covered by the source if possible.
        half_size = np.array(source.labels.shape[::-1]) / 2
        slack = np.maximum(np.abs(linear).max(axis=1) * half_size - np.divide(size, 2), 0)
        centred = np.divide(size, 2) - linear @ half_size
        shift = np.clip(shift, centred - slack, centred + slack)
    return np.column_stack([linear, shift])


def _weigh_examples(
    examples: list[TrainingExample],
    cutouts: list[list[InstrumentCutout]],
    simulated_fraction: float,
) -> np.ndarray:
    """Sampling probabilities that favour rare instruments, lens states and small surgeries."""
    is_simulated = np.array([example.surgery == SIMULATED for example in examples], bool)
    counts = Counter(c.source_class for i in np.flatnonzero(~is_simulated) for c in cutouts[i])
    surgeries = Counter(example.surgery for example in examples)
    weights = np.array([
        max((max(counts[cutout.source_class], 30) ** -0.5 for cutout in of_frame), default=0.08)
        * max(surgeries[example.surgery], 4) ** -0.35
        * LENS_STATE_WEIGHTS.get(example.lens_state, 1) * example.weight
        for example, of_frame in zip(examples, cutouts, strict=True)
    ])  # fmt: skip
    for group, fraction in (
        (is_simulated, simulated_fraction),
        (~is_simulated, 1 - simulated_fraction),
    ):
        weights[group] = fraction * _normalise(weights[group])
    return _normalise(weights)


def _normalise(weights: np.ndarray) -> np.ndarray:
    return np.asarray(weights / weights.sum())
