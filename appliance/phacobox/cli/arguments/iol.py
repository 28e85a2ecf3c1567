"""The commands for IOL position."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from phacobox.cli.arguments.common import DEFAULT_HELP, make_action_factory

METHODS = ("published", "linear", "network")
TRUTHS = ("published", "linear", "curved")


def add_iol_arguments(parser: ArgumentParser) -> None:
    """predict where the IOL will sit"""
    add_action = make_action_factory(parser)
    seed = _make_integer_parser(0, 2**32)

    add = _add_input_tables(add_action("predict", "add the predicted position to a table of eyes"))
    add("--out", type=Path, required=True, metavar="FILE.csv", help="the table, with predictions")
    add("--model", type=Path, metavar="FILE.json", help="a fitted one; default: the published")
    add("--report", type=Path, metavar="FILE.html", help="also draw each eye")

    add = _add_input_tables(add_action("fit", "fit the model to your own measured eyes"))
    add("--after", type=Path, metavar="TABLE", help="the CASIA2's, after surgery")
    add("--out", type=Path, required=True, metavar="DIR", help="for report.html and model.json")
    add("--name", default="Clinic model", help="shown with its predictions")
    add("--method", choices=METHODS, help="save this, not the recommended one")
    add("--skip-bad-rows", action="store_true", help="go on without them, and list them")
    add("--one-eye-per-patient", action="store_true", help="for a table without patient IDs")
    add("--seed", type=seed, default=0, metavar="N", help="of the splits and the first weights")

    add = add_action("simulate", "write a table of simulated eyes to try these on").add_argument
    add("--out", type=Path, required=True, metavar="FILE.csv", help="the table")
    eye_count = _make_integer_parser(1, 500_000)
    add("--eyes", type=eye_count, default=250, metavar="N", help=DEFAULT_HELP)
    add("--truth", choices=TRUTHS, default="published", help=f"the true model; {DEFAULT_HELP}")
    add("--seed", type=seed, default=0, metavar="N", help="another gives other eyes")


def _add_input_tables(parser: ArgumentParser) -> Callable[..., object]:
    add = parser.add_argument
    add("table", type=Path, metavar="TABLE", help="CSV or XLSX, with a row for each eye")
    add("--casia", type=Path, metavar="TABLE", help="the CASIA2's, joined by patient and eye")
    add("--mapping", type=Path, metavar="TABLE", help="name, heading: for headings of your own")
    return add


def _make_integer_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not minimum <= int(text) <= maximum:
            raise ArgumentTypeError(f"must be from {minimum} to {maximum}")
        return int(text)

    return parse_integer
