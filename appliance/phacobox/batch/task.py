"""The analysis of one recording, which is the same on any machine."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from phacobox.analysis.aspect_ratio import estimate_width_scale
from phacobox.analysis.pipeline import CasePipeline, observe_video
from phacobox.analysis.verification.verifier import FlagVerifier
from phacobox.batch.discovery import BatchRecording
from phacobox.batch.metadata import RecordingMetadata
from phacobox.config.verification import VerificationSettings
from phacobox.errors import InputError
from phacobox.video.fingerprint import compute_fingerprint, read_creation_time
from phacobox.video.reader import VideoReader
from phacobox.video.seek import make_interval_reader
from phacobox.vision.segmenter import Segmenter, compute_model_name

MIN_FREE_BYTES = 100 * 10**6


@dataclass(frozen=True)
class AnalysisOptions:
    model: Path | None
    backend: str | None
    verification: VerificationSettings


@dataclass(frozen=True)
class BatchTask:
    recording: BatchRecording
    details: RecordingMetadata
    options: AnalysisOptions

    def __post_init__(self) -> None:
        # Workers do not need the patient reference, and Dask logs a task that fails.
        object.__setattr__(self, "details", self.details.model_copy(update={"patient": ""}))


@dataclass(frozen=True)
class TaskOutcome:
    """Holds the result files as bytes, so that only the parent writes to the output directory."""

    name: str
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    error: str = ""


def create_pipeline(
    directory: Path, recording: BatchRecording, metadata: RecordingMetadata
) -> CasePipeline:
    """The date never comes from the file's mtime, which in an archive is often that of a copy."""
    date = metadata.date
    if not date and (created_at := read_creation_time(recording.parts[0])):
        date = created_at.astimezone().date()
    return CasePipeline(
        directory,
        technique=metadata.technique,
        surgeon=metadata.surgeon or None,
        date=date.isoformat() if date else None,
        extra={"fingerprint": compute_fingerprint(recording.parts)},
    )


def analyse_recording(
    task: BatchTask, scratch_directory: Path, on_progress: Callable[[float], None]
) -> TaskOutcome:
    """`on_progress` receives the fraction done at every frame, and 1 at every flag."""
    options, video = task.options, VideoReader(task.recording.parts)
    if shutil.disk_usage(scratch_directory).free < MIN_FREE_BYTES:  # Fail before the analysis.
        raise InputError(f"{scratch_directory}: the disk is full")
    segmenter = _load_segmenter(options, compute_model_name(options.model))
    video.width_scale = estimate_width_scale(video, segmenter)
    duration_s = video.expected_duration_s
    observations = observe_video(
        video, segmenter, [lambda x: on_progress(min(x.frame.time_s / duration_s, 1))]
    )
    reader = make_interval_reader(video.parts, video.part_starts_s, video.width_scale)
    verifier = FlagVerifier(reader, segmenter, options.verification, lambda _: on_progress(1))
    with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
        pipeline = create_pipeline(Path(directory), task.recording, task.details)
        for _ in pipeline.run_stages(observations, verifier):
            on_progress(1)
        files = {file.name: file.read_bytes() for file in Path(directory).iterdir()}
    return TaskOutcome(task.recording.name, files)


@lru_cache(maxsize=1)
def _load_segmenter(options: AnalysisOptions, _model_name: str) -> Segmenter:
    """The name is in the cache key, because a Dask worker can outlive a change of model."""
    return Segmenter(options.model, options.backend, threads=options.verification.threads)
