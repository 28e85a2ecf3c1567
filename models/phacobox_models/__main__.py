"""Builds the base model: `python -m phacobox_models train|export|quantise`."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

from phacobox_models import dataset
from phacobox_models.augmentation.scene_generator import SceneGenerator
from phacobox_models.export import export_float_model, quantise_model
from phacobox_models.network import Yolact, load_checkpoint
from phacobox_models.training import CROPS, TrainingRecipe, train_network

# Per round: its recipe, and SceneGenerator's `restyled_fraction` and `replaced_fraction`.
ROUNDS = {
    "first": (TrainingRecipe(24000, cropped_fraction=0.5), 0.65, 0.35),
    # The smallest crop fits many lenses into a batch.
    "second": (
        TrainingRecipe(
            1100,
            700_000,
            1e-3,
            cropped_fraction=1,
            crop_sizes=(*CROPS, (192, 160)),
            freezes_batch_norm=True,
            seed=1,
        ),
        0.65,
        0.35,
    ),
    "last": (
        TrainingRecipe(900, 750_000, 5e-4, cropped_fraction=0.35, freezes_batch_norm=True, seed=2),
        0.4,
        0.15,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m phacobox_models", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, description in (
        ("train", "train from an ImageNet backbone; run it again to resume"),
        ("export", "write the checkpoint as float32 and float16 ONNX"),
        ("quantise", "write the int8 model, calibrated on training scenes"),
    ):
        command = commands.add_parser(name, help=description)
        command.add_argument("model", type=Path, help="the model directory")
        if name != "export":
            command.add_argument("frames", type=Path, nargs="+", help="COCO directories")
        if name == "train":
            command.add_argument("--steps", type=int, help="default: that of the round")
            command.add_argument("--round", choices=ROUNDS, default="first")
            command.add_argument("--after", type=Path, help="the previous round's model directory")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("phacobox_models").setLevel(logging.INFO)

    if arguments.command == "export":
        export_float_model(arguments.model)
    elif arguments.command == "quantise":
        quantise_model(arguments.model, _load_scenes(arguments.frames, "last"))
    elif (arguments.after is None) != (arguments.round == "first"):
        parser.error("--after is required for every --round except first, which does not take it")
    else:
        recipe = ROUNDS[arguments.round][0]
        recipe = replace(recipe, steps=arguments.steps or recipe.steps)
        network = load_checkpoint(arguments.after) if arguments.after else Yolact(pretrained=True)
        network.add_lens_state()
        network.stages[0].requires_grad_(not arguments.after)
        scenes = _load_scenes(arguments.frames, arguments.round)
        train_network(network, scenes, recipe, arguments.model)


def _load_scenes(directories: list[Path], round_name: str) -> SceneGenerator:
    _, restyled_fraction, replaced_fraction = ROUNDS[round_name]
    examples = dataset.load_coco_examples(directories)
    examples = [e for e in examples if not dataset.is_validation_surgery(e.surgery)]
    examples += dataset.simulate_examples()
    return SceneGenerator(examples, restyled_fraction, replaced_fraction=replaced_fraction)


if __name__ == "__main__":
    main()
