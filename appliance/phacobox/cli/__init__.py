"""The `phacobox` command. Each command has its options in `arguments`, and a module with `run`."""

import importlib
import io
import os
import signal
import sys

from phacobox.cli.arguments import COMMANDS, build_parser
from phacobox.errors import InputError

EXIT_BAD_INPUT, EXIT_INTERRUPTED = 2, 130
PRIVATE_UMASK = 0o077
# These write no patient data, and other accounts must read their output.
SHARED_OUTPUT_COMMANDS = ("doctor", "models", "provision", "train")


def main(argv: list[str] | None = None) -> int:
    if argv is None:
        argv = sys.argv[1:]
        _configure_process()
    # The matrices are small, and idle BLAS threads would spin on the cores that inference needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    arguments = build_parser().parse_args(argv or ["--help"])
    module, _ = COMMANDS[arguments.command]
    umask = os.umask(PRIVATE_UMASK)
    if arguments.command in SHARED_OUTPUT_COMMANDS:
        os.umask(umask)
    try:
        return importlib.import_module(module).run(arguments) or 0
    except InputError as error:
        print(f"phacobox: {error}", file=sys.stderr)
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        print(f"phacobox: {subject}{error.strerror or error}", file=sys.stderr)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    finally:
        os.umask(umask)
    return EXIT_BAD_INPUT


def _configure_process() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A file name need not be UTF-8.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # SIGTERM and SIGHUP raise KeyboardInterrupt, so that temporary files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Not under nohup.
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
