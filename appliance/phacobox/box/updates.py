"""Installs the newest signed RAUC bundle from a USB drive, between cases."""

import json
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from phacobox.box import host, usb_drives
from phacobox.box.health_probes import CaptureLevel, save_capture_baseline, wait_for_no_case
from phacobox.errors import InputError
from phacobox.util.files import write_file

NOTICE_FILE = host.RUNTIME_DIRECTORY / "update-notice"
INSTALLED_DIRECTORY = host.STATE_DIRECTORY / "updates"  # One empty file per installed version.
MAX_BUNDLES = 20
IDLE_PERIOD_S = 30


def run_updater() -> None:
    try:
        _install_update()
    except InputError as error:
        _show_notice(str(error))


def get_notice() -> str:
    rollback = describe_rollback(host.get_version(), _list_installed_versions())
    return host.read_optional_text(NOTICE_FILE) or rollback


def find_rolled_back_version() -> str | None:
    """Return None while NOTICE_FILE exists, because an update may be waiting for its reboot."""
    newest = choose_version(_list_installed_versions(), host.get_version(), installed=())
    return None if NOTICE_FILE.exists() else newest


def retry_update() -> None:
    """Make the rolled-back version eligible for one more attempt, and start the updater."""
    if version := find_rolled_back_version():
        (INSTALLED_DIRECTORY / version).unlink()
        host.read_command_output("systemctl", "start", "--no-block", "phacobox-update.service")
        print(f"Update {version} starts once its USB drive is in. Leave the camera on.")


def describe_rollback(running: str, installed: Iterable[str]) -> str:
    newest = max([running, *installed], key=_parse_version)
    return "" if newest == running else f"Update {newest} failed and was rolled back to {running}."


def choose_version(offered: Iterable[str], running: str, installed: Iterable[str]) -> str | None:
    """Exclude `installed` versions, so that a drive left in does not cause an update loop."""
    newer = [v for v in {*offered} - {*installed} if _parse_version(v) > _parse_version(running)]
    return max(newer, key=_parse_version, default=None)


def read_signed_version(bundle: Path) -> str:
    command = ["rauc", "info", "--output-format=json", str(bundle)]
    process = subprocess.run(command, capture_output=True, text=True)
    version = "" if process.returncode else json.loads(process.stdout)["version"] or ""
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)*", version):
        print(process.stderr)
        cause = "it is damaged, or not signed with this unit's key"
        raise InputError(f"The update {bundle.name!a} was refused: {cause}.")
    return version


def _install_update() -> None:
    slot = host.read_optional_text(host.RUNTIME_DIRECTORY / "slot").removeprefix("SLOT=")
    if subprocess.run([host.IMAGE_DIRECTORY / "boot-slots", "on-trial", slot]).returncode == 0:
        return  # The other slot is the only one known to work, so it must not be overwritten.
    with usb_drives.mount_drives() as drives:
        if not (found := _find_newest_bundle(drives)):
            return
    _show_notice(f"Update {found[0]} starts when no case is running. Leave the USB drive in.")
    wait_for_no_case(idle_s=IDLE_PERIOD_S)
    with usb_drives.mount_drives() as drives:
        if not (found := _find_newest_bundle(drives)):
            raise InputError("The USB drive was removed, so no update was installed.")
        version, bundle = found
        _show_notice(f"Installing update {version}. Leave the USB drive in.")
        # If the power fails before the reboot below, the camera may be off at the next boot.
        save_capture_baseline(CaptureLevel.DEVICE_FOUND)
        if subprocess.run(["rauc", "install", bundle], stdout=subprocess.DEVNULL).returncode:
            raise InputError(f"Update {version} could not be written. Copy it to the drive again.")
    write_file(INSTALLED_DIRECTORY / version, "")
    advice = "Leave the camera as it is. The unit restarts when no case is running."
    _show_notice(f"Update {version} is installed. {advice}")
    wait_for_no_case()
    save_capture_baseline()
    subprocess.run(["systemctl", "reboot"], check=True)


def _find_newest_bundle(drives: list[Path]) -> tuple[str, Path] | None:
    # macOS adds a ._NAME file beside each file that it copies.
    bundles = sorted(bundle for drive in drives for bundle in drive.glob("[!.]*.raucb"))
    if len(bundles) > MAX_BUNDLES:
        raise InputError(f"The USB drive holds over {MAX_BUNDLES} updates. Remove the old ones.")
    offered, last_error = {}, None
    for bundle in bundles:
        try:
            offered[read_signed_version(bundle)] = bundle
        except InputError as error:
            last_error = error
    running, installed = host.get_version(), _list_installed_versions()
    if version := choose_version(offered, running, installed):
        return version, offered[version]
    if last_error:
        raise last_error
    if offered and not describe_rollback(running, installed):
        _show_notice(f"Version {running} is running, and the USB drive has nothing newer.")
    return None


def _list_installed_versions() -> list[str]:
    return [file.name for file in INSTALLED_DIRECTORY.glob("[0-9]*")]


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)]


def _show_notice(message: str) -> None:
    print(message, flush=True)
    NOTICE_FILE.write_text(message, encoding="utf-8")
