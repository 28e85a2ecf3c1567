"""Options that several commands share."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from phacobox.config.verification import SamSize, VerificationSettings

DEFAULT_HELP = "default: %(default)s"
API_KEY_VARIABLE = "PHACOBOX_VLM_API_KEY"  # Not an option: every user can read a command line.
BACKENDS = ("openvino", "onnxruntime")


def make_action_factory(parser: ArgumentParser) -> Callable[[str, str], ArgumentParser]:
    """Return a function that adds a subcommand, given its name and summary."""
    actions = parser.add_subparsers(title="actions", dest="action", required=True, metavar="ACTION")
    return lambda name, purpose: actions.add_parser(name, help=purpose, description=purpose)


def add_model_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", type=Path, metavar="DIR", help="a fine-tuned model; default: the shipped one")
    add("--backend", choices=BACKENDS, help="inference runtime; default: the fastest installed")


def add_models_directory(add: Callable[..., object]) -> None:
    default, models_help = VerificationSettings().models, f"SAM 2 and the VLM; {DEFAULT_HELP}"
    add("--models", type=Path, default=default, metavar="DIR", help=models_help)


def add_verification_options(parser: ArgumentParser) -> None:
    defaults = VerificationSettings()
    add = parser.add_argument_group("flag verification").add_argument
    add_models_directory(add)
    add("--sam", choices=get_args(SamSize), default=defaults.sam, help=f"size; {DEFAULT_HELP}")
    add("--whole-case", action="store_true", help="SAM 2 tracks all of the case; slow on a CPU")
    add("--vlm", default="", metavar="NAME", help="a directory in --models, or off")
    add("--vlm-url", default="", metavar="URL", help=f"your own server; key: ${API_KEY_VARIABLE}")
    add("--vlm-model", default="", metavar="NAME", help="that server's name for the model")
    timeout_s, timeout_help = defaults.vlm_timeout_s, f"for each answer; {DEFAULT_HELP}"
    add("--vlm-timeout", type=float, default=timeout_s, metavar="SECONDS", help=timeout_help)


def parse_verification_settings(arguments: Namespace) -> VerificationSettings:
    return VerificationSettings(
        models=arguments.models,
        sam=arguments.sam,
        whole_case=arguments.whole_case,
        vlm=arguments.vlm,
        vlm_url=arguments.vlm_url,
        vlm_model=arguments.vlm_model,
        vlm_api_key=os.environ.get(API_KEY_VARIABLE, ""),
        vlm_timeout_s=arguments.vlm_timeout,
    )
