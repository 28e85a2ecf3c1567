"""Restores a backup onto the same unit or another. Safe while the service runs."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from phacobox.admin.audit_log import AUDIT_FILE
from phacobox.backup.create import RESTORED_DIRECTORY, BackupOutcome, ProgressWrapper
from phacobox.backup.destination import edit_history
from phacobox.backup.repository import CASE_ENTRIES, DELETED_ENTRIES, UNIT_ENTRY, BackupRepository
from phacobox.config.loader import CONFIG_FILE, get_last_device, load_config, save_config
from phacobox.config.privacy import PrivacySettings
from phacobox.errors import InputError
from phacobox.storage.annotations import ANNOTATIONS_FILE
from phacobox.storage.case import CASE_FILE, VIDEO_FILE, Case, list_case_ids
from phacobox.storage.case_directory import DAMAGED_FILES_DIRECTORY, CaseDirectory
from phacobox.storage.disk_space import require_disk_space
from phacobox.storage.job_queue import INFERENCE_JOBS
from phacobox.storage.store import Store
from phacobox.surgery.result_schema import OBSERVATIONS_FILE
from phacobox.util.files import fsync_path
from phacobox.util.ids import generate_id
from phacobox.video.reader import VideoReader


def restore_backup(
    store: Store,
    directory: Path,
    passphrase: str,
    only: Sequence[str] = (),
    progress: ProgressWrapper = list,
) -> BackupOutcome:
    """Add what the store lacks, and overwrite nothing.

    A deleted case, or video that retention removed, is restored only if `only` names it.
    """
    reader = _BackupReader(store, BackupRepository(directory, passphrase), is_named=bool(only))
    outcome = reader.outcome
    groups = (DELETED_ENTRIES, CASE_ENTRIES) if only else (CASE_ENTRIES,)
    entries = {id: f"{group}/{id}" for group in groups for id in list_case_ids(directory / group)}
    if unknown_ids := set(only) - set(entries):
        raise InputError(f"{directory}: it holds no case {min(unknown_ids)}")
    case_ids = list(filter(reader.needs_restore, dict.fromkeys(only) or entries))
    outcome.skipped_count = len(only or entries) - len(case_ids)
    try:
        reader.restore_unit(has_cases=bool(case_ids))
    except InputError as error:
        outcome.errors.append(str(error))
    for case_id in progress(case_ids):
        try:
            reader.restore_case(case_id, entries[case_id])
            outcome.case_count += 1
        except InputError as error:
            outcome.errors.append(str(error))
    return outcome


class _BackupReader:
    def __init__(self, store: Store, repository: BackupRepository, is_named: bool) -> None:
        self.outcome = BackupOutcome()
        self._store, self._repository, self._is_named = store, repository, is_named
        self._now_s, self._backup_time_s = store.get_elapsed_s(), 0.0

    def needs_restore(self, case_id: str) -> bool:
        local = CaseDirectory(self._store.cases_directory / case_id)
        if not local.path.exists():
            return self._is_named or not (self._store.deleted_directory / case_id).exists()
        if not local.is_readable() or local.has_lost_video():
            return True
        return self._is_named and local.load_case().video_removed

    def restore_unit(self, has_cases: bool) -> None:
        with self._store.create_staging_directory() as staging_directory:
            restored = staging_directory / UNIT_ENTRY
            manifest, damaged_paths = self._repository.extract_entry(UNIT_ENTRY, restored)
            self.outcome.add_damaged_files(self._repository.directory / UNIT_ENTRY, damaged_paths)
            self._backup_time_s, privacy = manifest.elapsed_s, load_config(restored).config.privacy
            if not self._is_named:
                _adapt_config(self._store, restored, self.outcome)
                for file in sorted(path for path in restored.rglob("*") if path.is_file()):
                    self._restore_unit_file(file, file.relative_to(restored))
                with edit_history(self._store) as history:
                    revisions = {*history.restored_revisions, manifest.revision}
                    history.restored_revisions = sorted(revisions)
        if has_cases and _merge_privacy_regions(self._store, privacy):
            self.outcome.notes.append("The backup's blanked regions were added to this unit's")

    def restore_case(self, case_id: str, entry: str) -> None:
        store, entry_directory = self._store, self._repository.directory / entry
        size_bytes = sum(file.stat().st_size for file in entry_directory.iterdir())
        require_disk_space(store.data_directory, size_bytes, f"case {case_id}")
        with store.create_staging_directory() as staging_directory:
            restored = CaseDirectory(staging_directory / case_id)
            manifest, damaged_paths = self._repository.extract_entry(entry, restored.path)
            self.outcome.add_damaged_files(entry_directory, damaged_paths)
            case = _salvage_case(restored, damaged_paths) if damaged_paths else restored.load_case()
            # Retention must not immediately remove a case that was named, or has lost its star.
            backup_time_s = max(self._backup_time_s, manifest.elapsed_s)
            age_s = backup_time_s - case.stored_at_s
            case.stored_at_s = self._now_s - (0 if self._is_named or damaged_paths else age_s)
            if case.retained_until_s is not None:  # It is on the other unit's retention clock.
                case.retained_until_s += self._now_s - backup_time_s
            case.video_removed = case.video_removed and not restored.find_video()
            case.complete_jobs(*(() if case.video_removed else ("strip",)))
            case.save(restored.path / CASE_FILE)
            (store.deleted_directory / case_id).unlink(missing_ok=True)
            if (store.cases_directory / case_id).exists():
                with store.lock_case(case_id) as local:
                    self._repair_case(local, restored)
            else:
                store.exchange_cases(staging_directory, add=[case_id])

    def _repair_case(self, local: CaseDirectory, restored: CaseDirectory) -> None:
        """Replace only what is unreadable or missing: the other local files may be newer."""
        was_readable = local.is_readable()
        for name, load in (
            (ANNOTATIONS_FILE, local.load_annotations),
            (CASE_FILE, local.load_case),
        ):
            try:
                load()
            except InputError:
                (damaged_directory := local.path / DAMAGED_FILES_DIRECTORY).mkdir(exist_ok=True)
                (local.path / name).rename(damaged_directory / f"{generate_id()}-{name}")
            except FileNotFoundError:
                continue
        for path in sorted(restored.path.iterdir(), key=lambda path: path.name == CASE_FILE):
            if path.name != VIDEO_FILE and not (local.path / path.name).exists():
                path.rename(local.path / path.name)
        case, video = local.load_case(), restored.find_video()
        if video and not local.find_video() and (self._is_named or not case.video_removed):
            video.rename(local.path / VIDEO_FILE)
            case.video_removed, case.stored_at_s = False, self._now_s
            case.complete_jobs("strip")
        elif was_readable:
            raise InputError(f"{self._repository.directory}: it holds no video of case {local.id}")
        case.save(local.path / CASE_FILE)

    def _restore_unit_file(self, file: Path, path: Path) -> None:
        """If the unit has a different file, the backup's is stored under restored/."""
        root = self._store.data_directory
        aside = root / RESTORED_DIRECTORY / str(path).removeprefix(f"{RESTORED_DIRECTORY}/")
        target = root / path if path.parts[0] in ("site", CONFIG_FILE) else aside
        copy_count = 0
        while target.exists():
            if _is_contained_in(file, target):
                return
            copy_count += 1
            target = aside if copy_count == 1 else aside.with_name(f"{copy_count}-{aside.name}")
        if copy_count:
            self.outcome.notes.append(f"This unit keeps its own {path}; the backup's is {target}")
        target.parent.mkdir(0o700, parents=True, exist_ok=True)
        file.replace(target)
        fsync_path(target.parent)


def _salvage_case(restored: CaseDirectory, damaged_paths: list[str]) -> Case:
    """Return a case that is consistent with the intact files, and regenerates derived ones."""
    video = restored.find_video()
    if CASE_FILE in damaged_paths:
        duration_s = VideoReader([video]).expected_duration_s if video else 0.0
        case = Case(id=restored.id, origin="import", duration_s=duration_s)
    else:
        case = restored.load_case()
    case.add_notices(f"Restored from a backup that had lost {', '.join(damaged_paths[:5])}.")
    if not video and not (
        case.parts and all((restored.path / p.file).exists() for p in case.parts)
    ):
        case.video_removed = True
        case.complete_jobs("video", *INFERENCE_JOBS)
    if case.kind == "case":
        needs_analysis = OBSERVATIONS_FILE in damaged_paths and not case.video_removed
        case.queue_jobs("analyse" if needs_analysis else "report")
    return case


def _adapt_config(store: Store, restored: Path, outcome: BackupOutcome) -> None:
    if (restored / CONFIG_FILE).exists() and not (store.data_directory / CONFIG_FILE).exists():
        # The other unit's device is not here, and its rule must not remove this one's video.
        rule = {"retention": {"rule": None}} if list_case_ids(store.cases_directory) else {}
        device = load_config(restored).config.capture.device
        if device not in ("auto", "none"):
            device = get_last_device(store.data_directory)
            outcome.notes.append(f'The capture device is now "{device}". Check it under Settings')
        with suppress(InputError):  # An invalid file is restored unchanged, and means safe mode.
            save_config(restored, {"capture": {"device": device}} | rule)


def _merge_privacy_regions(store: Store, restored: PrivacySettings) -> bool:
    """Return whether any region was added."""
    local, changes = dict(load_config(store.data_directory).config.privacy), {}
    for key, regions in restored:
        if missing_regions := [region for region in regions if region not in local[key]]:
            changes[key] = local[key] + missing_regions
    if changes:
        save_config(store.data_directory, {"privacy": changes})
    return bool(changes)


def _is_contained_in(restored: Path, local: Path) -> bool:
    """Whether the files are equal, or `local` is an audit log that has since been appended to."""
    with restored.open("rb") as old, local.open("rb") as new:
        same = all(block == new.read(len(block)) for block in iter(lambda: old.read(1 << 20), b""))
        return same and (restored.name == AUDIT_FILE or not new.read(1))
