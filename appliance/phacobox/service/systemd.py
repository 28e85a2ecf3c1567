"""Readiness and watchdog notification, socket activation, and logging to the journal."""

import logging
import os
import re
import socket
import traceback
from contextlib import suppress

try:
    from systemd import daemon, journal
except ImportError:  # The installer and the image include it; pip would need a compiler.
    daemon = journal = None


def notify(message: str) -> None:
    """Send a message such as "READY=1". Does nothing unless NOTIFY_SOCKET is set."""
    with suppress(OSError):
        if daemon:
            daemon.notify(message)
        elif address := os.environ.get("NOTIFY_SOCKET"):
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as client:
                client.sendto(message.encode(), re.sub("^@", "\0", address))


def get_listener_fd() -> int:
    """Return the descriptor of the socket that systemd passed, or -1."""
    pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "")
    return 3 if (pid, count) == (str(os.getpid()), "1") else -1


def get_watchdog_interval_s() -> float:
    watchdog_s = int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6
    return min(watchdog_s / 4, 2.0) if watchdog_s else 2.0


def configure_logging() -> None:
    handler: logging.Handler
    if journal and _is_stderr_journal():
        handler = journal.JournalHandler(SYSLOG_IDENTIFIER="phacobox")
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    handler.addFilter(_redact_exception)
    logging.basicConfig(handlers=[handler], format="%(message)s", force=True)
    logging.getLogger("phacobox").setLevel(logging.INFO)


def _redact_exception(record: logging.LogRecord) -> bool:
    """Keep an exception's traceback and type, and drop its message, which may name a patient."""
    if record.exc_info and (error := record.exc_info[1]):
        frames = "".join(traceback.format_tb(error.__traceback__))
        cause = f": {error.strerror}" if isinstance(error, OSError) else ""
        record.msg = f"{record.getMessage()}\n{frames}{type(error).__name__}{cause}"
        record.args = record.exc_info = record.exc_text = None
    return True


def _is_stderr_journal() -> bool:
    stat = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stat.st_dev}:{stat.st_ino}"
