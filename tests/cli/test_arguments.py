import argparse
import importlib
import subprocess
import sys
from typing import get_args

from phacobox.box.doctor.runner import CHECKS
from phacobox.cli import dataset
from phacobox.cli.arguments import COMMANDS, appliance, build_parser, common, iol, training
from phacobox.constants import LiveCommand
from phacobox.iol.model import METHODS
from phacobox.iol.simulation import TRUTHS
from phacobox.vision.backends import BACKENDS


def walk_parsers(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from walk_parsers(child)


def test_every_command_has_a_handler_and_help():
    for module, _ in COMMANDS.values():
        assert callable(importlib.import_module(module).run)
    for parser in walk_parsers(build_parser()):
        assert parser.description in " ".join(parser.format_help().split()).replace("- ", "-")
        options = [x for x in parser._actions if not isinstance(x, argparse._SubParsersAction)]
        assert [x.dest for x in options if not x.help] == [], parser.prog


def test_help_needs_only_the_standard_library():
    code = "import sys; before = set(sys.modules); import phacobox.cli; phacobox.cli.build_parser()"
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}; print(*sys.modules.keys() - before)"]
    )
    packages = {name.split(".")[0] for name in loaded.decode().split()}
    assert packages - sys.stdlib_module_names == {"phacobox", "phacobox_models"}


def test_choices_match_the_implementation():
    assert tuple(BACKENDS) == common.BACKENDS
    assert tuple(CHECKS) == appliance.CHECKS
    assert get_args(LiveCommand) == appliance.LIVE_ACTIONS
    assert tuple(dataset.LAYOUTS) == training.DATASETS
    assert (tuple(METHODS), tuple(TRUTHS)) == (iol.METHODS, iol.TRUTHS)
