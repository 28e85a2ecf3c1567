"""The options of every command. Only the standard library is imported, to keep --help fast."""

import argparse

from phacobox import __version__
from phacobox.cli.arguments import analysis, appliance, iol, training

# The module with the command's `run`, and the function whose docstring is its summary.
COMMANDS = {
    "demo": ("phacobox.cli.demo", analysis.add_demo_arguments),
    "analyze": ("phacobox.cli.analyze", analysis.add_analyze_arguments),
    "batch": ("phacobox.cli.batch", analysis.add_batch_arguments),
    "compare": ("phacobox.cli.compare", analysis.add_compare_arguments),
    "evaluate": ("phacobox.cli.evaluate", analysis.add_evaluate_arguments),
    "segment": ("phacobox.cli.segment", analysis.add_segment_arguments),
    "iol": ("phacobox.cli.iol", iol.add_iol_arguments),
    "serve": ("phacobox.cli.serve", appliance.add_serve_arguments),
    "live": ("phacobox.cli.live", appliance.add_live_arguments),
    "cases": ("phacobox.cli.cases", appliance.add_cases_arguments),
    "store": ("phacobox.cli.store", appliance.add_store_arguments),
    "users": ("phacobox.cli.users", appliance.add_users_arguments),
    "provision": ("phacobox.cli.provision", appliance.add_provision_arguments),
    "doctor": ("phacobox.cli.doctor", appliance.add_doctor_arguments),
    "models": ("phacobox.cli.models", training.add_models_arguments),
    "train": ("phacobox.cli.train", training.add_train_arguments),
    "dataset": ("phacobox.cli.dataset", training.add_dataset_arguments),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "phacobox",
        description="Records and analyses cataract surgery. For teaching, audit and research; "
        "not a medical device.",
        epilog="Start with `phacobox demo`. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(
        title="commands", dest="command", required=True, metavar="COMMAND"
    )
    for name, (_, add_arguments) in COMMANDS.items():
        summary = add_arguments.__doc__
        add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser
