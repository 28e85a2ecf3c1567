"""Creates or updates a backup. Safe while the service runs."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from phacobox.admin.accounts import ACCOUNTS_FILE
from phacobox.admin.audit_log import AUDIT_FILE
from phacobox.backup import deleted_cases
from phacobox.backup.destination import check_destination, edit_history
from phacobox.backup.repository import (
    CASE_ENTRIES,
    DELETED_ENTRIES,
    UNIT_ENTRY,
    BackupManifest,
    BackupRepository,
    SourceFiles,
    list_source_files,
)
from phacobox.cases.segment_assembly import assemble_video
from phacobox.config.loader import CONFIG_FILE
from phacobox.errors import InputError
from phacobox.storage.annotations import ANNOTATIONS_FILE
from phacobox.storage.case import CASE_FILE, VIDEO_FILE, Case, list_case_ids
from phacobox.storage.case_directory import DAMAGED_FILES_DIRECTORY
from phacobox.storage.disk_space import get_spare_bytes
from phacobox.storage.store import CaseNotFoundError, Store
from phacobox.surgery.result_schema import OBSERVATIONS_FILE
from phacobox.util.files import lock_directory, remove_temporary_files, write_file
from phacobox.util.ids import generate_id

RESTORED_DIRECTORY = "restored"
# Nothing deletes these files, so if the store lacks one, the backup has the only copy.
PERMANENT_UNIT_FILES = (CONFIG_FILE, f"site/{ACCOUNTS_FILE}", f"site/{AUDIT_FILE}")
PERMANENT_CASE_FILES = (ANNOTATIONS_FILE, OBSERVATIONS_FILE)
TRUNCATED_CASE_WARNING = "This case was still running when the backup was made, and ends there."
SAME_DISK_MESSAGE = "The backup is on the same disk as the data"

ProgressWrapper = Callable[[Sequence[str]], Iterable[str]]


@dataclass
class BackupOutcome:
    case_count: int = 0
    skipped_count: int = 0
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def add_damaged_files(self, entry_directory: Path, paths: list[str]) -> None:
        if paths:
            self.errors.append(f"{entry_directory}: damaged or missing: {', '.join(paths)}")


def create_backup(
    store: Store,
    directory: Path,
    passphrase: str,
    progress: ProgressWrapper = list,
    *,
    start_new: bool = False,
) -> BackupOutcome:
    """Copy what has changed. A case leaves the backup only if it was deliberately deleted."""
    check_destination(store, directory, start_new=start_new)
    writer = _BackupWriter(store, BackupRepository(directory, passphrase, create=True))
    outcome = writer.outcome
    if is_same_disk := directory.stat().st_dev == store.data_directory.stat().st_dev:
        outcome.notes.append(f"{SAME_DISK_MESSAGE}, so it is lost with that disk.")
    with lock_directory(directory):
        remove_temporary_files(directory)
        writer.write_unit()
        # Listed first: a case that is split meanwhile stays until its halves are in the backup.
        deleted_ids = list_case_ids(store.deleted_directory)
        copied_ids: set[str] = set()
        while pending_ids := sorted(set(list_case_ids(store.cases_directory)) - copied_ids):
            for case_id in progress(pending_ids):
                copied_ids.add(case_id)
                with suppress(CaseNotFoundError):
                    has_grown = writer.write_case(case_id)
                    if has_grown and is_same_disk and get_spare_bytes(store, in_bulk=True) < 0:
                        cause = f"{SAME_DISK_MESSAGE}, and uses the space kept for new cases"
                        raise InputError(f"{directory}: {cause}")
        deleted_cases.move_deleted_entries(store, directory, deleted_ids)
        deleted_cases.erase_expired_entries(store, directory)
    if count := len(list_case_ids(directory / DELETED_ENTRIES)):
        period = f"up to {deleted_cases.GRACE_PERIOD_DAYS} days"
        outcome.notes.append(f"Deleted, split or merged cases kept for {period}: {count}")
    return outcome


class _BackupWriter:
    def __init__(self, store: Store, repository: BackupRepository) -> None:
        self.outcome = BackupOutcome()
        self._store, self._repository = store, repository
        unit_id_file = store.private_directory / "unit-id"
        if not unit_id_file.exists():
            write_file(unit_id_file, generate_id())
        self._header = BackupManifest(unit=unit_id_file.read_text())
        self._header.elapsed_s = store.get_elapsed_s()

    def write_unit(self) -> None:
        directory, data_directory = self._repository.directory, self._store.data_directory
        stored = self._repository.read_manifest(UNIT_ENTRY) or self._header
        with edit_history(self._store) as history:
            if not (
                stored.unit == self._header.unit or stored.revision in history.restored_revisions
            ):
                advice = "restore it first, if this unit replaces that one, or give a new directory"
                raise InputError(f"{directory}: this is another unit's backup; {advice}")
            history.directories = sorted({*history.directories, directory.resolve().as_uri()})
        sources = {file.name: file for file in data_directory.glob(CONFIG_FILE)}
        for name in ("site", RESTORED_DIRECTORY):
            sources |= list_source_files(data_directory / name, f"{name}/")
        self._write_entry(UNIT_ENTRY, sources, [*PERMANENT_UNIT_FILES, DAMAGED_FILES_DIRECTORY])

    def write_case(self, case_id: str) -> bool:
        """Return whether anything was written."""
        store, entry = self._store, f"{CASE_ENTRIES}/{case_id}"
        deleted_cases.reinstate_entry(self._repository.directory, case_id)
        with ExitStack() as stack:
            with store.lock_case_files(case_id) as directory:
                if not directory.is_readable() or directory.has_lost_video():
                    message = f"{directory.path}: damaged, so its backup was left unchanged"
                    self.outcome.errors.append(message)
                    return False
                if (case := directory.load_case()).kind == "withheld":
                    return False
                self.outcome.case_count += 1
                sources, keep = list_source_files(directory.path), list(PERMANENT_CASE_FILES)
                if case.video_removed:
                    keep += [VIDEO_FILE, DAMAGED_FILES_DIRECTORY]
                if self._repository.is_up_to_date(entry, sources, keep):
                    return False
                # Files are only ever replaced, so hard links are a consistent snapshot.
                snapshot = stack.enter_context(store.create_staging_directory())
                for path, file in sources.items():
                    (snapshot / path).parent.mkdir(parents=True, exist_ok=True)
                    os.link(file, snapshot / path)
                if case.is_buffered:
                    _assemble_buffered_case(store, case, snapshot)
            self._write_entry(entry, list_source_files(snapshot), keep)
        return True

    def _write_entry(self, entry: str, sources: SourceFiles, keep: Sequence[str]) -> None:
        damaged_paths = self._repository.write_entry(entry, sources, keep, self._header)
        self.outcome.add_damaged_files(self._repository.directory / entry, damaged_paths)


def _assemble_buffered_case(store: Store, case: Case, snapshot: Path) -> None:
    """Make `snapshot` independent of the segment buffer, which is not backed up."""
    if not case.span:
        return
    if case.is_running:
        case.doubtful_end = TRUNCATED_CASE_WARNING
    if not (snapshot / VIDEO_FILE).exists():
        case.duration_s = store.segment_buffer.get_duration_s(case.span)
        if not assemble_video(store.segment_buffer, case, snapshot / VIDEO_FILE):
            case.video_removed, case.todo = True, []
        elif case.kind == "case":
            case.queue_jobs("reanalyse")
    case.span = None
    case.complete_jobs("gather", "video", "erase")
    case.save(snapshot / CASE_FILE)
