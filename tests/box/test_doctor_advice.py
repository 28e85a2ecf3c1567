import errno
import os
from types import SimpleNamespace

import pytest

from phacobox.box import host
from phacobox.box.doctor import model_checks, runner, service_checks, system_checks
from phacobox.config.loader import save_config
from phacobox.service.ipc.messages import SIGNAL_TITLES, CaptureStatus


def run_check(data_directory, name):
    return dict(runner.run_checks(data_directory, [name]))[name]


def test_every_capture_state_has_its_own_advice(unit):
    assert service_checks.CAPTURE_FIXES.keys() == SIGNAL_TITLES.keys() - {"live"}
    unit.status.capture = CaptureStatus(signal="off")
    assert "under Settings" in run_check(unit.data_directory, "capture").fix


@pytest.mark.parametrize("name", ["service", "disk", "certificate"])
def test_missing_data_directory_is_named_as_the_cause(tmp_path, name):
    assert f"No service has used {tmp_path}/absent" in run_check(tmp_path / "absent", name).fix


@pytest.mark.parametrize(
    ("code", "user_id", "expected"),
    [
        (errno.EACCES, 1000, "as root"),
        (errno.EACCES, 0, "access to a-file"),
        (errno.ENOSPC, 0, "retention rule"),
        (errno.EIO, 0, "Check the disk"),
    ],
)
def test_advice_follows_from_the_error(monkeypatch, unit, code, user_id, expected):
    def raise_error(_):
        raise OSError(code, os.strerror(code), "a-file")

    monkeypatch.setattr(runner.service_checks.shutil, "disk_usage", raise_error)
    monkeypatch.setattr(runner, "os", SimpleNamespace(geteuid=lambda: user_id))
    assert expected in run_check(unit.data_directory, "disk").fix


@pytest.mark.parametrize(
    ("has_gpu", "can_offload", "is_failure"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
def test_cpu_build_of_the_vlm_fails_beside_a_gpu(
    monkeypatch, unit, tmp_path, has_gpu, can_offload, is_failure
):
    save_config(unit.data_directory, {"second_look": {"models": tmp_path / "models"}})
    vlm = SimpleNamespace(close=lambda: None)
    monkeypatch.setattr(model_checks, "open_vlm", lambda _: vlm)
    for name in ("JETSON_FILE", "NVIDIA_DEVICE"):
        monkeypatch.setattr(model_checks, name, tmp_path if has_gpu else tmp_path / "absent")
    monkeypatch.setattr(host, "read_command_output", lambda *_: str(can_offload))
    result = run_check(unit.data_directory, "models")
    assert (result.verdict == "FAIL") == ("GGML_CUDA=on" in result.fix) == is_failure


@pytest.mark.parametrize(
    ("journal", "verdict"),
    [("", "pass"), ("the local system does not support BPF/cgroup firewalling.", "FAIL")],
)
def test_unenforced_address_filter_fails_isolation(monkeypatch, unit, journal, verdict):
    properties = {"LoadState": "loaded", "IPAddressDeny": "0.0.0.0/0", "IPAddressAllow": ""}
    monkeypatch.setattr(system_checks, "get_unit_property", properties.get)
    monkeypatch.setattr(host, "DATA_DIRECTORY", unit.data_directory)
    monkeypatch.setattr(host, "read_command_output", lambda *_: journal)
    assert run_check(unit.data_directory, "isolation").verdict == verdict
