"""Checks that a directory is the intended destination of this unit's backup."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from phacobox.backup.repository import KEY_FILE
from phacobox.errors import InputError
from phacobox.storage.json_document import JsonDocument
from phacobox.storage.store import Store
from phacobox.util.files import lock_file

FSTAB_FILE, MOUNTS_FILE = Path("/etc/fstab"), Path("/proc/self/mounts")
SYSTEMD_UNIT_DIRECTORY = Path("/etc/systemd/system")
HISTORY_FILE = "backups.json"


class BackupHistory(JsonDocument):
    directories: list[str] = []  # that have held this unit's backup, as URIs
    restored_revisions: list[str] = []  # of other units' backups, which this unit may continue


def load_history(store: Store) -> BackupHistory:
    return BackupHistory.load_or_default(store.private_directory / HISTORY_FILE)


@contextmanager
def edit_history(store: Store) -> Iterator[BackupHistory]:
    with lock_file(store.private_directory / "backups.lock"):
        history = load_history(store)
        original = history.model_copy(deep=True)
        yield history
        if history != original:
            history.save(store.private_directory / HISTORY_FILE)


def check_destination(store: Store, directory: Path, *, start_new: bool) -> None:
    """Raise InputError if a backup in `directory` would be written to the wrong disk."""
    path = directory.resolve()
    if path.is_relative_to(store.data_directory):
        raise InputError(f"{directory}: a backup must lie outside the data directory")
    has_key = (path / KEY_FILE).exists()  # First, since it triggers an automount.
    for mount_point in _list_configured_mount_points() - _read_mount_table(MOUNTS_FILE):
        if path.is_relative_to(mount_point) and mount_point != Path("/"):
            raise InputError(f"{directory}: {mount_point} is a mount point, and is not mounted")
    if not (has_key or start_new) and path.as_uri() in load_history(store).directories:
        raise InputError(
            f"{directory}: it held this unit's backup, and now has no {KEY_FILE}. "
            "Mount the disk, or give --new to start a new backup there"
        )


def _list_configured_mount_points() -> set[Path]:
    mount_points = _read_mount_table(FSTAB_FILE)
    for unit_file in SYSTEMD_UNIT_DIRECTORY.glob("*.mount"):
        with suppress(OSError):
            mount_points.update(map(Path, re.findall(r"(?m)^Where=(.+)", unit_file.read_text())))
    return mount_points


def _read_mount_table(file: Path) -> set[Path]:
    """Read the mount points of a file in fstab(5) format, which escapes spaces in octal."""
    table = os.fsdecode(file.read_bytes()) if file.exists() else ""
    fields = re.findall(r"(?m)^[ \t]*[^#\s]\S*[ \t]+(/\S*)[ \t]+(?!autofs)\S", table)
    paths = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), text) for text in fields)
    return {Path(path).resolve() for path in paths}
