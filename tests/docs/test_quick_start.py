import os
import shlex
import socket
import subprocess
import time
from contextlib import suppress
from http.client import HTTPConnection

import pytest
from tests.docs.inputs import write_test_video
from tests.docs.manual import PROJECT, list_code_blocks

ONE_TEST = "tests/cli/test_arguments.py"  # or the suite would run inside itself


def check_demo_site(command, clone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*command, "--no-browser", f"--port={port}"], cwd=clone) as site:
        try:
            while site.poll() is None:
                with suppress(ConnectionError):
                    (connection := HTTPConnection("127.0.0.1", port)).request("GET", "/login")
                    assert b"Phacobox demo" in connection.getresponse().read()
                    return
                time.sleep(1)
            pytest.fail("the site did not start")
        finally:
            site.terminate()


@pytest.mark.slow
def test_the_readme_from_a_fresh_clone(tmp_path):
    """Of the last commit. It installs from the package index, as a new user does."""
    subprocess.run(["git", "clone", "--quiet", PROJECT, clone := tmp_path / "clone"], check=True)
    write_test_video(clone / "case.mp4")
    environment = os.environ | {"PYTEST_ADDOPTS": ONE_TEST}
    lines = [x for b in list_code_blocks(clone / "README.md") for x in b.text.splitlines()]
    for command in (shlex.split(line, comments=True) for line in lines):
        if "--site" in command:
            check_demo_site(command, clone)
        else:
            subprocess.run(command, cwd=clone, env=environment, check=True)
    assert "imulated" in (clone / "results/demo/report.html").read_text("utf-8")
    assert (clone / "results/case/report.html").exists()

    install = f".venv/bin/pip install --quiet --no-deps --target {tmp_path}/installed ."
    subprocess.run(install.split(), cwd=clone, check=True)
    assert list(tmp_path.glob("installed/phacobox_models/weights/*.onnx"))
