"""Cached copies of a case's video for playback. All can be regenerated."""

import logging
import shutil
import threading
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from av import FFmpegError

from phacobox.analysis.eye_region import EyeRegionMask
from phacobox.cases.pseudonymisation import write_masked_video
from phacobox.cases.segment_assembly import assemble_video
from phacobox.config.privacy import PrivacySettings
from phacobox.errors import InputError
from phacobox.storage.case_directory import VIDEO_CACHE_DIRECTORY, CaseDirectory
from phacobox.storage.store import Store
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import OBSERVATIONS_FILE

log = logging.getLogger(__name__)


class VideoCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._assembly_lock, self._masking_lock = threading.Lock(), threading.Lock()
        self._failed_files: set[Path] = set()

    def get_partial_video(self, directory: CaseDirectory) -> Path | None:
        """Return the part of a running case that its provisional report covers."""
        case = directory.load_case()
        if not case.span or not case.duration_s or case.video_removed:
            return None
        file = directory.path / VIDEO_CACHE_DIRECTORY / f"so-far-{case.duration_s:.3f}.mp4"
        case.span.end_s = case.span.start_s + case.duration_s
        with self._assembly_lock:
            if not file.exists():
                write = partial(assemble_video, self._store.segment_buffer, case)
                self._create_copy(directory, file, write)
        return directory.find_video() or (file if file.exists() else None)

    def get_masked_video(self, directory: CaseDirectory, privacy: PrivacySettings) -> Path | None:
        """Return the video masked to the eye, or None while a thread generates it."""
        video, observations_file = directory.find_video(), directory.path / OBSERVATIONS_FILE
        if not video or not observations_file.exists():
            return None
        regions = privacy.get_regions(directory.load_case().started_at)
        version = zlib.crc32(f"{regions} {observations_file.stat().st_mtime_ns}".encode())
        file = directory.path / VIDEO_CACHE_DIRECTORY / f"shared-{version:08x}.mp4"
        if file.exists():
            return file

        def generate_copy() -> None:
            try:
                mask = EyeRegionMask(Observations.load(observations_file).frames, regions)
                self._create_copy(directory, file, partial(write_masked_video, video, mask=mask))
            except (InputError, OSError, FFmpegError) as error:
                self._failed_files.add(file)  # Otherwise every request would retry.
                log.warning("Masking the video of case %s failed: %s", directory.id, error)
            finally:
                self._masking_lock.release()

        if file not in self._failed_files and self._masking_lock.acquire(blocking=False):
            threading.Thread(target=generate_copy, daemon=True).start()
        return None

    def _create_copy(
        self, directory: CaseDirectory, file: Path, write: Callable[[Path], object]
    ) -> None:
        source = directory.find_video()
        with self._store.create_staging_directory() as staging_directory:
            write(temporary_path := staging_directory / file.name)
            with self._store.lock_case(directory.id):
                # The video may have been assembled or removed meanwhile.
                if temporary_path.exists() and directory.find_video() == source:
                    clear_video_cache(directory)
                    file.parent.mkdir()
                    temporary_path.rename(file)


def clear_video_cache(directory: CaseDirectory) -> None:
    shutil.rmtree(directory.path / VIDEO_CACHE_DIRECTORY, ignore_errors=True)
