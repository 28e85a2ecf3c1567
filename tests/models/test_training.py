import numpy as np
import pytest

from phacobox.constants import CLASSES, LIMBUS, PUPIL
from phacobox.vision import yolact
from phacobox.vision.coco_export import segment_image
from phacobox.vision.segmenter import SHIPPED_MODEL, Segmenter, select_best_detections
from phacobox_models import dataset
from phacobox_models.augmentation.scene_generator import SceneGenerator

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def examples():
    return dataset.simulate_examples(patient_count=2, frames_per_patient=6)


@pytest.fixture(scope="module")
def batch(examples):
    import torch

    from phacobox_models.training import BatchDataset, TrainingRecipe

    arrays = BatchDataset(SceneGenerator(examples, 0), TrainingRecipe(1, 600_000))[0]
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def test_limbus_target_includes_the_pupil(batch):
    from phacobox_models.loss import Targets

    masks = Targets(batch).masks
    assert masks[:, PUPIL].sum() > 100
    assert (masks[:, LIMBUS] >= masks[:, PUPIL]).all()


def test_checkpoint_without_lens_state_still_trains(batch, tmp_path):
    from phacobox_models import network, training

    old = network.load_checkpoint(SHIPPED_MODEL)
    for parameter in old.cells.parameters():
        parameter.data = parameter.data[: yolact.LENS_STATE.start]
    network.save_checkpoint(old, tmp_path)
    trainer = training.Trainer(network.load_checkpoint(tmp_path), training.TrainingRecipe(1))
    terms = trainer.take_step(batch, 0)
    assert "lens" not in terms
    assert np.isfinite(sum(terms.values()))

    expected = old.cells.weight.tolist()
    old.add_lens_state()
    assert old.cells.weight[: yolact.LENS_STATE.start].tolist() == expected
    assert "lens" in training.Trainer(old, training.TrainingRecipe(1)).take_step(batch, 0)


def test_training_resumes_then_exports_a_working_int8_model(examples, tmp_path, monkeypatch):
    from phacobox_models import export, network, training

    scenes = SceneGenerator(examples)
    recipe = training.TrainingRecipe(4, 300_000, learning_rate=1e-4, freezes_batch_norm=True)

    def train(directory):
        training.train_network(network.load_checkpoint(SHIPPED_MODEL), scenes, recipe, directory)
        return (directory / network.CHECKPOINT_FILE).read_bytes()

    def interrupt(self, step, get_rate=training.TrainingRecipe.get_learning_rate):
        if step == 3:
            raise KeyboardInterrupt
        return get_rate(self, step)

    expected = train(tmp_path / "uninterrupted")
    assert expected != (SHIPPED_MODEL / network.CHECKPOINT_FILE).read_bytes()
    monkeypatch.setattr(training, "SAVE_EVERY_STEPS", 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training.TrainingRecipe, "get_learning_rate", interrupt)
        train(tmp_path)
    assert train(tmp_path) == expected

    export.export_float_model(tmp_path)
    export.quantise_model(tmp_path, scenes)
    example = next(example for example in examples if example.tips)
    detections = select_best_detections(segment_image(example.rgb, Segmenter(tmp_path)))
    assert set(detections) == {"pupil", "limbus", *(CLASSES[label] for label in example.tips)}
