"""Buffers all live video and its observations in short files, until cases are assembled from them.

Each start of the service is a run with its own directory, and times count from the run's start.
A file is named for the interval that it covers, and appears only when complete.
"""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from phacobox.errors import InputError
from phacobox.storage.case import BufferSpan, list_case_ids
from phacobox.surgery.observations import Observations, merge_observations, slice_observations
from phacobox.util.files import fsync_path, write_file

SEGMENT_SUFFIX, OBSERVATIONS_SUFFIX = ".ts", ".npz"
FILE_NAME_PATTERN = re.compile(r"(\d+\.\d{4})-(\d+\.\d{4})-(\d+)-(\d+x\d+)(\.ts|\.npz)")


@dataclass(frozen=True, order=True)
class SegmentFile:
    """A one-second video segment, or a chunk of a few seconds' observations."""

    start_s: float
    end_s: float
    frames: int
    size: str
    file: Path

    @property
    def is_video(self) -> bool:
        return self.file.suffix == SEGMENT_SUFFIX

    @property
    def byte_count(self) -> int:
        try:
            return self.file.stat().st_size
        except FileNotFoundError:
            return 0

    def belongs_to(self, span: BufferSpan) -> bool:
        """A video segment is never cut, so it belongs to the span in which it starts."""
        end_s = math.inf if span.end_s is None else span.end_s
        if self.is_video:
            return span.start_s <= self.start_s < end_s
        return span.start_s < self.end_s and self.start_s < end_s


def format_segment_name(
    start_s: float, end_s: float, frames: int, size: tuple[int, int], suffix: str
) -> str:
    return f"{start_s:012.4f}-{end_s:012.4f}-{frames}-{size[0]}x{size[1]}{suffix}"


class SegmentBuffer:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def begin_run(self, run: str) -> Path:
        (self.directory / run).mkdir(exist_ok=True)
        fsync_path(self.directory)
        return self.directory / run

    def list_runs(self) -> list[str]:
        return list_case_ids(self.directory)

    def list_files(self, span: BufferSpan, suffix: str = "") -> list[SegmentFile]:
        files = []
        with suppress(FileNotFoundError):
            for path in (self.directory / span.run).iterdir():
                if path.name.endswith(suffix) and (match := FILE_NAME_PATTERN.fullmatch(path.name)):
                    start_s, end_s, frames, size = match.groups()[:4]
                    files.append(SegmentFile(float(start_s), float(end_s), int(frames), size, path))
        return sorted(file for file in files if file.belongs_to(span))

    def get_duration_s(self, span: BufferSpan) -> float:
        limit_s, files = span.end_s or math.inf, self.list_files(span)
        ends_s = [file.end_s if file.is_video else min(file.end_s, limit_s) for file in files]
        return round(max(ends_s, default=span.start_s) - span.start_s, 4)

    def write_playlist(self, span: BufferSpan, case_id: str) -> Path | None:
        """Write an HLS playlist of `span` so far. It is marked VOD, so players start at zero."""
        segments = [file for file in self.list_files(span, SEGMENT_SUFFIX) if file.byte_count]
        if not segments:
            return None
        edges_s = [segment.start_s for segment in segments] + [segments[-1].end_s]
        lengths_s = [end_s - start_s for start_s, end_s in pairwise(edges_s)]
        lines = ["#EXTM3U", "#EXT-X-VERSION:3", "#EXT-X-PLAYLIST-TYPE:VOD"]
        lines.append(f"#EXT-X-TARGETDURATION:{math.ceil(max(lengths_s))}")
        for segment, length_s in zip(segments, lengths_s, strict=True):
            lines += [f"#EXTINF:{length_s:.4f},", segment.file.name]
        file = self.get_playlist_file(span, case_id)
        with suppress(OSError):  # On a full disk the previous playlist remains.
            write_file(file, "\n".join([*lines, "#EXT-X-ENDLIST", ""]))
        return file if file.exists() else None

    def get_playlist_file(self, span: BufferSpan, case_id: str) -> Path:
        return self.directory / span.run / f"{case_id}.m3u8"

    def count_video_bytes(self) -> int:
        runs = (BufferSpan(run=run, start_s=0) for run in self.list_runs())
        return sum(file.byte_count for run in runs for file in self.list_files(run, SEGMENT_SUFFIX))

    def erase_span(self, span: BufferSpan, case_id: str = "") -> None:
        """Observation chunks that extend beyond `span` lose only the part within it."""
        end_s = math.inf if span.end_s is None else span.end_s
        self.get_playlist_file(span, case_id).unlink(missing_ok=True)
        for segment in self.list_files(span):
            if segment.is_video or (span.start_s <= segment.start_s and segment.end_s <= end_s):
                segment.file.unlink(missing_ok=True)
            else:
                _trim_observation_chunk(segment.file, span.start_s, end_s)
        with suppress(FileNotFoundError):
            fsync_path(self.directory / span.run)


def _trim_observation_chunk(file: Path, start_s: float, end_s: float) -> None:
    # If the chunk cannot be rewritten, the neighbouring case reanalyses those frames.
    with suppress(InputError, OSError):
        chunk = Observations.load(file)
        before = slice_observations(chunk, -math.inf, start_s)
        after = slice_observations(chunk, end_s, math.inf)
        remainder = merge_observations([before, after], chunk.source)
        if len(remainder.frames):
            if len(remainder.frames) < len(chunk.frames):
                remainder.save(file)
            return
    file.unlink(missing_ok=True)
