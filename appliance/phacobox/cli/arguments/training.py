"""The commands that fetch and train models."""

from argparse import ArgumentParser
from pathlib import Path

from phacobox.cli.arguments import common
from phacobox.cli.arguments.common import DEFAULT_HELP
from phacobox_models import pinned_models

DATASETS = ("cataract-1k", "cadis")


def add_models_arguments(parser: ArgumentParser) -> None:
    """fetch and check SAM 2 and the vision-language model"""
    add_action = common.make_action_factory(parser)
    add = add_action("fetch", "download and prepare them; needs the internet").add_argument
    common.add_models_directory(add)
    add("--sam", choices=[*pinned_models.SAM, "off"], default="tiny", help=f"size; {DEFAULT_HELP}")
    vlms = [*pinned_models.VLM, "off"]
    add("--vlm", choices=vlms, default="off", help=DEFAULT_HELP)
    check = add_action("check", "test them; only a qualified model may confirm or dismiss flags")
    common.add_verification_options(check)
    examples_help = "also test on the reviewed flags in this data directory"
    check.add_argument("--examples", type=Path, metavar="DIR", help=examples_help)
    data_help = "use the settings and reviewed flags of the unit with this data directory"
    check.add_argument("--data", type=Path, metavar="DIR", help=data_help)


def add_train_arguments(parser: ArgumentParser) -> None:
    """fine-tune the segmentation model on your own labelled frames"""
    add = parser.add_argument
    add("datasets", type=Path, nargs="+", metavar="DATASET_DIR", help="COCO directories")
    add("--out", type=Path, required=True, metavar="MODEL_DIR", help="rerun to resume")
    add("--model", type=Path, metavar="DIR", help="to start from; default: the shipped one")
    add("--steps", type=int, metavar="N", help="default: by the number of frames")


def add_dataset_arguments(parser: ArgumentParser) -> None:
    """convert Cataract-1K or CaDIS for training"""
    add = parser.add_argument
    add("set", type=str.lower, choices=DATASETS, help="which it is")
    add("folder", type=Path, metavar="FOLDER", help="the download, unpacked")
    add("--out", type=Path, required=True, metavar="DIR", help="a new directory")
