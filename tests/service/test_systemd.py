import logging
import os
import socket

import pytest

from phacobox.service import systemd


@pytest.mark.parametrize("uses_library", [False, True])
def test_notify_reaches_the_socket(tmp_path, monkeypatch, uses_library):
    library = pytest.importorskip("systemd.daemon") if uses_library else None
    monkeypatch.setattr(systemd, "daemon", library)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(tmp_path / "n"))
        listener.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "n"))
        for _ in range(1 if uses_library else 2000):  # The fallback must not block on a full queue.
            systemd.notify("READY=1")
        assert listener.recv(100) == b"READY=1"


def test_logs_go_to_the_journal_only_when_systemd_is_reading_them(monkeypatch):
    journal = pytest.importorskip("systemd.journal")
    monkeypatch.setattr(logging.root, "handlers", [])
    systemd.configure_logging()
    assert not isinstance(logging.root.handlers[0], journal.JournalHandler)
    stat = os.fstat(2)
    monkeypatch.setenv("JOURNAL_STREAM", f"{stat.st_dev}:{stat.st_ino}")
    systemd.configure_logging()
    assert isinstance(logging.root.handlers[0], journal.JournalHandler)


def test_logged_exception_has_traceback_without_message():
    name = " ".join(["Ada", "Patient"])
    try:
        raise ValueError(name)
    except ValueError as error:
        record = logging.makeLogRecord({"msg": "It failed", "exc_info": (ValueError, error, None)})
    systemd._redact_exception(record)
    text = logging.Formatter().format(record)
    assert "ValueError" in text and "test_systemd.py" in text and name not in text
