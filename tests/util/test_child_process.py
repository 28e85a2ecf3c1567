import os
import subprocess
import sys
from contextlib import closing

import pytest

from phacobox.util.child_process import ChildProcess

TARGETS = """
import time

def echo(channel):
    for message in channel:
        channel.send(message)

def sleep(channel):
    channel.on_parent_exit = lambda: print("orphaned", flush=True)
    channel.send("ready")
    time.sleep(600)
"""


@pytest.fixture
def targets(tmp_path, monkeypatch):
    (tmp_path / "child_targets.py").write_text(TARGETS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    return __import__("child_targets")


def test_messages_timeout_and_exit(targets, tmp_path, monkeypatch):
    (working_directory := tmp_path / "videos").mkdir()
    (working_directory / "signal.py").write_text("raise SystemExit")
    monkeypatch.chdir(working_directory)
    with closing(ChildProcess(targets.echo)) as child:
        child.send({"bytes": bytes(10**6)})
        assert child.receive() == {"bytes": bytes(10**6)}
        with pytest.raises(TimeoutError):
            child.receive(0)
        child.process.kill()
        with pytest.raises(ConnectionError):
            child.receive()
    assert not child.is_alive


def test_busy_child_exits_with_its_parent(targets):
    parent = """import child_targets, os
from phacobox.util.child_process import ChildProcess
child = ChildProcess(child_targets.sleep)
child.receive()
os._exit(0)"""
    # The child inherits stdout, so this returns only when the child has exited too.
    assert subprocess.check_output([sys.executable, "-c", parent], timeout=120) == b"orphaned\n"
