"""The output directory of a batch. A case is finished once its manifest exists."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from phacobox.analysis.results import replace_files
from phacobox.batch.discovery import BatchRecording
from phacobox.batch.metadata import RecordingMetadata
from phacobox.batch.task import TaskOutcome, create_pipeline
from phacobox.cohort.loader import RECEIPT_FILE
from phacobox.errors import InputError
from phacobox.storage.json_document import JsonDocument
from phacobox.surgery.complications.verification_result import VERIFICATION_FILE
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import OBSERVATIONS_FILE, RESULT_FILE, CaseResult, read_result
from phacobox.util.files import remove_temporary_files, write_file
from phacobox.video.fingerprint import compute_fingerprint

BATCH_FILE, LOCK_FILE, SCRATCH_DIRECTORY = ".batch.json", ".lock", ".scratch"

FileStats = list[tuple[int, int]]  # The size and mtime of each part.


class BatchSettings(JsonDocument):
    by_folder: bool


class ResultManifest(JsonDocument):
    """receipt.json: the inputs from which a result directory was computed."""

    stamp: FileStats
    fingerprint: str
    model: str
    details: RecordingMetadata
    imported_as: list[str] = []  # Case IDs, on any unit.


def read_file_stats(recording: BatchRecording) -> FileStats:
    return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, recording.parts)]


class BatchResultStore:
    def __init__(self, root: Path) -> None:
        self.root, self.scratch_directory = root, root / SCRATCH_DIRECTORY

    def resolve_by_folder(self, requested: bool) -> bool:
        """Keep the first run's --by-folder, because a change would give each video two results."""
        if not (self.root / BATCH_FILE).exists() or not self.list_names():
            return requested
        if not (previous := BatchSettings.load(self.root / BATCH_FILE).by_folder) and requested:
            raise InputError(f"{self.root}: made without --by-folder; choose another --out")
        return previous

    @contextmanager
    def lock_output(self, by_folder: bool) -> Iterator[None]:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        with (self.root / LOCK_FILE).open("a") as lock:  # NFS locks need write access.
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{self.root}: another batch is writing here") from None
            BatchSettings(by_folder=by_folder).save(self.root / BATCH_FILE)
            self.scratch_directory.mkdir(exist_ok=True)
            try:
                yield
            finally:
                shutil.rmtree(self.scratch_directory, ignore_errors=True)

    def list_names(self) -> set[str]:
        return {x.parent.relative_to(self.root).as_posix() for x in self.root.rglob(RECEIPT_FILE)}

    def load_result(self, name: str) -> CaseResult | None:
        with suppress(OSError, InputError):
            return read_result(self.root / name / RESULT_FILE)
        return None

    def load_manifest(self, name: str) -> ResultManifest | None:
        with suppress(OSError, InputError):
            return ResultManifest.load(self.root / name / RECEIPT_FILE)
        return None

    def save_manifest(self, name: str, manifest: ResultManifest) -> None:
        manifest.save(self.root / name / RECEIPT_FILE)

    def load_matching_manifest(self, recording: BatchRecording) -> ResultManifest | None:
        """Recorders reuse file names, so the results of other content are moved to NAME~N."""
        manifest, file_stats = self.load_manifest(recording.name), read_file_stats(recording)
        if manifest and manifest.stamp != file_stats:
            if compute_fingerprint(recording.parts) != manifest.fingerprint:
                if not set(manifest.stamp) < set(file_stats):  # Otherwise a part was added.
                    self._move_aside(self.root / recording.name)
                return None
            manifest.stamp = file_stats
            self.save_manifest(recording.name, manifest)
        return manifest

    def _move_aside(self, directory: Path) -> None:
        """Subdirectories stay, because with --by-folder they hold the results of other cases."""
        paths = (directory.with_name(f"{directory.name}~{number}") for number in count(1))
        target = next(path for path in paths if not (path / RECEIPT_FILE).exists())
        target.mkdir(exist_ok=True)
        for file in sorted(directory.iterdir(), key=lambda x: x.name == RECEIPT_FILE):
            if file.is_file():  # The manifest moves last, so that a rerun finishes the move.
                file.rename(target / file.name)

    def save_outcome(self, outcome: TaskOutcome, manifest: ResultManifest) -> None:
        directory, previous = self.root / outcome.name, self.load_manifest(outcome.name)
        if previous and previous.fingerprint == manifest.fingerprint:
            manifest.imported_as = previous.imported_as
        remove_temporary_files(directory)
        files = {Path(name).name: content for name, content in outcome.files.items()}
        with replace_files(directory, sorted(files, key=lambda x: x == RESULT_FILE)) as paths:
            for name, path in paths.items():
                write_file(path, files[name])
        if VERIFICATION_FILE not in files:
            (directory / VERIFICATION_FILE).unlink(missing_ok=True)
        self.save_manifest(outcome.name, manifest)

    def reuse_result(
        self, recording: BatchRecording, manifest: ResultManifest, metadata: RecordingMetadata
    ) -> bool:
        """Apply `metadata` to the stored result. Return False if it must be analysed again."""
        directory, result = self.root / recording.name, self.load_result(recording.name)
        if not result or result["model"] != manifest.model:
            return False
        if metadata == manifest.details:
            return (directory / OBSERVATIONS_FILE).exists()
        try:
            observations = Observations.load(directory / OBSERVATIONS_FILE)
            pipeline = create_pipeline(directory, recording, metadata)
            findings = pipeline.compute_findings(observations)
        except (InputError, FileNotFoundError):
            return False
        pipeline.write_results(observations, findings, observations_changed=False)
        manifest.details = metadata
        self.save_manifest(recording.name, manifest)
        return True
