from dataclasses import replace

import numpy as np
import pytest

from phacobox.constants import CLASS_INDEX, INSTRUMENTS, LIMBUS, PUPIL
from phacobox.simulator.renderer import BACKGROUND_LABEL
from phacobox_models import dataset
from phacobox_models.augmentation import anatomy, overlays, photometric
from phacobox_models.augmentation.instrument_cutouts import erase_instruments
from phacobox_models.augmentation.instruments import InstrumentSampler
from phacobox_models.augmentation.scene import Scene
from phacobox_models.augmentation.scene_generator import SceneGenerator, apply_elastic_warp
from phacobox_models.batches import build_batch

CANNULA = CLASS_INDEX["cannula"]


@pytest.fixture(scope="module")
def examples():
    """Simulated frames under a real surgery's name, so that every augmentation applies."""
    return [replace(example, surgery="real") for example in dataset.simulate_examples(1, 8)]


def create_scene(example):
    rgb, labels = example.rgb.copy(), example.labels.copy()
    return Scene(rgb, labels, dict(example.tips), example.lens_state, *example.eye)


def test_batch_tips_lie_on_their_instruments(examples):
    generator, rng = SceneGenerator(examples), np.random.default_rng(0)
    scenes = [generator.generate_scene(rng, (320, 224)) for _ in range(60)]
    batch, distances = build_batch(scenes), []
    for image, slot in np.argwhere(batch["tips"][..., 0] >= 0):
        pixels = np.argwhere(batch["labels"][image] == batch["slots"][image, slot + 2])[:, ::-1]
        distances.append(np.linalg.norm(pixels - batch["tips"][image, slot], axis=1).min())
    assert len(distances) > 40
    assert np.quantile(distances, 0.9) < 3


def test_synthetic_instruments_cover_every_class_and_start_at_their_tips(examples):
    sampler, rng, labels = InstrumentSampler([]), np.random.default_rng(0), set()
    empty = erase_instruments(examples[0])
    for state in [anatomy.CATARACT, anatomy.EMPTY, anatomy.IOL] * 25:
        scene = create_scene(replace(empty, lens_state=state))
        sampler.add_main_instrument(rng, scene)
        for label, tip in scene.tips.items():
            pixels = np.argwhere(scene.labels == label)[:, ::-1]
            assert np.linalg.norm(pixels - tip, axis=1).min() < 0.6 * scene.px_per_mm
            labels.add(label)
    assert len(labels) == len(INSTRUMENTS)


def test_erasing_instruments_restores_the_anatomy_labels(examples):
    example = next(example for example in examples if example.tips)
    erased = erase_instruments(example)
    assert set(np.unique(erased.labels)) == {PUPIL, LIMBUS, BACKGROUND_LABEL}
    assert (erased.labels <= LIMBUS).sum() == pytest.approx(np.pi * example.eye[1] ** 2, rel=0.03)


def test_instruments_lose_their_label_in_the_dark():
    dark_count = 0
    for seed in range(20):
        labels = np.full((128, 256), CANNULA, np.uint8)
        scene = Scene(np.full((128, 256, 3), 200, np.uint8), labels, {}, 0, np.full(2, 64.0), 30)
        photometric.apply_lighting(np.random.default_rng(seed), scene, has_spotlight=True)
        is_dark = scene.rgb[..., 1] < 25
        assert not (scene.labels[is_dark] == CANNULA).any()
        assert scene.labels[64, 64] == CANNULA
        dark_count += is_dark.any()
    assert dark_count > 5


def test_constricted_pupil_gives_its_area_to_the_iris(examples):
    scene = create_scene(examples[0])
    anatomy.constrict_pupil(np.random.default_rng(0), scene)
    assert (scene.labels == PUPIL).sum() < 0.75 * (examples[0].labels == PUPIL).sum()
    np.testing.assert_array_equal(scene.labels <= LIMBUS, examples[0].labels <= LIMBUS)


def test_readout_is_blurred_and_the_eye_is_not(examples):
    noise = np.random.default_rng(0).integers(0, 256, examples[0].rgb.shape, np.uint8)
    blurred = overlays.blur_readout(replace(examples[0], rgb=noise))
    assert blurred[30:70, 10:120].std() < 10
    is_labelled = examples[0].labels != BACKGROUND_LABEL
    np.testing.assert_array_equal(blurred[is_labelled], noise[is_labelled])


def test_elastic_warp_moves_tip_with_its_pixels():
    tip, displacements = np.array([150.0, 100.0]), []
    for seed in range(20):
        labels = np.zeros((256, 320), np.uint8)
        labels[99:102, 149:152] = CANNULA
        scene = Scene(np.dstack([labels] * 3), labels, {CANNULA: tip}, 0, tip, 50)
        apply_elastic_warp(np.random.default_rng(seed), scene)
        centre = np.argwhere(scene.labels == CANNULA).mean(axis=0)[::-1]
        assert np.linalg.norm(centre - scene.tips[CANNULA]) < 1
        displacements.append(np.linalg.norm(centre - tip))
    assert max(displacements) > 4
