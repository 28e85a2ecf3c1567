"""Imports video files into the store."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, time
from pathlib import Path

from phacobox.errors import InputError
from phacobox.iol.biometry import Biometry
from phacobox.storage.annotations import ANNOTATIONS_FILE, CaseAnnotations, StepAnnotation
from phacobox.storage.case import CASE_FILE, Case, SourcePart
from phacobox.storage.disk_space import require_disk_space
from phacobox.storage.index_schema import OLDEST_FIRST
from phacobox.storage.store import Store
from phacobox.surgery.complications.verification_result import VERIFICATION_FILE, VerificationResult
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import OBSERVATIONS_FILE, RESULT_FILE, CaseResult, read_result
from phacobox.util.files import atomic_write, fsync_path
from phacobox.video.fingerprint import compute_fingerprint, read_creation_time
from phacobox.video.reader import VideoReader

MAX_PARTS = 100
NOON = time(12)  # for a date without a time: the same date in neighbouring time zones


class DuplicateRecordingError(InputError):
    def __init__(self, file: Path, cases: list[Case]) -> None:
        ids = ", ".join(case.id for case in cases)
        super().__init__(f"{file}: this recording is stored already, as case {ids}")
        self.case_id = cases[0].id
        self.unfinished_ids = [case.id for case in cases if case.todo]


def import_recording(
    store: Store,
    parts: Sequence[Path],
    annotations: CaseAnnotations | None = None,
    *,
    started_at: datetime | None = None,
    results: Path | None = None,
    move: bool = False,
) -> str:
    """Store the consecutive `parts` of one recording, queue its jobs and return its case id.

    `results` is an output directory of `phacobox analyze`, which replaces analysis. `move` takes
    the files instead of copying them.
    """
    if not 0 < len(parts) <= MAX_PARTS:
        raise InputError(f"a case has from 1 to {MAX_PARTS} video files")
    video = VideoReader(parts)
    case = Case(
        origin="import",
        started_at=started_at.astimezone() if started_at else read_creation_time(parts[0]),
        # The clock stops while the unit is not served, and cases of one date sort by this.
        stored_at_s=max(store.get_elapsed_s(), store.get_newest_storage_time_s() + 0.001),
        duration_s=video.expected_duration_s,
        simulated=video.simulated,
        fingerprint=compute_fingerprint(parts),
        parts=[SourcePart(file=f"part-{number}") for number in range(len(parts))],
    )
    case.add_notices(*video.generate_part_notices())
    _reject_duplicate(store, case, parts[0])
    size = sum(part.stat().st_size for part in parts)
    require_disk_space(store.data_directory, size if move else 2 * size, parts[0])
    annotations = annotations.model_copy(deep=True) if annotations else CaseAnnotations()
    with store.create_staging_directory() as staging_directory:
        directory = staging_directory / case.id
        directory.mkdir()
        case.queue_jobs("video", "report" if results else "analyse")
        if results:
            _import_results(results, directory, case)
            result = read_result(results / RESULT_FILE)
            _import_annotations(result, annotations, results)
            with suppress(ValueError):  # The result has no date.
                day = date.fromisoformat(result["date"] or "")
                if not started_at:
                    case.started_at = combine_date_with_time(day, case.started_at)
        for source, part in zip(parts, case.parts, strict=True):
            if move:
                fsync_path(Path(shutil.move(source, directory / part.file)))
            else:
                _copy_file(source, directory / part.file)
        annotations.save(directory / ANNOTATIONS_FILE)
        case.save(directory / CASE_FILE)
        store.exchange_cases(staging_directory, add=[case.id])
    return case.id


def combine_date_with_time(day: date, known: datetime | None) -> datetime:
    """Return `known` if it falls on `day`, otherwise noon of `day`."""
    if known and known.astimezone().date() == day:
        return known
    return datetime.combine(day, NOON).astimezone()


def _reject_duplicate(store: Store, case: Case, file: Path) -> None:
    """A recording that was split may be imported again once a part of it has been deleted."""
    condition = f"fingerprint = ? AND NOT video_removed ORDER BY {OLDEST_FIRST}"
    stored = list(store.load_cases(condition, [case.fingerprint]))
    missing_s = case.duration_s - sum(other.duration_s for other in stored)
    if stored and (missing_s < 1 or not stored[0].split_from):
        raise DuplicateRecordingError(file, stored)


def _copy_file(source: Path, target: Path) -> None:
    """shutil.copyfile would name `source` in the error of a failed write."""
    with source.open("rb") as reader, atomic_write(target) as temporary_path:  # noqa: SIM117
        with temporary_path.open("wb") as writer:
            shutil.copyfileobj(reader, writer, 1 << 20)


def _import_results(results: Path, directory: Path, case: Case) -> None:
    observations = Observations.load(results / OBSERVATIONS_FILE)
    analysed_s, duration_s = observations.source.duration_s, case.duration_s
    if abs(analysed_s - duration_s) > 2 + 0.01 * analysed_s:
        lengths = f"{analysed_s:.0f} s of video, and this recording has {duration_s:.0f} s"
        raise InputError(f"{results}: these results are of {lengths}")
    observations.save(directory / OBSERVATIONS_FILE)
    if observations.later_case_starts_s:
        case.queue_jobs("analyse")  # which cuts it into cases
    if verification := VerificationResult.load(results / VERIFICATION_FILE):
        verification.save(directory / VERIFICATION_FILE)


def _import_annotations(result: CaseResult, annotations: CaseAnnotations, results: Path) -> None:
    """Fill the empty fields of `annotations` with the options that `analyze` was given."""
    annotations.surgeon = annotations.surgeon or result["surgeon"] or ""
    if (stored_biometry := result.get("biometry")) and not annotations.biometry:
        biometry = Biometry.from_json(stored_biometry)
        if annotations.eye not in ("", biometry.eye):
            raise InputError(f"{results}: its biometry is of the other eye")
        annotations.biometry, annotations.lens = biometry.to_json(), result.get("lens")
        annotations.eye = "OS" if biometry.eye == "OS" else "OD"
    if result["steps_given"] and annotations.steps is None:
        annotations.steps = [StepAnnotation.from_result(step) for step in result["steps"]]
    if result["limbus_measured"]:
        annotations.limbus_mm = annotations.limbus_mm or result["limbus_mm"]
    if result["technique"] == "msics":
        annotations.technique = annotations.technique or "msics"
