"""Tests of the real processes. tools/soak runs longer versions."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from urllib.request import ProxyHandler, build_opener

import pytest
from tools.soak import faults, kill_test
from tools.soak.service_process import ServiceProcess, decode_frame_times, list_cases
from tools.soak.videos import SimulatedPatient, write_scenes

from phacobox.config.loader import CONFIG_FILE
from phacobox.constants import UNSAVED_KEY_FILE
from phacobox.errors import InputError
from phacobox.storage.store import Store


def test_a_replay_in_safe_mode_under_systemd_with_crashing_workers(tmp_path, run_cli):
    video = write_scenes(
        tmp_path / os.fsdecode(b"Ada P\xe2tient.mp4"), [SimulatedPatient(1, 400)], fps=1
    )
    data_directory = Store(tmp_path / "data").data_directory
    (data_directory / CONFIG_FILE).write_text("[retention]\nvideo_dayz = 3")
    systemd = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    systemd.bind(str(tmp_path / "n"))
    systemd.setblocking(False)
    notifications = []

    def read_notifications():
        while True:
            try:
                notifications.append(systemd.recv(1000))
            except BlockingIOError:
                return notifications

    environment = {"NOTIFY_SOCKET": str(tmp_path / "n"), "WATCHDOG_USEC": "2000000"}
    with systemd, ServiceProcess(data_directory, video, environment=environment) as service:
        case_id = service.wait_until(
            lambda: read_notifications() and service.get_status().live.case_id
        )
        service.wait_until(lambda: {b"READY=1", b"WATCHDOG=1"} <= set(read_notifications()))
        assert service.wait_until(service.link.preview).startswith(b"\xff\xd8")
        assert "retention.video_dayz" in run_cli("live", "--data", data_directory)[1]
        assert run_cli("serve", "--data", data_directory)[0] == 2

        recorder = service.get_worker_pids()["recorder"]
        os.kill(recorder, signal.SIGSTOP)
        service.wait_until(lambda: read_notifications() and not service.get_status().healthy)
        time.sleep(0.2)  # For a notification already in flight.
        read_notifications().clear()
        stalled_s = service.get_status().uptime_s
        service.wait_until(lambda: service.get_status().uptime_s > stalled_s + 2)
        assert b"WATCHDOG=1" not in read_notifications()

        os.kill(recorder, signal.SIGKILL)
        os.kill(service.get_worker_pids()["live"], signal.SIGKILL)
        service.wait_until(
            lambda: service.get_status().restarts["live"] and service.get_status().healthy
        )
        service.wait_until(
            lambda: (
                service.get_status().live.frames_analysed
                and service.get_status().capture.frames_recorded
            )
        )
        status = json.loads(run_cli("live", "--data", data_directory, "--json")[1])
        assert status["live"]["case_id"] == case_id and status["restarts"]["recorder"] == 1
        for command in ("discard", "stop", "skip"):
            with pytest.raises(InputError, match="running case has changed"):
                service.link.command(command, "another-case")
        live = service.get_status().live
        assert (live.case_id, live.skip) == (case_id, "off")
        service.link.command("stop", case_id)
        (case,) = service.wait_until(
            lambda: [case for case in list_cases(data_directory) if case["state"] == "ready"]
        )
        assert service.stop() == 0
    assert case["id"] == case_id and case["report"]
    assert decode_frame_times(case["recording"])[-1] == pytest.approx(case["duration_s"], abs=1.1)
    assert "video_dayz" in service.log.read_text() and "Ada" not in service.log.read_text()


def test_capture_waits_for_the_key_and_workers_exit_with_the_supervisor(tmp_path):
    (unsaved_key_file := Store(tmp_path / "data").data_directory / UNSAVED_KEY_FILE).touch()
    with ServiceProcess(tmp_path / "data", "none") as service:
        service.wait_until(lambda: service.get_status().capture.signal == "key_not_saved")
        unsaved_key_file.unlink()
        service.wait_until(
            lambda: service.get_status().capture.signal == "off" and service.get_status().healthy
        )
        assert service.get_status().problems == []  # Disk and signal warnings do not apply.
        service.process.kill()
        service.process.wait()
        service.start()  # It gets the lock only after every worker has exited.
        service.wait_until(lambda: service.get_status().version)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--source", "absent.mp4"], "absent.mp4"),
        (["--listen", "8o"], "8o"),
        (["--speed", "0"], "speed"),
    ],
)
def test_invalid_arguments_create_no_data_directory(tmp_path, run_cli, arguments, named):
    status, _, error = run_cli("serve", "--data", tmp_path / "data", *arguments)
    assert status == 2 and named in error and not (tmp_path / "data").exists()


def test_an_address_in_use_is_refused(tmp_path, run_cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        status, _, error = run_cli("serve", "--data", tmp_path, "--listen", address)
    assert status == 2 and address in error


def test_default_port_in_use_is_replaced_by_a_free_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code = "import sys, phacobox.cli.serve as serve; from phacobox.cli import main; "
        code += f"serve.DEFAULT_ADDRESS = '127.0.0.1:{taken.getsockname()[1]}'; main(sys.argv[1:])"
        command = [sys.executable, "-c", code, "serve", "--data", tmp_path, "--source", "none"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                url = re.search(r"Using (\S+) instead", process.stderr.readline())[1]
                with build_opener(ProxyHandler({})).open(f"{url}/login", timeout=300) as response:
                    assert b"Phacobox" in response.read()
            finally:
                process.kill()


@pytest.mark.slow
def test_kills(tmp_path):
    assert kill_test.run_kills(tmp_path, count=5)["passed"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", faults.FAULT_CHECKS)
def test_faults(tmp_path, fault):
    if fault == "full_disk" and os.geteuid():
        pytest.skip("mounting a small disk needs root")
    faults.FAULT_CHECKS[fault](tmp_path)
