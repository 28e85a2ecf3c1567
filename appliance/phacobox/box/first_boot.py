"""Provisions the system image from a USB drive, and exports the recovery key to that drive."""

import subprocess
import time
from pathlib import Path

from phacobox.admin.accounts import AccountStore
from phacobox.box import host, usb_drives
from phacobox.box.host import DATA_DIRECTORY, STATE_DIRECTORY
from phacobox.box.provisioning.apply import AlreadyProvisionedError, provision_unit
from phacobox.box.provisioning.schema import ProvisioningPlan, read_plan
from phacobox.errors import InputError
from phacobox.storage.store import Store
from phacobox.util.files import write_file
from phacobox.util.privileges import run_as_owner

FILE_NAMES = ("phacobox.toml", "phacobox.toml.txt")  # Notepad appends .txt.
DONE_FILE = "provisioned"
USB_DRIVE_TIMEOUT_S = 10


def run_first_boot() -> None:
    subprocess.run(["udevadm", "settle"])
    deadline_s = time.monotonic() + USB_DRIVE_TIMEOUT_S
    while not usb_drives.list_partitions() and time.monotonic() < deadline_s:
        time.sleep(1)
    DATA_DIRECTORY.chmod(0o700)
    subprocess.run(["chown", "phacobox:", DATA_DIRECTORY], check=True)
    with usb_drives.mount_drives() as drives:
        identifiers = host.list_identifiers()
        notice = provision_from_drives(drives, identifiers, DATA_DIRECTORY, STATE_DIRECTORY)
    print(notice)
    host.PROVISIONING_NOTICE_FILE.write_text(notice, encoding="utf-8")


def provision_from_drives(
    drives: list[Path], identifiers: list[str], data_directory: Path, state_directory: Path
) -> str:
    """Return the console notice. An invalid file leaves no DONE_FILE, so the next boot retries."""
    files = [file for drive in drives for name in FILE_NAMES if (file := drive / name).is_file()]
    try:
        if len(files) > 1:
            raise InputError(f"there is more than one {FILE_NAMES[0]}")
        plan = read_plan(files[0], identifiers) if files else ProvisioningPlan()
        lines = provision_unit(plan, next(iter(identifiers), ""), data_directory, state_directory)
    except AlreadyProvisionedError:
        notice = "The unit has an account already, so it is not provisioned from a USB drive."
    except (InputError, OSError) as error:
        cause = str(error).replace(f"{files[0].parent}/", "") if files else str(error)
        return f"Not provisioned: {cause}. Correct this, and restart the unit."
    else:
        notice = "No USB drive had a phacobox.toml, so the unit has its default settings."
        if files:
            notice = _write_record(files[0].parent, lines, data_directory, state_directory)
    write_file(state_directory / DONE_FILE, "")
    return notice


def _write_record(
    drive: Path, messages: list[str], data_directory: Path, state_directory: Path
) -> str:
    lines = [f"Serial number: {host.get_serial_number()}", *messages]
    with run_as_owner(data_directory):
        if code := AccountStore(Store(data_directory)).get_setup_code():
            lines.append(f"Setup code, for the first teacher: {code}")
    if key := host.read_optional_text(state_directory / host.RECOVERY_KEY_FILE):
        lines.append(f"Recovery key: {key}")
        lines.append("It opens the unit's disk. Move this file to a safe place.")
    # Timestamped, because an earlier record may hold the only key to another disk.
    name = time.strftime("receipt-%Y%m%d-%H%M%S.txt")
    try:
        file = usb_drives.create_unit_directory(drive) / name
        write_file(file, "\n".join(lines) + "\n")
    except OSError as error:
        # The messages may hold an invitation code, so the console shows them only on request.
        write_file(state_directory / host.RECORD_FILE, "\n".join(messages), 0o600)
        cause = f"the USB drive cannot be written ({error.strerror})"
        return f"Provisioned, but {cause}. Type c for the record."
    host.mark_key_saved(data_directory, state_directory)
    return f"Provisioned. The USB drive has the record and recovery key: {file.relative_to(drive)}"
