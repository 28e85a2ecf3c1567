"""USB drives, mounted only while in use."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from phacobox.box import host

# Each further file system would expose more kernel code to an untrusted drive.
FILE_SYSTEMS = ("vfat", "exfat")
SETUP_DRIVE_LABEL = "PHACOBOOT"  # Excluded because desktops hide its EFI partition.
MOUNT_OPTIONS = "nosuid,nodev,noexec,noatime,umask=0077"


def list_partitions() -> dict[str, str]:
    """Return the file system type of each usable partition, by device path."""
    listed = host.read_command_output("lsblk", "--json", "--tree", "-o", "PATH,TRAN,FSTYPE,LABEL")
    disks = [disk for disk in json.loads(listed)["blockdevices"] if disk["tran"] == "usb"]
    parts = [part for disk in disks for part in disk.get("children", [disk])]
    parts = [part for part in parts if part["label"] != SETUP_DRIVE_LABEL]
    return {part["path"]: part["fstype"] for part in parts if part["fstype"] in FILE_SYSTEMS}


@contextmanager
def mount_drives() -> Iterator[list[Path]]:
    with ExitStack() as stack:
        mount_points = []
        for device, kind in list_partitions().items():
            directory = Path(tempfile.mkdtemp(prefix="drive-", dir=host.RUNTIME_DIRECTORY))
            stack.callback(directory.rmdir)
            command = ["mount", "-t", kind, "-o", MOUNT_OPTIONS, device, str(directory)]
            if subprocess.run(command).returncode == 0:
                stack.callback(host.read_command_output, "umount", "--lazy", directory)
                mount_points.append(directory)
        yield mount_points


def create_unit_directory(mount_point: Path) -> Path:
    """Each unit has its own directory, so that a fleet can share one drive."""
    directory = mount_point / "phacobox-units" / host.normalise_identifier(host.get_serial_number())
    directory.mkdir(parents=True, exist_ok=True)
    return directory
