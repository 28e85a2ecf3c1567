"""`phacobox train`: fine-tunes the network on labelled frames from a hospital's own microscope."""

import argparse
import logging
from collections import Counter

from phacobox.admin.adaptation_queue import has_train_extra
from phacobox.errors import InputError
from phacobox.vision.segmenter import SHIPPED_MODEL, Segmenter
from phacobox_models.comparison import ModelComparison, compare_on_frames, select_held_out
from phacobox_models.dataset import load_coco_examples

EXIT_WORSE = 1


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps is not None and arguments.steps < 1:
        raise InputError("--steps: must be 1 or more")
    if not has_train_extra():
        raise InputError("training needs the train extra: pip install '.[train]'")
    from phacobox_models.fine_tune import fine_tune_model

    logging.basicConfig(format="%(message)s")
    logging.getLogger("phacobox_models").setLevel(logging.INFO)
    examples = load_coco_examples(arguments.datasets)
    frame_counts = Counter(example.surgery for example in examples)
    surgeries = set(select_held_out(sorted(frame_counts, key=lambda x: (frame_counts[x], x))))
    held_out = [example for example in examples if example.surgery in surgeries]
    examples = [example for example in examples if example.surgery not in surgeries]
    print(f"Training on {len(examples)} frames; {len(held_out)} are held out.", flush=True)

    def compare_models(old: Segmenter, new: Segmenter) -> ModelComparison:
        return ModelComparison(len(surgeries), compare_on_frames(old, new, held_out))

    base = arguments.model or SHIPPED_MODEL
    comparison = fine_tune_model(examples, base, arguments.out, compare_models, arguments.steps)
    print(comparison)
    if comparison.is_better:
        print(f"\nUse it with --model {arguments.out}, or add it on the settings page.")
    return EXIT_WORSE if comparison.is_worse else 0
