import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "firmware/overlay/usr/lib/phacobox/boot-slots"


class BootSlots:
    def __init__(self, esp):
        self.directory, self.image = esp / "Linux", esp / "boot.efi"
        self.directory.mkdir()
        self.image.write_text("new")
        (self.directory / "phacobox-9-a.efi").write_text("old")

    def __call__(self, *arguments):
        environment = os.environ | {"BOOT_ENTRIES": str(self.directory)}
        process = subprocess.run(
            [SCRIPT, *arguments], env=environment, capture_output=True, text=True
        )
        return None if process.returncode else process.stdout.strip()

    def list_entries(self):
        return {file.name for file in self.directory.iterdir()}

    def install(self, slot):
        """RAUC's steps, after each of which the power may fail."""
        before = self("get-primary")
        for step in [("set-state", slot, "bad"), ("add", slot, self.image)]:
            assert self(*step) == ""
            assert (self("get-primary"), self("get-state", slot)) == (before, "bad")
        assert self("set-primary", slot) == ""


@pytest.fixture
def slots(tmp_path):
    return BootSlots(tmp_path)


def test_an_update_is_on_trial_until_it_is_marked_good(slots):
    slots.install("b")
    assert slots.list_entries() == {"phacobox-9-a.efi", "phacobox-10-b+2.efi"}
    assert (slots("get-primary"), slots("on-trial", "b"), slots("on-trial", "a")) == ("b", "", None)
    (slots.directory / "phacobox-10-b+2.efi").rename(slots.directory / "phacobox-10-b+0-2.efi")
    assert slots("on-trial", "b") == ""  # Its last boot attempt.
    slots("set-state", "b", "good")
    assert (slots("get-primary"), slots("on-trial", "b")) == ("b", None)
    slots.install("a")
    assert slots.list_entries() == {"phacobox-10-b.efi", "phacobox-11-a+2.efi"}
    assert (slots.directory / "phacobox-11-a+2.efi").read_text() == "new"


def test_a_bad_update_leaves_the_old_slot_primary(slots):
    slots.install("b")
    slots("set-state", "b", "bad")
    assert (slots("get-primary"), slots("get-state", "a")) == ("a", "good")
    slots.install("b")
    assert slots.list_entries() == {"phacobox-9-a.efi", "phacobox-10-b+2.efi"}


def test_an_empty_slot_cannot_be_made_primary(slots):
    assert slots("set-primary", "b") is None
    assert slots.list_entries() == {"phacobox-9-a.efi"}


@pytest.mark.parametrize("failing", ["nothing", "load-model", "wait-for-health"])
def test_update_is_kept_only_if_model_and_service_work(slots, tmp_path, failing):
    slots.install("b")
    for name, body in (("python", f'[ "$3" != {failing} ]'), ("systemctl", 'echo "$1"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "BOOT_ENTRIES": slots.directory,
        "BOX_PYTHON": tmp_path / "python",
        "SLOT": "b",
        "HEALTH_TIMEOUT_S": "60",
    }
    output = subprocess.check_output(
        [SCRIPT.with_name("check-boot-health")], env=environment, text=True
    )
    expected = ("b", False) if failing == "nothing" else ("a", True)
    assert (slots("get-primary"), output.endswith("reboot\n")) == expected
