"""The commands that run and administer a unit."""

from argparse import ArgumentParser
from pathlib import Path

from phacobox.box.host import DATA_DIRECTORY
from phacobox.cli.arguments.common import DEFAULT_HELP, make_action_factory

DEFAULT_ADDRESS = "127.0.0.1:8080"
PASSPHRASE_VARIABLE = "PHACOBOX_PASSPHRASE"
LIVE_ACTIONS = ("start", "stop", "skip", "unskip", "discard")
CHECKS = (
    "service", "capture", "back-end", "models", "speed", "disk", "encryption", "clock",
    "certificate", "isolation", "simulated-case",
)  # fmt: skip
JSON_HELP = "print JSON, for programs"
CASE_ID_HELP = "as `phacobox cases` lists it"


def add_serve_arguments(parser: ArgumentParser) -> None:
    """run the unit: capture, record, analyse and serve the web interface"""
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="created if absent")
    source = "a video is replayed once; none only serves stored cases; default: as configured"
    add("--source", metavar="DEVICE_OR_VIDEO", help=source)
    add("--listen", metavar="HOST:PORT", help=f"or none; default: {DEFAULT_ADDRESS}")
    add("--speed", type=float, default=1.0, metavar="N", help="of a replay; default: real time")


def add_live_arguments(parser: ArgumentParser) -> None:
    """show a running unit's status; start, stop or skip a case"""
    action_help = (
        "start or stop a case; skip the next patient, or undo that; discard the running case"
    )
    parser.add_argument("action", nargs="?", choices=LIVE_ACTIONS, help=action_help)
    _add_data_option(parser).add_argument("--json", action="store_true", help=JSON_HELP)


def add_cases_arguments(parser: ArgumentParser) -> None:
    """list the stored cases"""
    add = _add_data_option(parser).add_argument
    add("--json", action="store_true", help=JSON_HELP)
    add("--footage", action="store_true", help="list what lies outside any case")


def add_store_arguments(parser: ArgumentParser) -> None:
    """import, edit, back up, restore and delete cases"""
    add_action = make_action_factory(parser)
    add = _add_data_option(add_action("import", "store and analyse a recording")).add_argument
    add("videos", type=Path, nargs="+", metavar="VIDEO", help="several are parts of one case")
    add("--surgeon", default="", metavar="NAME", help="the account of this name can open the case")
    add("--patient", default="", metavar="ID", help="the hospital's reference")
    add("--date", metavar="YYYY-MM-DD[THH:MM]", help="default: as recorded")
    add("--results", type=Path, metavar="DIR", help="from `phacobox analyze`, to save analysing")
    for name, purpose in (
        ("backup", "make or update an encrypted backup"),
        ("restore", "add what a backup has and this unit lacks"),
    ):
        add = _add_data_option(add_action(name, purpose)).add_argument
        add("folder", type=Path, metavar="BACKUP_DIR", help="one for each unit")
        source = f"default: ${PASSPHRASE_VARIABLE}, or it is asked for"
        add("--passphrase-file", type=Path, metavar="FILE", help=source)
        if name == "backup":
            add("--new", action="store_true", help="start again where an earlier backup is gone")
    add("--case", action="append", default=[], metavar="ID", help="only this one, even if deleted")
    purge = _add_data_option(add_action("purge", "erase deleted cases from a backup now"))
    purge.add_argument("folder", type=Path, metavar="BACKUP_DIR", help="this unit's")
    add = purge.add_mutually_exclusive_group(required=True).add_argument
    add("--case", action="append", default=[], metavar="ID", help="this deleted case")
    add("--all", action="store_true", help="all deleted, split and merged cases")
    add = _add_data_option(add_action("delete", "delete cases and all derived data")).add_argument
    add("ids", nargs="+", metavar="ID", help=CASE_ID_HELP)
    add = _add_data_option(add_action("split", "cut a case or footage in two")).add_argument
    add("id", metavar="ID", help=CASE_ID_HELP)
    add("at_s", type=float, metavar="SECONDS", help="from its start")
    add = _add_data_option(add_action("merge", "join two cases")).add_argument
    add("ids", nargs=2, metavar="ID", help=CASE_ID_HELP)
    add = _add_data_option(add_action("make-case", "make footage into a case")).add_argument
    add("id", metavar="ID", help="as `phacobox cases --footage` lists it")
    _add_data_option(add_action("rebuild", "rebuild the index from the case directories"))


def add_users_arguments(parser: ArgumentParser) -> None:
    """list user accounts, or reset a password"""
    add = _add_data_option(parser).add_argument
    add("--reset", metavar="NAME", help="revoke this account's password, and print a reset code")


def add_provision_arguments(parser: ArgumentParser) -> None:
    """set up a new unit from a file"""
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a phacobox.toml")
    add("--check", action="store_true", help="check every unit's entry, and change nothing")
    add("--data", type=Path, default=DATA_DIRECTORY, metavar="DIR", help=DEFAULT_HELP)
    add("--serial", help="take this unit's entry; default: this machine's serial number")
    add("--again", action="store_true", help="on a unit in use; its accounts stay as they are")


def add_doctor_arguments(parser: ArgumentParser) -> None:
    """check the unit, and write an acceptance record"""
    add = parser.add_argument
    add("--data", type=Path, default=DATA_DIRECTORY, metavar="DIR", help=DEFAULT_HELP)
    add("--out", type=Path, default=Path(), metavar="DIR", help="for its two files; default: here")
    add("--only", nargs="+", choices=CHECKS, metavar="CHECK", help=f"of {', '.join(CHECKS)}")
    add("--json", action="store_true", help=JSON_HELP)


def _add_data_option(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="data directory")
    return parser
