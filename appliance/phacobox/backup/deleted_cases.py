"""Deleted cases stay restorable in a backup's deleted/ for a grace period, or until purged."""

import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from phacobox.backup.repository import CASE_ENTRIES, DELETED_ENTRIES, require_backup
from phacobox.errors import InputError
from phacobox.storage.case import list_case_ids
from phacobox.storage.retention_clock import CLOCK_FILE, DAY_S, RetentionClock
from phacobox.storage.store import Store
from phacobox.util.files import fsync_path, lock_directory

GRACE_PERIOD_DAYS = 30
DELETION_TIME_FILE = "deleted-at.json"


def move_deleted_entries(store: Store, backup_directory: Path, case_ids: Iterable[str]) -> None:
    """Move the entries of `case_ids` to deleted/, except cases that are in the store again."""
    deleted_directory = backup_directory / DELETED_ENTRIES
    for case_id in set(case_ids) & set(list_case_ids(backup_directory / CASE_ENTRIES)):
        if not (store.cases_directory / case_id).exists():
            deleted_directory.mkdir(0o700, exist_ok=True)
            shutil.rmtree(deleted_directory / case_id, ignore_errors=True)
            (backup_directory / CASE_ENTRIES / case_id).rename(deleted_directory / case_id)


def reinstate_entry(backup_directory: Path, case_id: str) -> None:
    deleted = backup_directory / DELETED_ENTRIES / case_id
    if deleted.exists() and not (backup_directory / CASE_ENTRIES / case_id).exists():
        deleted.rename(backup_directory / CASE_ENTRIES / case_id)


def erase_expired_entries(store: Store, backup_directory: Path) -> None:
    """The grace period must pass by the date and, on a served unit, by the retention clock too."""
    elapsed_s, wall_s = store.get_elapsed_s(), time.time()
    for case_id in list_case_ids(backup_directory / DELETED_ENTRIES):
        directory = backup_directory / DELETED_ENTRIES / case_id
        age_s = -1.0
        if deleted_at := RetentionClock.load_if_valid(directory / DELETION_TIME_FILE):
            age_s = wall_s - (deleted_at.wall_s or 0)
            if (store.data_directory / CLOCK_FILE).exists():
                age_s = min(age_s, elapsed_s - deleted_at.elapsed_s)
        if age_s < 0:  # Newly deleted, or a clock has been set back.
            RetentionClock(elapsed_s=elapsed_s, wall_s=wall_s).save(directory / DELETION_TIME_FILE)
        elif age_s >= GRACE_PERIOD_DAYS * DAY_S:
            shutil.rmtree(directory)


def purge_deleted_cases(store: Store, backup_directory: Path, case_ids: Sequence[str]) -> list[str]:
    """Erase deleted cases from the backup now: `case_ids`, or all if it is empty."""
    require_backup(backup_directory)
    with lock_directory(backup_directory):
        tombstones = set(list_case_ids(store.deleted_directory))
        move_deleted_entries(store, backup_directory, tombstones & set(case_ids or tombstones))
        deleted_ids = list_case_ids(backup_directory / DELETED_ENTRIES)
        if unknown_ids := set(case_ids) - set(deleted_ids):
            raise InputError(f"{backup_directory}: it holds no deleted case {min(unknown_ids)}")
        purged_ids = sorted(set(case_ids or deleted_ids))
        for case_id in purged_ids:
            shutil.rmtree(backup_directory / DELETED_ENTRIES / case_id)
            fsync_path(backup_directory / DELETED_ENTRIES)
    return purged_ids
