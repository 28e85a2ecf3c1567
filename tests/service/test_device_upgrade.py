from pathlib import Path

import pytest

from phacobox.capture.devices import CaptureDevice
from phacobox.config.loader import load_config, update_snapshot
from phacobox.service import device_upgrade
from phacobox.storage.case import Case
from phacobox.storage.store import Store


@pytest.mark.parametrize(
    ("names", "has_cases", "is_first_start", "expected"),
    [
        (["Integrated Camera", "AV TO USB2.0"], True, True, "/dev/video1"),
        (["AV TO USB2.0"], False, True, "auto"),
        (["AV TO USB2.0"], True, False, "auto"),
        (["USB Camera"], True, True, "auto"),
        (["AV TO USB2.0", "Cam Link 4K"], True, True, "auto"),
    ],
)
def test_only_the_device_that_captured_before_the_upgrade_is_named(
    tmp_path, monkeypatch, names, has_cases, is_first_start, expected
):
    found = [CaptureDevice(Path(f"/dev/video{index}"), name) for index, name in enumerate(names)]
    monkeypatch.setattr(device_upgrade, "find_devices", lambda: found)
    store = Store(tmp_path)
    store.add_case(Case(origin="capture" if has_cases else "import"))
    if not is_first_start:
        update_snapshot(tmp_path)
    device_upgrade.keep_previous_device(store)
    assert load_config(tmp_path).config.capture.device == expected
