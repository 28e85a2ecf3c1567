import os
import signal
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "phacobox"]


def test_a_name_that_is_not_utf_8_can_be_printed(tmp_path):
    strict = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    command = [*COMMAND, "iol", "simulate", "--eyes=1", b"--out=caf\xe9.csv"]
    assert b"caf\\udce9.csv" in subprocess.check_output(command, cwd=tmp_path, env=strict)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_command_leaves_no_temporary_file(tmp_path, stop):
    code = """if 1:
        import pathlib, signal, sys, time
        from phacobox import cli
        from phacobox.util import files
        from phacobox.cli import live
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even if the tests run under nohup
        def run(_):
            with files.atomic_write(pathlib.Path("result")) as temporary_path:
                temporary_path.touch()
                print(flush=True)
                time.sleep(600)
        live.run = run
        sys.exit(cli.main())
    """
    command = [sys.executable, "-c", code, "live", "--data=."]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert list(tmp_path.iterdir())
        process.send_signal(stop)
    assert (process.returncode, list(tmp_path.iterdir())) == (130, [])
