"""Fine-tunes a model on a hospital's own frames.

The base model's training frames are not on site. To limit forgetting, batch norm and the first
stages are frozen, and classes without a real example are excluded from the class loss.
"""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from phacobox.constants import LIMBUS
from phacobox.errors import InputError
from phacobox.util.files import atomic_write
from phacobox.vision.segmenter import GPU_MODEL_FILE, MODEL_FILE, Segmenter
from phacobox_models.augmentation.scene_generator import SceneGenerator
from phacobox_models.comparison import ModelComparison
from phacobox_models.dataset import TrainingExample, simulate_examples
from phacobox_models.export import export_float_model, quantise_model
from phacobox_models.model_card import CARD_FILE, build_model_card
from phacobox_models.network import CHECKPOINT_FILE, load_checkpoint
from phacobox_models.training import TrainingRecipe, train_network

MIN_FRAMES = 2
FROZEN_STAGE_COUNT = 2


def fine_tune_model(
    examples: list[TrainingExample],
    base_directory: Path,
    output_directory: Path,
    compare_models: Callable[[Segmenter, Segmenter], ModelComparison],
    steps: int | None = None,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> ModelComparison:
    """Run it again with the same arguments to resume. `compare_models` takes the old and new."""
    if not (base_directory / CHECKPOINT_FILE).is_file():
        raise InputError(f"{base_directory}: cannot be fine-tuned: it has no {CHECKPOINT_FILE}")
    if (output_directory / MODEL_FILE).exists():
        raise InputError(f"{output_directory}: already holds a model; choose a new directory")
    if sum((example.labels <= LIMBUS).any() for example in examples) < MIN_FRAMES:
        raise InputError(f"training needs {MIN_FRAMES} frames with pupil and limbus labelled")
    base = Segmenter(base_directory, "onnxruntime")
    steps = steps or min(100 + round(4 * sum(example.weight for example in examples)), 4000)
    recipe = TrainingRecipe(steps, 450_000, 3e-4, cropped_fraction=0.7, freezes_batch_norm=True)
    fingerprint = _compute_fingerprint(examples, recipe, base.model_name)
    work_directory = output_directory / f"unfinished-{fingerprint}"

    scenes = SceneGenerator(examples + simulate_examples(patient_count=3), restyled_fraction=0.1)
    network = load_checkpoint(base_directory)
    network.stages[:FROZEN_STAGE_COUNT].requires_grad_(False)
    train_network(network, scenes, recipe, work_directory, on_progress)
    export_float_model(work_directory)
    quantise_model(work_directory, scenes)

    tuned = Segmenter(work_directory, "onnxruntime")
    comparison = compare_models(base, tuned)
    card = build_model_card(tuned.model_name, base.model_name, examples, steps, comparison)
    (work_directory / CARD_FILE).write_text(card, encoding="utf-8")
    for name in (CHECKPOINT_FILE, CARD_FILE, GPU_MODEL_FILE, MODEL_FILE):  # MODEL_FILE is last.
        with atomic_write(output_directory / name) as temporary_path:
            shutil.copyfile(work_directory / name, temporary_path)
    for unfinished in output_directory.glob("unfinished-" + "[0-9a-f]" * 12):
        shutil.rmtree(unfinished)
    return comparison


def _compute_fingerprint(
    examples: list[TrainingExample], recipe: TrainingRecipe, base_name: str
) -> str:
    """A run resumes only with the frames and settings that it began with."""
    digest = hashlib.sha256(f"{recipe}{base_name}".encode())
    for example in examples:
        digest.update(np.dstack([example.rgb, example.labels]).tobytes())
    return digest.hexdigest()[:12]
