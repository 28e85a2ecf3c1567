import re
import socket
import subprocess
import sys
import time

from tools.site.web_client import WebClient

# The whole command, with one short case in place of six.
SHORT_DEMO = """import sys
from phacobox.cli import demo, demo_site, main
demo.DURATION_S, demo_site.FPS = 2, 2
demo_site.DEMO_CASES = (demo_site.DEMO_CASES[-1]._replace(duration_s=24),)
sys.exit(main())"""


def test_demo_site_serves_cases_with_printed_password(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = "demo", "--site", "--no-browser", f"--port={port}", f"--out={tmp_path}"
    command = sys.executable, "-c", SHORT_DEMO, *options
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            line = next(line for line in demo.stdout if line.startswith("Open"))
            url, password = re.fullmatch(r"Open (\S+) .* password (\S+)\n", line).groups()
            trainee = wait_for_sign_in(url, password, demo)
            listed = trainee.get("/cases").decode()
            case = re.search(r'href="(/cases/\w{12})"', listed)[1]
            assert "SIM-001" in listed and "Simulated" in listed
            assert b"ftyp" in trainee.get(f"{case}/video", Range="bytes=0-15")
            assert b"Teacher: 4.0 of 5" in trainee.get(case)
            assert b"Health" in WebClient(url, "Engineer", password).get("/settings")
        finally:
            demo.terminate()


def test_port_in_use_is_reported_before_rendering(tmp_path, run_cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, output, error = run_cli("demo", "--site", f"--port={port}", f"--out={tmp_path}")
    assert (status, output) == (2, "") and f"--port {port}" in error
    assert not list(tmp_path.iterdir())


def wait_for_sign_in(url, password, demo):
    deadline_s = time.monotonic() + 240
    while True:
        try:
            return WebClient(url, "Trainee", password)
        except OSError:
            assert demo.poll() is None and time.monotonic() < deadline_s
            time.sleep(0.2)
