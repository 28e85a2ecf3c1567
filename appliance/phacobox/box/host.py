"""Paths on an installed unit, and information about the host."""

import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from phacobox import __version__
from phacobox.constants import UNSAVED_KEY_FILE
from phacobox.util.files import fsync_path

DATA_DIRECTORY = Path("/var/lib/phacobox")
# Only the system image has these.
IMAGE_DIRECTORY = Path("/usr/lib/phacobox")
STATE_DIRECTORY = Path("/data/system")  # On the encrypted partition; root only.
RUNTIME_DIRECTORY = Path("/run/phacobox")
RECOVERY_KEY_FILE = "recovery-key"  # In STATE_DIRECTORY, until the engineer has saved it.
RECORD_FILE = "provisioning-record"  # In STATE_DIRECTORY, if the USB drive was not writable.
PROVISIONING_NOTICE_FILE = RUNTIME_DIRECTORY / "provisioning-notice"

SERIAL_FILES = (
    "class/dmi/id/product_serial",
    "class/dmi/id/board_serial",
    "firmware/devicetree/base/serial-number",
)
# Values that manufacturers leave instead of a serial number.
PLACEHOLDER = re.compile(
    r"default.*|to be filled.*|not .*|none|n/?a|unknown|.*serial.*|0?123456789.?|(.)\1*", re.I
)


def list_identifiers(sysfs: Path = Path("/sys")) -> list[str]:
    """Return the serial numbers, followed by the MAC addresses of the wired interfaces."""
    interfaces = sorted(interface.parent for interface in sysfs.glob("class/net/*/device"))
    files = [sysfs / name for name in SERIAL_FILES]
    files += [path / "address" for path in interfaces if not (path / "wireless").exists()]
    texts = [read_optional_text(file).strip("\0 ") for file in files]
    return [text for text in texts if text and not PLACEHOLDER.fullmatch(text)]


def get_serial_number() -> str:
    return next(iter(list_identifiers()), "unknown")


def normalise_identifier(identifier: str) -> str:
    """Remove case and punctuation. The result is safe in a file name."""
    return re.sub("[^a-z0-9]", "", identifier.lower())


def get_version() -> str:
    return read_optional_text(IMAGE_DIRECTORY / "version") or __version__


def mark_key_saved(data_directory: Path, state_directory: Path) -> None:
    """Allow capture, then delete the key. In the other order, a power cut could block capture."""
    for file in (data_directory / UNSAVED_KEY_FILE, state_directory / RECOVERY_KEY_FILE):
        file.unlink(missing_ok=True)
        fsync_path(file.parent)


def list_ip_addresses() -> list[str]:
    """Return addresses in URL form. Browsers do not accept IPv6 link-local addresses."""
    interfaces = json.loads(read_command_output("ip", "-json", "address", "show", "up") or "[]")
    found = [address for interface in interfaces for address in interface.get("addr_info", [])]
    ipv4 = [a["local"] for a in found if a["family"] == "inet" and a["scope"] != "host"]
    ipv6 = [f"[{a['local']}]" for a in found if a["family"] == "inet6" and a["scope"] == "global"]
    return ipv4 + ipv6


def read_optional_text(file: Path) -> str:
    """Return "" if `file` is absent or unreadable."""
    with suppress(OSError):
        return file.read_text(encoding="utf-8", errors="replace").strip()
    return ""


def read_command_output(*command: str | Path) -> str:
    """Return "" if the program is absent or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        process = subprocess.run(command, capture_output=True, timeout=120, check=True)
        return process.stdout.decode(errors="replace").strip()
    return ""
