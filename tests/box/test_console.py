import subprocess

import pytest

from phacobox.admin.accounts import AccountStore
from phacobox.box import console, console_status, health_probes, host, updates
from phacobox.constants import UNSAVED_KEY_FILE

KEY = "-".join(["cbdefghi"] * 8)


@pytest.fixture
def setup_code(monkeypatch, unit, tmp_path):
    """The setup code of a new unit whose recovery key is unsaved. Nobody presses Enter."""
    monkeypatch.setattr(host, "DATA_DIRECTORY", unit.data_directory)
    monkeypatch.setattr(host, "STATE_DIRECTORY", tmp_path)
    monkeypatch.setattr(host, "read_command_output", lambda *_: "")
    monkeypatch.setattr(health_probes, "get_site_address", lambda: ("", 443))
    monkeypatch.setattr(health_probes, "request_health", lambda *_: None)
    monkeypatch.setattr(console.select, "select", lambda *_: ([], [], []))
    (tmp_path / host.RECOVERY_KEY_FILE).write_text(KEY)
    (unit.data_directory / UNSAVED_KEY_FILE).touch()
    return AccountStore(unit.store).get_setup_code()


@pytest.fixture
def choose(monkeypatch, capsys):
    def run_cryptsetup(command, input, **_):
        return subprocess.CompletedProcess(command, int(input != KEY.encode()))

    def run_action(letter, typed_key=""):
        monkeypatch.setattr(console.getpass, "getpass", lambda _: typed_key)
        monkeypatch.setattr(console.subprocess, "run", run_cryptsetup)
        is_unsaved = console_status.UNSAVED_KEY_NOTICE in console_status.build_status_lines()
        console._run_menu_action(console._build_menu(is_unsaved), letter)
        return capsys.readouterr().out

    return run_action


def test_secrets_are_shown_only_on_request_and_then_cleared(setup_code, choose):
    status_text = "".join(console_status.build_status_lines())
    for letter, secret in (("k", KEY), ("c", setup_code)):
        shown, remaining = choose(letter).split(console.CLEAR_SCREEN)
        assert secret in shown and secret not in remaining + status_text


def test_saving_the_key_allows_capture_and_protects_the_setup_code(unit, setup_code, choose):
    assert "not the key" in choose("w", "wrong")
    assert (unit.data_directory / UNSAVED_KEY_FILE).exists()
    choose("w", KEY.upper())
    assert not (unit.data_directory / UNSAVED_KEY_FILE).exists()
    assert choose("k") == ""
    assert setup_code not in choose("c", "wrong")
    assert setup_code in choose("c", KEY)


def test_rolled_back_update_is_retried_on_request(monkeypatch, tmp_path, setup_code, choose):
    marker, notice_file = tmp_path / "updates/1.3", tmp_path / "update-notice"
    marker.parent.mkdir()
    marker.touch()
    monkeypatch.setattr(updates, "INSTALLED_DIRECTORY", marker.parent)
    monkeypatch.setattr(updates, "NOTICE_FILE", notice_file)
    monkeypatch.setattr(host, "get_version", lambda: "1.2")
    notice_file.write_text("Update 1.3 is installed.")
    assert choose("u") == "" and marker.exists()
    notice_file.unlink()
    assert "Update 1.3 starts" in choose("u") and not marker.exists()
    assert choose("u") == ""
