"""The console menu. There is no login: the recovery key opens a shell."""

import getpass
import os
import re
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from phacobox.box import console_status, host, updates, usb_drives
from phacobox.errors import InputError

REFRESH_INTERVAL_S = 10
IDLE_TIMEOUT_S = 900
SECRET_TIMEOUT_S = 60
CLEAR_SCREEN = "\033[H\033[2J\033[3J"

Menu = dict[str, tuple[str, Callable[[], None]]]


def run_console() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP):
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, children do not inherit this.
    displayed = ""
    while True:
        lines = console_status.build_status_lines()
        menu = _build_menu(is_key_unsaved=console_status.UNSAVED_KEY_NOTICE in lines)
        choices = [f"  {letter}  {title}" for letter, (title, _) in menu.items()]
        text = "\n".join([*lines, "", *choices, "Type a letter, then Enter: "])
        if text != displayed:
            print(CLEAR_SCREEN + (displayed := text), end="", flush=True)
        if select.select([sys.stdin], [], [], REFRESH_INTERVAL_S)[0]:
            displayed = ""
            with suppress(EOFError, UnicodeError):
                _run_menu_action(menu, input().strip().lower())


def normalise_recovery_key(text: str) -> str:
    """Return `text` in systemd's format: lower case, in groups of eight."""
    return "-".join(re.findall(".{1,8}", host.normalise_identifier(text)))


def _build_menu(is_key_unsaved: bool) -> Menu:
    problem = console_status.read_data_problem()[0]
    if problem == "setup_drive":
        return {"i": ("Install onto this computer's disk", _copy_to_disk)}
    menu: Menu = {"d": ("Check the unit, and save the record to a USB drive", _run_doctor)}
    if is_key_unsaved:
        menu["k"] = "Show the recovery key, to write it down", _show_recovery_key
        menu["w"] = "I have written the recovery key down", _confirm_key_saved
    if console_status.list_access_codes():
        menu["c"] = "Show the setup code", _show_access_codes
    if version := updates.find_rolled_back_version():
        menu["u"] = f"Retry update {version}", updates.retry_update
    if problem == "locked":
        menu["r"] = "Enter the recovery key", _reseal_disk_key
    return menu | {"s": ("Open a shell, with the recovery key", _open_shell)}


def _run_menu_action(menu: Menu, letter: str) -> None:
    if letter in menu:
        try:
            menu[letter][1]()
        except (InputError, OSError) as error:
            print(error)
        print("Press Enter to go back.", flush=True)
        if select.select([sys.stdin], [], [], IDLE_TIMEOUT_S)[0]:
            input()


def _copy_to_disk() -> None:
    subprocess.run([host.IMAGE_DIRECTORY / "copy-to-disk"])


def _run_doctor() -> None:
    with usb_drives.mount_drives() as drives:
        directory = host.RUNTIME_DIRECTORY / "doctor"
        if drives:
            directory = usb_drives.create_unit_directory(drives[0])
        subprocess.run(["phacobox", "doctor", "--out", directory])
    print("The USB drive can be removed." if drives else "Insert a USB drive to keep the record.")


def _read_unsaved_key() -> str:
    return host.read_optional_text(host.STATE_DIRECTORY / host.RECOVERY_KEY_FILE)


def _show_secret(text: str) -> None:
    print(f"{text}\nThis is hidden after {SECRET_TIMEOUT_S} s, or by Enter.", flush=True)
    try:
        if select.select([sys.stdin], [], [], SECRET_TIMEOUT_S)[0]:
            input()
    finally:
        print(CLEAR_SCREEN, end="", flush=True)


def _show_recovery_key() -> None:
    _show_secret(f"Write this down, then confirm it with w:\n{_read_unsaved_key()}")


def _show_access_codes() -> None:
    if not _read_unsaved_key():
        _prompt_for_recovery_key()
    _show_secret("\n".join(console_status.list_access_codes()))


def _confirm_key_saved() -> None:
    key = normalise_recovery_key(getpass.getpass("Type the key from your note (it is hidden): "))
    if key != _read_unsaved_key():
        raise InputError("That is not the key. Type k, and compare it with your note.")
    host.mark_key_saved(host.DATA_DIRECTORY, host.STATE_DIRECTORY)
    print("The unit will not show it again.")


def _reseal_disk_key() -> None:
    key = _prompt_for_recovery_key()
    command = [str(host.IMAGE_DIRECTORY / "data-partition"), "reseal"]
    if subprocess.run(command, input=key.encode()).returncode == 0:
        subprocess.run(["systemctl", "reboot"])


def _open_shell() -> None:
    _prompt_for_recovery_key()
    # The key may belong to a substituted partition, so extend PCR 11 to lock the TPM first.
    subprocess.run(["/usr/lib/systemd/systemd-pcrextend", "shell"], capture_output=True)
    subprocess.run(["systemd-cat", "-t", "phacobox", "echo", "A shell was opened"])
    environment = os.environ | {"TMOUT": str(IDLE_TIMEOUT_S), "PS1": "phacobox# ", "HISTFILE": ""}
    subprocess.run(["bash", "--norc"], env=environment)


def _prompt_for_recovery_key() -> str:
    key = normalise_recovery_key(getpass.getpass("Recovery key: "))
    command = ["cryptsetup", "open", "--test-passphrase", "--disable-external-tokens"]
    command += ["--key-file=-", str(host.RUNTIME_DIRECTORY / "data")]
    if subprocess.run(command, input=key.encode(), capture_output=True).returncode:
        raise InputError("That is not this unit's recovery key.")
    return key
