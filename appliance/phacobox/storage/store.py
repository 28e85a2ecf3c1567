"""The data directory. Any number of threads and processes may use it concurrently."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from phacobox.errors import InputError
from phacobox.storage.annotations import ANNOTATIONS_FILE, CaseAnnotations
from phacobox.storage.case import CASE_FILE, Case, CaseKind
from phacobox.storage.case_directory import CaseDirectory
from phacobox.storage.index import INDEX_FILE, CaseIndex, Parameters, Row
from phacobox.storage.index_schema import OLDEST_FIRST
from phacobox.storage.job_queue import JobName
from phacobox.storage.json_document import JsonDocument
from phacobox.storage.retention_clock import CLOCK_FILE, DAY_S, RetentionClock
from phacobox.storage.segment_buffer import SegmentBuffer
from phacobox.surgery.steps.timeline import validate_steps
from phacobox.util.files import fsync_path, lock_directory, remove_temporary_files
from phacobox.util.ids import ID_PATTERN

TRANSACTION_FILE = "plan.json"
FULL_DISK_BYTES = 10**6
EXEMPTION_GRACE_PERIOD_S = 7 * DAY_S


class CaseNotFoundError(InputError):
    pass


class CaseTransaction(JsonDocument):
    """Once this is saved in a staging directory it is applied, even after a crash."""

    add: list[str] = []
    remove: list[str] = []


class CaseCounts(NamedTuple):
    cases: int
    damaged_cases: int
    failed_cases: int
    queued: int  # waiting for analysis or verification


class Store:
    def __init__(self, data_directory: Path, *, create: bool = True) -> None:
        self.data_directory = root = data_directory.resolve()
        self.cases_directory = root / "cases"
        self.site_directory = root / "site"  # accounts, audit log and models; backed up
        self.private_directory = root / "private"  # this unit's keys; never backed up
        self.deleted_directory = root / "deleted"  # an empty file for each deleted id
        self._scratch_directory = root / "scratch"
        self.segment_buffer = SegmentBuffer(root / "tape")
        if not (create or self.cases_directory.is_dir()):
            raise InputError(f"{data_directory}: not a Phacobox data directory")
        for name in ("", "site", "private", "deleted", "scratch", "tape", "cases"):
            if not (directory := root / name).is_dir():
                directory.mkdir(0o700, parents=True, exist_ok=True)
                fsync_path(directory.parent)
        self._cases_mtime_ns = self.cases_directory.stat().st_mtime_ns
        self.index = CaseIndex(root / INDEX_FILE, self.cases_directory)

    def query(self, sql: str, values: Parameters = ()) -> list[Row]:
        return self.index.query(sql, values)

    def find_case_ids(self, condition: str, values: Parameters = ()) -> list[str]:
        return [row["id"] for row in self.query(f"SELECT id FROM cases WHERE {condition}", values)]

    def list_cases(self, kind: CaseKind = "case") -> list[Row]:
        return self.query(f"SELECT * FROM cases WHERE kind = ? ORDER BY {OLDEST_FIRST}", [kind])

    def has_captured_cases(self) -> bool:
        return bool(
            self.find_case_ids("kind = 'case' AND origin = 'capture' AND NOT simulated LIMIT 1")
        )

    def list_buffered_cases(self) -> list[Case]:
        condition = "busy = 1 AND (state = 'recording' OR instr(todo, 'erase'))"
        return [case for case in self.load_cases(condition) if case.span and case.is_buffered]

    def list_undated_case_ids(self, run: str) -> list[str]:
        return self.find_case_ids("run = ? AND started_at IS NULL", [run])

    def count_cases(self) -> CaseCounts:
        (row,) = self.query(
            """SELECT (SELECT n FROM case_counts WHERE kind = 'case') AS cases,
                (SELECT n FROM case_counts WHERE kind = 'damaged') AS damaged_cases,
                sum(state = 'failed') AS failed_cases,
                sum(instr(todo, 'analyse') OR instr(todo, 'second_look')) AS queued
            FROM cases WHERE busy = 1"""
        )
        return CaseCounts(*(count or 0 for count in row.values()))

    def list_recent_tracking_qualities(self, limit: int) -> list[str]:
        rows = self.query(
            """SELECT tracking_quality FROM cases WHERE +kind = 'case' AND eye_seen
                AND NOT simulated AND tracking_quality IS NOT NULL
            ORDER BY stored_at_s DESC LIMIT ?""",
            (limit,),
        )
        return [row["tracking_quality"] for row in rows]

    def find_ready_jobs(self, jobs: Sequence[JobName]) -> Iterator[tuple[Case, JobName]]:
        """Yield those of `jobs` that can run now, highest priority first."""
        is_ready = " OR ".join("instr(ready_jobs, ?)" for _ in jobs)
        order = "job_priority, origin, stored_at_s"  # Captured cases precede imported ones.
        for case in self.load_cases(f"busy = 1 AND ({is_ready}) ORDER BY {order}", jobs):
            yield from ((case, job) for job in case.list_ready_jobs() if job in jobs)

    def record_job_failure(self, case_id: str, job: JobName) -> None:
        """Count a failure of `job`, unless a full disk is the likely cause."""
        if self.get_free_bytes() > FULL_DISK_BYTES:
            with suppress(InputError, OSError), self.edit_case(case_id) as case:
                case.failures[job] = case.failures.get(job, 0) + 1

    def reset_failed_jobs(self) -> None:
        """Allow failed jobs to be retried, and remove the temporary files of killed ones."""
        for case in self.load_cases("busy = 1"):
            path = self.cases_directory / case.id
            if case.failures or any(path.glob(".*")):
                with suppress(InputError), self.edit_case(case.id) as locked_case:
                    locked_case.failures = {}
                    remove_temporary_files(path)

    def get_case_directory(self, case_id: str) -> CaseDirectory:
        """`case_id` may be untrusted text."""
        if not (re.fullmatch(ID_PATTERN, case_id) and (self.cases_directory / case_id).is_dir()):
            raise CaseNotFoundError(f"there is no case {case_id[:40]!r}")
        return CaseDirectory(self.cases_directory / case_id)

    def find_recording(self, case_id: str) -> Path | None:
        """Return the MP4 or, until that is assembled, an HLS playlist of the segment buffer."""
        directory = self.get_case_directory(case_id)
        if video := directory.find_video():
            return video
        span = directory.load_case().span
        playlist = self.segment_buffer.write_playlist(span, case_id) if span else None
        return playlist or directory.find_video()

    def get_elapsed_s(self) -> float:
        """Read the retention clock. If its file is lost, it resumes from the newest case."""
        clock = RetentionClock.load_if_valid(self.data_directory / CLOCK_FILE)
        return clock.get_elapsed_at(time.time()) if clock else self.get_newest_storage_time_s()

    def get_newest_storage_time_s(self) -> float:
        return self.query("SELECT max(stored_at_s) AS s FROM cases")[0]["s"] or 0.0

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self.data_directory).free

    @contextmanager
    def lock_case_files(self, case_id: str) -> Iterator[CaseDirectory]:
        """Exclude all writers of the case. Not re-entrant."""
        while True:
            directory = self.get_case_directory(case_id)
            with ExitStack() as stack:
                try:
                    descriptor = stack.enter_context(lock_directory(directory.path))
                    if not os.path.samestat(os.fstat(descriptor), directory.path.stat()):
                        continue
                except FileNotFoundError:  # It was deleted or replaced during the wait.
                    continue
                yield directory
                return

    @contextmanager
    def lock_case(self, case_id: str) -> Iterator[CaseDirectory]:
        """Lock the case's files for writing, and reindex them at the end."""
        with self.lock_case_files(case_id) as directory, ExitStack() as stack:
            with suppress(OSError):  # If this process is killed, recovery finds it and reindexes.
                stack.enter_context(self.create_staging_directory())
            stack.callback(self.index.update_cases, case_id)
            yield directory

    @contextmanager
    def edit_case(self, case_id: str) -> Iterator[Case]:
        """Lock and yield the case, and save it if the block succeeds."""
        with self.lock_case(case_id) as directory:
            case = directory.load_case()
            yield case
            case.save(directory.path / CASE_FILE)

    @contextmanager
    def edit_annotations(self, case_id: str) -> Iterator[CaseAnnotations]:
        """Like `edit_case`. A change that affects the report queues its regeneration."""
        with self.lock_case(case_id) as directory:
            annotations = directory.load_annotations()
            original = annotations.model_copy(deep=True)
            yield annotations
            if annotations.steps:
                validate_steps((step.step, step.start_s, step.end_s) for step in annotations.steps)
            case = directory.load_case()
            original_case = case.model_copy(deep=True)
            if annotations.get_report_inputs() != original.get_report_inputs():
                case.queue_jobs("report")
            self.postpone_retention(case, original, annotations)
            if case != original_case:
                case.save(directory.path / CASE_FILE)
            annotations.save(directory.path / ANNOTATIONS_FILE)

    def postpone_retention(self, case: Case, old: CaseAnnotations, new: CaseAnnotations) -> None:
        """Removing a star by mistake must not delete an old video within the minute."""
        if old.is_retention_exempt and not new.is_retention_exempt:
            case.retained_until_s = self.get_elapsed_s() + EXEMPTION_GRACE_PERIOD_S

    def add_case(self, case: Case) -> None:
        with self.create_staging_directory() as staging_directory:
            (staging_directory / case.id).mkdir()
            case.save(staging_directory / case.id / CASE_FILE)
            self.exchange_cases(staging_directory, add=[case.id])

    def delete_case(self, case_id: str) -> None:
        """Remove the case and everything derived from it. A damaged case can be deleted too."""
        with suppress(OSError):  # A killed process may have left a copy of the case.
            self.recover_transactions()
        with self.lock_case(case_id) as directory:
            if directory.is_readable() and directory.load_case().is_running:
                raise InputError("this case is still being recorded; stop or discard it first")
            self.remove_locked_case(case_id)

    def remove_locked_case(self, case_id: str) -> None:
        """Writes no file data, so that it works on a full disk."""
        (self.deleted_directory / case_id).touch()  # First, or after a crash backups would keep it.
        fsync_path(self.deleted_directory)
        directory = CaseDirectory(self.cases_directory / case_id)
        with suppress(InputError, FileNotFoundError):
            case = directory.load_case()
            if case.span and case.is_buffered:
                self.segment_buffer.erase_span(case.span, case_id)
        removed_path = self._scratch_directory / f"deleted-{case_id}"
        with suppress(FileNotFoundError):
            directory.path.rename(removed_path)
        fsync_path(self.cases_directory)
        shutil.rmtree(removed_path, ignore_errors=True)

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield an empty directory on the data disk. It is removed at the end, or by recovery."""
        with ExitStack() as stack:
            with lock_directory(self._scratch_directory, shared=True):
                directory = Path(tempfile.mkdtemp(dir=self._scratch_directory))
                stack.enter_context(lock_directory(directory))
            try:
                yield directory
            finally:
                if not (directory / TRANSACTION_FILE).exists():
                    shutil.rmtree(directory, ignore_errors=True)

    def exchange_cases(
        self, staging_directory: Path, add: Sequence[str], remove: Sequence[str] = ()
    ) -> None:
        """Atomically add the staged cases `add` and delete `remove`, which the caller locks.

        An id that is in both is replaced.
        """
        transaction = CaseTransaction(add=list(add), remove=[id for id in remove if id not in add])
        if remove or len(add) > 1:
            fsync_path(self._scratch_directory)
            transaction.save(staging_directory / TRANSACTION_FILE)
        self._apply_transaction(staging_directory, transaction)

    def recover_transactions(self) -> None:
        """Complete or remove the staging directories of killed processes."""
        with lock_directory(self._scratch_directory):
            for path in self._scratch_directory.iterdir():
                with suppress(BlockingIOError, FileNotFoundError), lock_directory(path, wait=False):
                    self.index.mark_stale()
                    if (path / TRANSACTION_FILE).exists():
                        self._apply_transaction(path, CaseTransaction.load(path / TRANSACTION_FILE))
                    shutil.rmtree(path, ignore_errors=True)
        mtime_ns = self.cases_directory.stat().st_mtime_ns
        if mtime_ns != self._cases_mtime_ns:  # A case directory may have been copied in manually.
            self._cases_mtime_ns = mtime_ns
            self.index.mark_stale()

    def load_cases(self, condition: str, values: Parameters = ()) -> Iterator[Case]:
        for case_id in self.find_case_ids(condition, values):
            with suppress(InputError, FileNotFoundError):
                yield self.get_case_directory(case_id).load_case()

    def _apply_transaction(self, staging_directory: Path, transaction: CaseTransaction) -> None:
        for case_id in transaction.add:
            if (staging_directory / case_id).is_dir():
                with suppress(FileNotFoundError):
                    (self.cases_directory / case_id).rename(staging_directory / f"old-{case_id}")
                (staging_directory / case_id).rename(self.cases_directory / case_id)
        fsync_path(self.cases_directory)
        for case_id in transaction.remove:
            self.remove_locked_case(case_id)
        (staging_directory / TRANSACTION_FILE).unlink(missing_ok=True)
        self.index.update_cases(*transaction.add, *transaction.remove)
