"""Checks of disk encryption, the clock and network isolation."""

import os
import time

from phacobox.box import host
from phacobox.box.doctor.result import CheckContext, CheckResult
from phacobox.box.health_probes import get_unit_property
from phacobox.storage.retention_clock import convert_wall_time

NO_BPF_MESSAGE = "does not support BPF/cgroup firewalling"  # Logged by systemd.


def check_encryption(context: CheckContext) -> CheckResult:
    directory = context.data_directory
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    device = host.read_command_output("findmnt", "-nfv", "--output", "SOURCE", "--target", existing)
    if "crypt" not in host.read_command_output("lsblk", "-nlso", "TYPE", device).split():
        fix = f"Mount a LUKS volume at {directory}, or use the system image, which creates one."
        return CheckResult("FAIL", "The data is not on a dm-crypt volume.", fix)
    if os.path.lexists(host.STATE_DIRECTORY / host.RECOVERY_KEY_FILE):
        fix = "Type k at the console, write the key down, and confirm it."
        return CheckResult("FAIL", "The recovery key has not been saved.", fix)
    sealed = ", with its key sealed in the TPM" if host.IMAGE_DIRECTORY.is_dir() else ""
    return CheckResult("pass", f"The data is on a dm-crypt volume{sealed}.")


def check_clock(context: CheckContext) -> CheckResult:
    commands = "`timedatectl set-ntp false`, then `timedatectl set-time 'YYYY-MM-DD HH:MM'`"
    fix = f"Name a time server that the unit can reach. Without one, run {commands}."
    if not (now := convert_wall_time(time.time())):
        return CheckResult("FAIL", "The date is not set.", f"{fix} Check the clock's battery.")
    found = f"It is {now.astimezone():%Y-%m-%d %H:%M %Z}"
    if host.read_command_output("timedatectl", "show", "--value", "-pNTPSynchronized") != "yes":
        return CheckResult("warning", f"{found}, not synchronised with a time server.", fix)
    return CheckResult("pass", f"{found}, synchronised with a time server.")


def check_isolation(context: CheckContext) -> CheckResult:
    fix = "Run it from the installer's phacobox.service; `systemctl cat phacobox` shows overrides."
    if context.data_directory != host.DATA_DIRECTORY or get_unit_property("LoadState") != "loaded":
        return CheckResult("warning", "No system service is installed for this directory.", fix)
    if get_unit_property("PrivateNetwork") == "yes":
        if context.config.second_look.vlm_url and context.config.second_look.vlm != "off":
            fix = "Provision vlm_server; with the installer, allow it by `systemctl edit phacobox`."
            return CheckResult("warning", "The service cannot reach its VLM server.", fix)
        return CheckResult("pass", "The service has no network except its listening socket.")
    if "0.0.0.0/0" not in get_unit_property("IPAddressDeny"):
        return CheckResult("FAIL", "Nothing stops the service from opening connections.", fix)
    if NO_BPF_MESSAGE in host.read_command_output("journalctl", "--boot", "--output=cat", "_PID=1"):
        fix = "Use a kernel with CONFIG_CGROUP_BPF, or remove the PrivateNetwork=no override."
        return CheckResult("FAIL", "This kernel cannot enforce IPAddressDeny.", fix)
    allowed = get_unit_property("IPAddressAllow").split()
    found = f"The service may connect to {', '.join(allowed) or 'no address'}."
    if any(not entry.endswith(("/32", "/128")) for entry in allowed if "/" in entry):
        return CheckResult("warning", found, "Allow the VLM server's address, not its network.")
    return CheckResult("pass", found)
