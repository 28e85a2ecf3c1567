"""Imports the finished cases of a batch into a unit, with their results."""

from contextlib import suppress

from phacobox.admin.audit_log import CONSOLE_ACTOR, AuditLog
from phacobox.batch.discovery import BatchRecording
from phacobox.batch.metadata import RecordingMetadata
from phacobox.batch.result_store import BatchResultStore
from phacobox.cases import importer
from phacobox.cases.editing import set_case_date
from phacobox.errors import InputError
from phacobox.storage.annotations import CaseAnnotations
from phacobox.storage.disk_space import get_spare_bytes
from phacobox.storage.person_names import make_person_key
from phacobox.storage.store import CaseNotFoundError, Store
from phacobox.video.fingerprint import read_creation_time


class UnitFullError(InputError):
    pass


def import_batch_case(results: BatchResultStore, recording: BatchRecording, store: Store) -> bool:
    """Return whether a case was created. A case that was deleted is never imported again."""
    manifest = results.load_manifest(recording.name)
    assert manifest
    directories = store.cases_directory, store.deleted_directory
    if any((x / case_id).exists() for case_id in manifest.imported_as for x in directories):
        return False
    required_bytes = 2 * sum(size for size, _ in manifest.stamp)  # The copy, and the MP4 from it.
    if required_bytes > get_spare_bytes(store, in_bulk=True):
        cause = f"{recording.name} would use the disk space reserved for new cases"
        raise UnitFullError(f"{store.data_directory}: {cause}")
    metadata, started_at = manifest.details, read_creation_time(recording.parts[0])
    if metadata.date:
        started_at = importer.combine_date_with_time(metadata.date, started_at)
    values = metadata.model_dump(include=set(CaseAnnotations.model_fields), exclude_none=True)
    annotations, directory = CaseAnnotations(**values), results.root / recording.name
    try:
        case_id = importer.import_recording(
            store, recording.parts, annotations, started_at=started_at, results=directory
        )
        AuditLog(store).record_event(CONSOLE_ACTOR, "imported from an archive", case_id)
        is_new = True
    except importer.DuplicateRecordingError as duplicate:
        case_id, is_new = duplicate.case_id, False
    manifest.imported_as = [*manifest.imported_as, case_id]
    results.save_manifest(recording.name, manifest)
    return is_new


def sync_metadata(results: BatchResultStore, name: str, store: Store) -> list[str]:
    """Fill the unit's empty fields, and return the names of those that have another value.

    Those are never overwritten, because users edit them on the unit.
    """
    manifest, conflicts = results.load_manifest(name), []
    assert manifest
    for case_id in manifest.imported_as:
        with suppress(CaseNotFoundError):  # Deleted, or on another unit.
            conflicts += _sync_case_metadata(store, case_id, manifest.details)
    return conflicts


def _sync_case_metadata(store: Store, case_id: str, metadata: RecordingMetadata) -> list[str]:
    directory = store.get_case_directory(case_id)
    started_at = directory.load_case().started_at
    stored = dict(directory.load_annotations(), date=started_at and started_at.astimezone().date())
    given = {key: value for key, value in metadata if value and key in stored}
    if missing := {key: value for key, value in given.items() if not stored[key]}:
        detail = ", ".join(missing)
        AuditLog(store).record_event(CONSOLE_ACTOR, "changed the details", case_id, detail)
        if date := missing.pop("date", None):
            set_case_date(store, case_id, importer.combine_date_with_time(date, None))
        with store.edit_annotations(case_id) as annotations:
            for key, value in missing.items():
                setattr(annotations, key, value)
    return [
        key
        for key, value in given.items()
        if stored[key] and make_person_key(str(value)) != make_person_key(str(stored[key]))
    ]
