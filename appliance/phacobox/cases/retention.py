"""Deletes video as the retention rule requires. Nothing else deletes stored video unasked."""

import math
import shutil
from collections.abc import Iterator
from contextlib import suppress

from phacobox.admin.audit_log import RETENTION_ACTOR, AuditLog
from phacobox.cases.reports import write_case_report
from phacobox.cases.video_cache import clear_video_cache
from phacobox.config.loader import load_config
from phacobox.config.schema import RetentionSettings
from phacobox.errors import InputError
from phacobox.storage.case import CASE_FILE, VIDEO_FILE, CaseKind
from phacobox.storage.case_directory import (
    DAMAGED_FILES_DIRECTORY,
    REVIEWED_IMAGES_DIRECTORY,
    is_deletable,
)
from phacobox.storage.disk_space import compute_min_free_bytes
from phacobox.storage.job_queue import INFERENCE_JOBS
from phacobox.storage.labels import delete_unfinished_labels
from phacobox.storage.retention_clock import DAY_S
from phacobox.storage.store import FULL_DISK_BYTES, Store
from phacobox.surgery.complications.verification_result import VERIFICATION_FILE, VerificationResult

MAX_DELETIONS_PER_PASS = 20  # so that a newly set rule does not delay a report


def apply_retention(
    store: Store, settings: RetentionSettings, now_s: float, min_free_bytes: int
) -> None:
    for id, kind in _find_expired(store, settings, now_s, min_free_bytes, MAX_DELETIONS_PER_PASS):
        with suppress(InputError):
            remove_video(store, id, kind, now_s)


def count_expired(store: Store, settings: RetentionSettings) -> int:
    """Return how many recordings `settings` would delete if applied now."""
    root = store.data_directory
    recording, total_bytes = load_config(root).config.recording, shutil.disk_usage(root).total
    min_free_bytes = compute_min_free_bytes(total_bytes, None, recording)
    return len(list(_find_expired(store, settings, store.get_elapsed_s(), min_free_bytes, -1)))


def validate_first_rule(store: Store, settings: RetentionSettings | None) -> None:
    """The first account requires a rule. It is not confirmed, so it must delete nothing yet."""
    if not settings or settings.rule == "unset":
        raise InputError("the first account needs a retention rule: by_age, by_space or keep_all")
    if count := count_expired(store, settings):
        advice = "choose keep_all, and change it later in Settings"
        raise InputError(f"that retention rule would delete {count} stored videos now; {advice}")


def _find_expired(
    store: Store, settings: RetentionSettings, now_s: float, min_free_bytes: int, limit: int
) -> Iterator[tuple[str, CaseKind]]:
    if settings.rule not in ("by_age", "by_space"):
        return
    missing_bytes, is_by_space = (
        min_free_bytes - store.get_free_bytes(),
        settings.rule == "by_space",
    )
    # `by_space` spares the last day's video: if that is too much, something else fills the disk.
    case_days = 1 if is_by_space else settings.video_days
    ages: dict[CaseKind, int] = {"footage": settings.footage_days, "case": case_days}
    condition = """kind = ? AND deletable = 1 AND stored_at_s < ?
        AND (retained_until_s IS NULL OR retained_until_s <= ?) ORDER BY stored_at_s LIMIT ?"""
    for kind, days in ages.items():
        for id in store.find_case_ids(condition, [kind, now_s - days * DAY_S, now_s, limit]):
            if is_by_space and kind == "case" and missing_bytes <= 0:
                return
            with suppress(FileNotFoundError):
                missing_bytes -= (store.cases_directory / id / VIDEO_FILE).stat().st_size
            yield id, kind


def remove_video(
    store: Store, case_id: str, kind: CaseKind = "case", now_s: float = math.inf
) -> None:
    """Delete footage entirely. A case keeps its metrics and annotations."""
    with store.lock_case(case_id) as directory:
        case, annotations = directory.load_case(), directory.load_annotations()
        is_postponed = (case.retained_until_s or -math.inf) > now_s
        if case.kind != kind or is_postponed or not is_deletable(case, annotations):
            return  # It has changed since the query.
        if kind == "footage":
            store.remove_locked_case(case_id)
        else:
            if store.get_free_bytes() < FULL_DISK_BYTES:  # Not even case.json could be written.
                (directory.path / VIDEO_FILE).unlink(missing_ok=True)
            case.video_removed = True
            case.complete_jobs(*INFERENCE_JOBS)
            case.queue_jobs("strip")
            case.save(directory.path / CASE_FILE)
    action = "deleted footage" if kind == "footage" else "deleted the video"
    AuditLog(store).record_event(RETENTION_ACTOR, action, case_id, required=False)
    if kind != "footage":
        strip_images(store, case_id)


def strip_images(store: Store, case_id: str) -> None:
    """Delete the video, and every image extracted from it except finished labels."""
    with store.edit_case(case_id) as case:
        if "strip" not in case.todo:  # The video has been restored meanwhile.
            return
        directory = store.get_case_directory(case_id)
        (directory.path / VIDEO_FILE).unlink(missing_ok=True)
        for name in (REVIEWED_IMAGES_DIRECTORY, DAMAGED_FILES_DIRECTORY):
            shutil.rmtree(directory.path / name, ignore_errors=True)
        clear_video_cache(directory)
        delete_unfinished_labels(directory.path)
        if verification := VerificationResult.load(directory.path / VERIFICATION_FILE):
            for flag_verification in verification.looks:
                flag_verification.picture = b""
            verification.save(directory.path / VERIFICATION_FILE)
        if observations := directory.load_observations():
            observations.stills = {}
            write_case_report(directory, case, observations, changed=True)
        case.complete_jobs("strip")
