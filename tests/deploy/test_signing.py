"""Runs copies of the scripts whose system paths point into a temporary directory."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]


def run_command(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def write_script(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(0o755)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    for name in ("own", "other"):
        run_command(PROJECT / "firmware/make-keys", directory / name, check=True)
    return directory


@pytest.fixture
def root(tmp_path):
    for name in ("pack", "header.sh", "install", "bin/phacobox-upgrade"):
        text = (PROJECT / "deploy" / name).read_text().replace('"$(id -u)"', "0")
        for path in ("/opt/phacobox", "/usr/local", "/var/lib/phacobox"):
            text = text.replace(path, f"{tmp_path}{path}")
        write_script(tmp_path / "usr/local" / name, text)
    return tmp_path


def pack_installer(root, keys):
    write_script(root / "stage/install", "echo installed")
    installer = root / f"{keys.name}.run"
    run_command(root / "usr/local/pack", root / "stage", platform.machine(), keys, installer)
    return installer


def test_upgrade_requires_a_signature_by_the_installed_key(root, keys):
    other, own = pack_installer(root, keys / "other"), pack_installer(root, keys / "own")
    assert run_command("sh", other).stdout == "installed\n"  # No key is installed yet.
    (root / "opt/phacobox").mkdir(parents=True)
    shutil.copy(root / "stage/update.pub", root / "opt/phacobox")
    upgrade, edited = root / "usr/local/bin/phacobox-upgrade", root / "edited.run"
    edited.write_bytes(own.read_bytes().replace(b"set -eu\n", b"echo edited; exit\n", 1))
    assert run_command(upgrade, own).stdout == run_command("sh", own).stdout == "installed\n"
    for command in ((upgrade, other), (upgrade, edited), ("sh", other)):
        process = run_command(*command)
        assert (process.returncode, process.stdout) == (2, "")
        assert "not signed with this unit's key" in process.stderr


@pytest.mark.skipif(not Path("/usr/bin/python3").exists(), reason="needs the system's Python")
@pytest.mark.parametrize(
    ("device_type", "existing_directory", "is_refused"),
    [("part", "", True), ("crypt", "", False), ("part", "var/lib/phacobox/cases", False)],
)
def test_only_a_new_install_requires_encryption(root, device_type, existing_directory, is_refused):
    # The flock stub fails, which stops the script immediately after the encryption check.
    stubs = {"lsblk": f"echo {device_type}", "findmnt": "", "systemctl": "", "flock": "exit 1"}
    for name, command in stubs.items():
        write_script(root / "stubs" / name, f"#!/bin/sh\n{command}\n")
    pins = [f"python-3.{minor}.txt" for minor in range(10, 20)]
    for name in (*pins, "version", "phacobox-1.whl", "system/unit"):
        write_script(root / "usr/local" / name, "1")
    (root / existing_directory).mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PATH": f"{root}/stubs:{os.environ['PATH']}"}
    error = run_command(root / "usr/local/install", env=environment).stderr
    assert ("dm-crypt" if is_refused else "another installer") in error
    assert (root / "opt").exists() != is_refused


@pytest.mark.parametrize("script", ["firmware/build", "deploy/build"])
def test_build_refuses_a_missing_key_directory(tmp_path, script):
    process = run_command(PROJECT / script, "--keys", tmp_path / "typo", "--out", tmp_path / "out")
    assert process.returncode == 2 and "typo" in process.stderr
    assert not any(tmp_path.iterdir())


def test_existing_keys_are_never_replaced(keys):
    assert run_command(PROJECT / "firmware/make-keys", keys / "own").returncode == 2
