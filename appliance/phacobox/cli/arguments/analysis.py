"""The commands that analyse files."""

import datetime
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from phacobox.cli.arguments.common import DEFAULT_HELP, add_model_options, add_verification_options
from phacobox.constants import TECHNIQUES
from phacobox.util.paths import escape_undecodable

RESULTS_HELP = "a result.json, or a directory with some at any depth"


def add_demo_arguments(parser: ArgumentParser) -> None:
    """analyse a simulated operation, or serve a demo of the web interface"""
    add = parser.add_argument
    add("--out", type=Path, default=Path("results/demo"), metavar="DIR", help=DEFAULT_HELP)
    add("--site", action="store_true", help="serve the web interface, with simulated cases")
    add("--port", type=int, default=8080, metavar="N", help=f"with --site; {DEFAULT_HELP}")
    add("--no-browser", action="store_true", help="only print the address")


def add_analyze_arguments(parser: ArgumentParser) -> None:
    """analyse the video of one case"""
    add = parser.add_argument
    add("videos", type=Path, nargs="+", metavar="VIDEO", help="several are parts of one case")
    add("--out", type=Path, required=True, metavar="DIR", help="for report.html and the results")
    add("--overlay", action="store_true", help="also write overlay.mp4, with masks and tips")
    add("--steps", type=Path, metavar="TABLE", help="step, start_s, end_s; replaces detection")
    add("--technique", choices=TECHNIQUES, help="default: detected")
    add("--white-to-white", type=_parse_millimetres, metavar="MM", help="sets the millimetre scale")
    add("--surgeon", type=escape_undecodable, metavar="NAME", help="for `phacobox compare`")
    add("--date", type=_parse_date, metavar="YYYY-MM-DD", help="for `phacobox compare`")
    add_model_options(parser)
    add_biometry_options(parser)
    add_verification_options(parser)


def add_biometry_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("lens position").add_argument
    add("--biometry", type=Path, metavar="TABLE", help="as `phacobox iol predict` reads or writes")
    add("--patient", metavar="ID", help="picks the row, if there are several")
    add("--eye", metavar="OD|OS", help="picks the row, if there are several")
    add("--lens-model", type=Path, metavar="FILE.json", help="default: the published model")


def add_batch_arguments(parser: ArgumentParser) -> None:
    """analyse an archive of recordings"""
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="searched at any depth, and only read")
    add("--out", type=Path, metavar="DIR", help="default: FOLDER's name + -results, here")
    add("--by-folder", action="store_true", help="a subdirectory's videos are parts of one case")
    add("--details", type=Path, metavar="TABLE", help="file, and surgeon, date, patient, technique")
    add("--jobs", type=int, metavar="N", help="recordings at once; default: one for each core")
    add("--reanalyse", action="store_true", help="redo results of other models, as --model does")
    add("--into", type=Path, metavar="DATA", help="import the cases into this data directory")
    add_model_options(parser)
    add = parser.add_argument_group("on a Dask cluster").add_argument
    add("--scheduler", metavar="ADDRESS", help="tls://HOST:PORT, or tcp:// on loopback")
    add("--tls-ca-file", type=Path, metavar="FILE", help="the cluster's CA certificate")
    add("--tls-cert", type=Path, metavar="FILE", help="this machine's certificate")
    add("--tls-key", type=Path, metavar="FILE", help="its key, unless that is in the same file")
    add_verification_options(parser)


def add_compare_arguments(parser: ArgumentParser) -> None:
    """draw learning curves from many results"""
    add = parser.add_argument
    add("results", type=Path, nargs="+", metavar="RESULT", help=RESULTS_HELP)
    add("--out", type=Path, required=True, metavar="DIR", help="for compare.html and the tables")
    add("--ratings", type=Path, metavar="TABLE", help="OSACSS: case, rater and the six items")


def add_evaluate_arguments(parser: ArgumentParser) -> None:
    """score complication flags against your own records"""
    add = parser.add_argument
    add("labels", type=Path, metavar="TABLE", help="case, and yes or no for each complication")
    add("results", type=Path, nargs="+", metavar="RESULT", help=RESULTS_HELP)
    add("--out", type=Path, metavar="FILE.csv", help="also write the scores to this file")


def add_segment_arguments(parser: ArgumentParser) -> None:
    """find the eye and instruments in still images"""
    add = parser.add_argument
    add("images", type=Path, metavar="IMAGE_DIR", help="its subdirectories are not searched")
    add("--out", type=Path, required=True, metavar="FILE.json", help="a COCO file")
    add_model_options(parser)


def _parse_millimetres(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a size in mm") from None


def _parse_date(text: str) -> str:
    try:
        return datetime.date.fromisoformat(text).isoformat()
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a date such as 2027-03-31") from None
