"""Implements the jobs of `storage.job_queue`. Each can be killed at any point and run again."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from phacobox.admin.audit_log import DETECTION_ACTOR, AuditLog
from phacobox.admin.model_registry import require_configured_segmenter
from phacobox.analysis.aspect_ratio import estimate_width_scale
from phacobox.analysis.frame_analyser import FrameAnalysis
from phacobox.analysis.pipeline import observe_missing_frames, observe_video
from phacobox.analysis.verification.verifier import FlagVerifier
from phacobox.cases import segment_assembly
from phacobox.cases.editing import split_operations
from phacobox.cases.reports import create_case_pipeline, refresh_report, write_case_report
from phacobox.cases.retention import strip_images
from phacobox.cases.video_cache import clear_video_cache
from phacobox.cases.vlm_monitor import record_vlm_outcome
from phacobox.config.schema import Config
from phacobox.storage.annotations import ANNOTATIONS_FILE
from phacobox.storage.case import VIDEO_FILE, Case
from phacobox.storage.case_directory import CaseDirectory
from phacobox.storage.disk_space import get_available_bytes, is_recording_paused
from phacobox.storage.job_queue import INFERENCE_JOBS, JobName
from phacobox.storage.segment_buffer import OBSERVATIONS_SUFFIX, SEGMENT_SUFFIX
from phacobox.storage.store import CaseNotFoundError, Store
from phacobox.surgery.complications.verification_result import VERIFICATION_FILE
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import OBSERVATIONS_FILE
from phacobox.util.files import fsync_path
from phacobox.video.concat import Clip, ConcatResult, concatenate
from phacobox.video.reader import VideoReader
from phacobox.video.seek import make_interval_reader
from phacobox.vision.segmenter import Segmenter

# Stored observations contain this text, and catching up removes it by comparison.
CATCHING_UP_NOTICE = "Part of this case is still being analysed, so these results will change."
DISK_FULL_NOTICE = "Part of this case has no video, because the disk was full."
INTERRUPTED_NOTICE = "Part of this case has no video, because recording was interrupted."


class JobRunner:
    """`threads` limits inference. `progress` receives the completed fraction of a long job."""

    def __init__(
        self,
        store: Store,
        config: Config,
        threads: int | None = None,
        progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        self._store, self._config, self._threads, self._progress = store, config, threads, progress
        self._cut_ids: list[str] = []
        self._handlers: dict[JobName, Callable[[CaseDirectory], None]] = {
            "gather": self._report_live_observations,
            "report": lambda directory: refresh_report(store, directory.id),
            "video": self._assemble_video,
            "erase": self._erase_sources,
            "strip": lambda directory: strip_images(store, directory.id),
            "analyse": self._analyse_missing_frames,
            "reanalyse": self._analyse_video,
            "second_look": self._verify_flags,
        }

    def run_pending_jobs(self, case_id: str) -> list[str]:
        """Run all jobs of the case, and of those that are cut from it. Return the latter's ids."""
        self._cut_ids = []
        for id in chain([case_id], self._cut_ids):
            with suppress(CaseNotFoundError):
                while todo := self._store.get_case_directory(id).load_case().todo:
                    self.run_job(id, todo[0])
        return self._cut_ids

    def run_job(self, case_id: str, job: JobName) -> None:
        self._handlers[job](self._store.get_case_directory(case_id))

    def _report_live_observations(self, directory: CaseDirectory) -> None:
        """Also gives a running case its provisional report."""
        buffer = self._store.segment_buffer
        with self._store.edit_case(directory.id) as case:
            assert case.span
            case.duration_s = buffer.get_duration_s(case.span)
            chunks = buffer.list_files(case.span, OBSERVATIONS_SUFFIX)
            observations = segment_assembly.assemble_observations(chunks, case)
            unanalysed_count, unrecorded_count = segment_assembly.count_unmatched_frames(
                observations, buffer.list_files(case.span, SEGMENT_SUFFIX), case.span
            )
            frame_count = len(observations.frames)
            if unrecorded_count > 0.01 * frame_count and not case.is_running:
                is_full = is_recording_paused(self._store)
                case.add_notices(DISK_FULL_NOTICE if is_full else INTERRUPTED_NOTICE)
            if unanalysed_count and not case.is_running:
                case.queue_jobs("analyse")
            observations.source.notices = case.notices.copy()
            if case.is_running or unanalysed_count > 0.05 * frame_count:
                observations.source.notices.append(CATCHING_UP_NOTICE)
            if frame_count:
                write_case_report(directory, case, observations, changed=True)
            case.complete_jobs("gather", "report")

    def _assemble_video(self, directory: CaseDirectory) -> None:
        with self._store.create_staging_directory() as staging_directory:
            video = staging_directory / VIDEO_FILE
            if result := self._write_video(directory, directory.load_case(), video):
                fsync_path(video)
            with self._store.edit_case(directory.id) as case:
                if "video" not in case.todo:  # Another process has done it.
                    return
                case.complete_jobs("video")
                case.queue_jobs("erase")
                if not result:
                    case.video_removed = True
                    case.complete_jobs(*INFERENCE_JOBS)
                    return
                video.replace(directory.path / VIDEO_FILE)
                clear_video_cache(directory)
                case.duration_s = case.duration_s if case.span else result.duration_s
                case.add_notices(*result.notices)
                if result.resized and case.kind == "case":
                    case.complete_jobs("analyse")
                    case.queue_jobs("reanalyse")

    def _write_video(self, directory: CaseDirectory, case: Case, file: Path) -> ConcatResult | None:
        if case.span:
            return segment_assembly.assemble_video(self._store.segment_buffer, case, file)
        clips = [Clip(directory.path / p.file, p.start_s, p.end_s, p.at_s) for p in case.parts]
        root = self._store.data_directory
        if sum(clip.file.stat().st_size for clip in clips) > get_available_bytes(root):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(root))
        if all(part.at_s is None for part in case.parts):  # An import, not a split or a merge.
            scale = self._get_width_scale(directory, VideoReader([clip.file for clip in clips]))
            clips = [replace(clip, width_scale=scale) for clip in clips]
        return concatenate(clips, file, case.simulated)

    def _get_width_scale(self, directory: CaseDirectory, video: VideoReader) -> float:
        """The stored video must have the shape of any results that were imported with it."""
        if not (observations := directory.load_observations()):
            # The shipped model is enough, so the video does not wait for a configured one.
            segmenter = Segmenter(None, self._config.segmentation.backend, threads=self._threads)
            return estimate_width_scale(video, segmenter)
        width, height = next(video.read_frames()).size
        sizes = observations.frames["size"][:1].tolist()
        return next((x / width for x, y in sizes if y == height), 1.0)

    def _erase_sources(self, directory: CaseDirectory) -> None:
        """Erase the segments or parts from which the video was assembled."""
        if directory.load_case().kind == "withheld":
            return self._store.delete_case(directory.id)
        with self._store.edit_case(directory.id) as case:
            if directory.has_lost_video():  # The sources are the only copy.
                return case.queue_jobs("video")
            if case.span:
                self._store.segment_buffer.erase_span(case.span, case.id)
            for part in case.parts:
                (directory.path / part.file).unlink(missing_ok=True)
            case.parts = []
            case.complete_jobs("erase")
        files = directory.path / OBSERVATIONS_FILE, directory.path / ANNOTATIONS_FILE
        if case.video_removed and not any(map(Path.exists, files)):  # Started without a signal.
            self._store.delete_case(case.id)
        return None

    def _analyse_missing_frames(self, directory: CaseDirectory) -> None:
        if not (known := directory.load_observations()):
            return self._analyse_video(directory)
        if known.later_case_starts_s:
            return self._save_analysis(directory, known, is_complete_pass=False)
        known.source.notices = [x for x in known.source.notices if x != CATCHING_UP_NOTICE]
        video, segmenter = directory.path / VIDEO_FILE, self._load_segmenter()
        observations = observe_missing_frames(video, known, segmenter, self._progress)
        return self._save_analysis(directory, observations, is_complete_pass=False)

    def _analyse_video(self, directory: CaseDirectory) -> None:
        video = VideoReader([directory.path / VIDEO_FILE])

        def report_progress(analysis: FrameAnalysis) -> None:
            self._progress(analysis.frame.time_s / video.expected_duration_s)

        # Only a new import is cut: other boundaries were set live or by a person.
        case, is_analysed = directory.load_case(), (directory.path / OBSERVATIONS_FILE).exists()
        is_new_import = case.origin == "import" and not (is_analysed or case.split_from)
        pause_s = self._config.cases.pause_minutes * 60 if is_new_import else None
        observations = observe_video(video, self._load_segmenter(), [report_progress], pause_s)
        notices = case.notices + observations.source.notices
        observations.source.notices = list(dict.fromkeys(notices))
        self._save_analysis(directory, observations, is_complete_pass=True)

    def _save_analysis(
        self, directory: CaseDirectory, observations: Observations, is_complete_pass: bool
    ) -> None:
        with self._store.edit_case(directory.id) as case:
            if is_complete_pass:
                (directory.path / VERIFICATION_FILE).unlink(missing_ok=True)
                case.complete_jobs("reanalyse")
            case.complete_jobs("analyse", "report")
            if directory.load_annotations().steps is not None:  # A person took it as one case.
                observations.later_case_starts_s = []
            if observations.later_case_starts_s:  # The cut completes it, even after a crash.
                case.queue_jobs("analyse")
            write_case_report(directory, case, observations, changed=True)
        if observations.later_case_starts_s:
            later_ids = split_operations(self._store, case.id)[1:]
            self._cut_ids += later_ids
            event = DETECTION_ACTOR, "split", case.id, f"into {', '.join([case.id, *later_ids])}"
            AuditLog(self._store).record_event(*event, required=False)

    def _verify_flags(self, directory: CaseDirectory) -> None:
        observations = Observations.load(directory.path / OBSERVATIONS_FILE)
        reader = make_interval_reader([directory.path / VIDEO_FILE], [0.0])
        case, config = directory.load_case(), self._config
        verifier = FlagVerifier(
            reader,
            self._load_segmenter(),
            config.second_look,
            self._progress,
            self._store.site_directory,
            config.privacy.get_regions(case.started_at),
        )
        result = create_case_pipeline(directory, case).verify_flags(observations, verifier)
        missed = result.vlm_missed and bool(config.second_look.vlm_url)
        record_vlm_outcome(self._store, directory.id, missed)
        with self._store.edit_case(directory.id) as case:
            write_case_report(directory, case, observations, changed=False)
            case.complete_jobs("second_look")

    def _load_segmenter(self) -> Segmenter:
        return require_configured_segmenter(self._config.segmentation, self._threads)
