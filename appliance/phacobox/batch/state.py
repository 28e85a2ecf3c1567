"""The status of each recording of a batch, and summary.csv, which has a row for each."""

from collections import Counter
from collections.abc import Mapping

from phacobox.batch.discovery import RecordingArchive
from phacobox.batch.metadata import RecordingMetadata
from phacobox.batch.result_store import BatchResultStore, FileStats, ResultManifest, read_file_stats
from phacobox.batch.task import TaskOutcome
from phacobox.batch.worker_process import describe_error
from phacobox.constants import STEPS, WHOLE_CASE
from phacobox.surgery.complications.kinds import KINDS
from phacobox.surgery.metrics.definitions import HEADLINE_METRICS
from phacobox.surgery.result_schema import CaseResult
from phacobox.tables import write_csv
from phacobox.video.fingerprint import compute_fingerprint

SUMMARY_FILE = "summary.csv"
DONE, FAILED, WAITING, GONE = "done", "failed", "waiting", "recording_gone"
FIELDS = ("date", "surgeon", "technique", "duration_s", "frames_analysed", "eye_seen", "simulated")
METRICS = ("operating_s", *(x for x in HEADLINE_METRICS if x != "duration_s"), "eye_seen_pct")
HEADER = (
    *("case", "status", "problem", *FIELDS, *METRICS),
    *(f"{step}_s" for step in STEPS),
    *(*KINDS, "model", "copy_of", "imported_as", "notices"),
)


class BatchState:
    """Failures are not stored, so each run retries them: an invalid file fails quickly."""

    def __init__(self, results: BatchResultStore, archive: RecordingArchive, model: str) -> None:
        self.results, self.model = results, model
        self.recordings = {recording.name: recording for recording in archive.recordings}
        self.statuses = dict.fromkeys(self.recordings, WAITING)
        self.errors: dict[str, str] = {}
        self.pending: dict[str, tuple[RecordingMetadata, FileStats]] = {}
        self.outdated_count = 0
        for name, cause in archive.unreadable.items():
            self._record_failure(name, f"this directory cannot be read: {cause}")

    def plan_tasks(self, table: Mapping[str, RecordingMetadata], reanalyse_outdated: bool) -> None:
        for name, recording in self.recordings.items():
            try:
                manifest = self.results.load_matching_manifest(recording)
                metadata = manifest.details if manifest else RecordingMetadata()
                metadata = metadata.merge_with(table.get(name, RecordingMetadata()))
                outdated = manifest is not None and manifest.model != self.model
                reusable = not (outdated and reanalyse_outdated)
                if (
                    manifest
                    and reusable
                    and self.results.reuse_result(recording, manifest, metadata)
                ):
                    self.statuses[name] = DONE
                    self.outdated_count += outdated
                else:
                    self.pending[name] = metadata, read_file_stats(recording)
            except OSError as error:
                self._record_failure(name, describe_error(error))

    def record_outcome(self, outcome: TaskOutcome) -> None:
        """A write error propagates and stops the run, because it would affect every case."""
        name, recording, problem = outcome.name, self.recordings[outcome.name], outcome.error
        metadata, file_stats = self.pending.pop(name)
        try:
            fingerprint = "" if problem else compute_fingerprint(recording.parts)
            if not problem and read_file_stats(recording) != file_stats:
                problem = "it changed while it was analysed; is it still being copied?"
        except OSError as error:
            problem = describe_error(error)
        if problem:
            self._record_failure(name, problem)
            return
        manifest = ResultManifest(
            stamp=file_stats, fingerprint=fingerprint, model=self.model, details=metadata
        )
        self.results.save_outcome(outcome, manifest)
        self.statuses[name] = DONE

    def write_summary(self) -> Counter[str]:
        """Return the number of rows with each status."""
        gone = sorted(self.results.list_names() - self.statuses.keys())
        statuses = self.statuses | dict.fromkeys(gone, GONE)
        originals: dict[str, str] = {}
        rows = []
        for name, status in statuses.items():
            row: dict[str, object] = {"case": name, "status": status}
            row["problem"] = self.errors.get(name)
            if status in (DONE, GONE) and (manifest := self.results.load_manifest(name)):
                original = originals.setdefault(manifest.fingerprint, name)
                row["copy_of"] = None if original == name else original
                row["imported_as"] = " ".join(manifest.imported_as)
                if result := self.results.load_result(name):
                    row |= _summarise_result(result)
            rows.append([_format_cell(row.get(column)) for column in HEADER])
        write_csv(self.results.root / SUMMARY_FILE, HEADER, rows)
        return Counter(statuses.values())

    def _record_failure(self, name: str, message: str) -> None:
        if (recording := self.recordings.get(name)) and len(recording.parts) == 1:
            message = message.removeprefix(f"{recording.parts[0]}: ")
        self.statuses[name], self.errors[name] = FAILED, message


def _summarise_result(result: CaseResult) -> dict[str, object]:
    steps = {row["step"]: row for row in result["step_metrics"]}
    whole_case = steps.pop(WHOLE_CASE, {})
    return {
        **{name: result.get(name) for name in (*FIELDS, "model")},
        **{name: whole_case.get(name) for name in METRICS},
        **{f"{step}_s": row["duration_s"] for step, row in steps.items()},
        **dict.fromkeys(KINDS, "not_measured"),
        **{search["kind"]: search["outcome"] for search in result.get("searches", [])},
        "notices": " ".join(result["notices"]),
    }


def _format_cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value
