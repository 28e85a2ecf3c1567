import threading
from contextlib import nullcontext

import pytest

from phacobox.box import health_probes, host
from phacobox.box.console import normalise_recovery_key
from phacobox.box.updates import choose_version, describe_rollback
from phacobox.errors import InputError
from phacobox.service.ipc.messages import CaptureStatus


@pytest.mark.parametrize(
    ("offered", "installed", "chosen"),
    [
        (["1.9", "1.10"], [], "1.10"),
        (["1.1", "1.2"], [], None),
        (["1.3"], ["1.3"], None),  # Rolled back, with the USB drive still in.
        (["1.3", "1.3.1"], ["1.3"], "1.3.1"),
        ([], [], None),
    ],
)
def test_only_a_newer_and_untried_version_is_chosen(offered, installed, chosen):
    assert choose_version(offered, "1.2", installed) == chosen


def test_rollback_is_reported_until_a_newer_version_runs():
    assert (
        describe_rollback("1.9", ["1.9", "1.10"])
        == "Update 1.10 failed and was rolled back to 1.9."
    )
    assert describe_rollback("1.11", ["1.10", "1.11"]) == ""


@pytest.mark.parametrize(
    "busy", [{"case_id": "a-case"}, {"eye_in_view": True}, {"skip": "skipping"}]
)
def test_wait_for_no_case_blocks_while_a_patient_is_present(unit, busy):
    idle = unit.status.live
    unit.status.live = idle.model_copy(update=busy)
    waiter = threading.Thread(
        target=health_probes.wait_for_no_case, args=[unit.data_directory, 0.02], daemon=True
    )
    waiter.start()
    waiter.join(0.5)
    assert waiter.is_alive()
    unit.status.live = idle
    waiter.join(60)
    assert not waiter.is_alive()


def test_starting_service_defers_an_update_and_a_failed_one_does_not(unit, tmp_path):
    unit.status.live.ready, unit.status.uptime_s = False, 5
    assert health_probes.may_have_active_case(unit.data_directory)
    unit.status.uptime_s = 600
    assert not health_probes.may_have_active_case(unit.data_directory)
    assert not health_probes.may_have_active_case(tmp_path / "no-service")


def test_live_signal_without_analysis_defers_an_update(unit):
    unit.status.capture = CaptureStatus(signal="live")
    assert not health_probes.may_have_active_case(unit.data_directory)
    unit.status.healthy = False
    assert health_probes.may_have_active_case(unit.data_directory)
    unit.status.capture = CaptureStatus(signal="no_signal")
    assert not health_probes.may_have_active_case(unit.data_directory)


@pytest.mark.parametrize(
    ("listen", "address"),
    [
        ("[::]:443 (Stream)", ("127.0.0.1", 443)),
        ("0.0.0.0:8443 (Stream)", ("127.0.0.1", 8443)),
        ("10.0.0.5:443 (Stream)", ("10.0.0.5", 443)),
    ],
)
def test_site_address_comes_from_the_socket_unit(monkeypatch, listen, address):
    monkeypatch.setattr(health_probes, "get_unit_property", lambda *_: listen)
    assert health_probes.get_site_address.__wrapped__() == address


def test_recovery_key_ignores_case_and_spacing():
    assert normalise_recovery_key(" CBDEFGHI jkln rtuv\t") == "cbdefghi-jklnrtuv"


@pytest.mark.parametrize(
    ("before", "after", "is_kept"),
    [
        ("live", "live", True),
        ("live", "no_signal", False),
        ("live", "no_device", False),
        ("no_signal", "no_device", False),
        ("no_signal", "live", True),
        ("no_device", "no_device", True),
        ("off", "off", True),
    ],
)
def test_update_is_unhealthy_if_capture_regresses(monkeypatch, unit, before, after, is_kept):
    for name in ("IMAGE_DIRECTORY", "STATE_DIRECTORY"):
        monkeypatch.setattr(host, name, unit.data_directory)
    replacements = {
        "DATA_DIRECTORY": unit.data_directory,
        "POLL_INTERVAL_S": 0,
        "get_unit_property": lambda *_: "",
        "get_site_address": lambda: (),
        "request_health": lambda: health_probes.HealthResponse(True, ""),
    }
    for name, value in replacements.items():
        monkeypatch.setattr(health_probes, name, value)
    unit.status.capture = CaptureStatus(signal=before)
    health_probes.save_capture_baseline()
    unit.status.capture = CaptureStatus(signal=after)
    with nullcontext() if is_kept else pytest.raises(InputError, match="worked before the update"):
        health_probes.wait_for_health(timeout_s=0)
