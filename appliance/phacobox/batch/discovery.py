"""Finds the recordings in an archive."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from phacobox.cohort.loader import MAX_CASES
from phacobox.errors import InputError
from phacobox.util.paths import natural_sort_key
from phacobox.video.part_order import sort_parts

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv", ".3gp"),
    *(".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".vob", ".mxf", ".dv"),
    *(".mod", ".tod", ".m2p", ".f4v", ".h264", ".264", ".hevc", ".h265", ".265"),
)
# Recycle bins and thumbnail caches of Windows, Synology and QNAP.
SYSTEM_DIRECTORIES = (
    *("$recycle.bin", "system volume information", "lost+found"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot"),
)


@dataclass(frozen=True)
class BatchRecording:
    name: str  # The path of its file or directory, relative to the archive.
    parts: tuple[Path, ...]


@dataclass(frozen=True)
class RecordingArchive:
    recordings: list[BatchRecording]
    unreadable: dict[str, str]  # The error message, by directory name.
    skipped: list[str]  # The files that have no video suffix.

    def describe_skipped(self) -> Iterator[str]:
        names_by_suffix = defaultdict(list)
        for name in self.skipped:
            names_by_suffix[Path(name).suffix.lower()].append(name)
        for names in names_by_suffix.values():
            more = f" and {len(names) - 10} more" if len(names) > 10 else ""
            yield f"Skipped, as not a known video type: {', '.join(names[:10])}{more}"


def find_recordings(root: Path, by_folder: bool, excluded: list[Path]) -> RecordingArchive:
    """With `by_folder`, the videos in each subdirectory are the consecutive parts of one case."""
    archive = RecordingArchive([], {}, [])
    for directory, files in _walk_files(root, excluded, archive.unreadable):
        videos = []
        for file in files:
            if file.suffix.lower() in VIDEO_SUFFIXES:
                videos.append(file)
            else:
                archive.skipped.append(file.relative_to(root).as_posix())
        is_one_case = by_folder and videos and directory != root
        cases = {directory: sort_parts(videos)} if is_one_case else {x: [x] for x in videos}
        for path, parts in cases.items():
            archive.recordings.append(
                BatchRecording(path.relative_to(root).as_posix(), tuple(parts))
            )
        if len(archive.recordings) > MAX_CASES:
            raise InputError(f"{root}: over {MAX_CASES:,} recordings; run it on each subdirectory")
    if not archive.recordings:
        no_videos = f"no videos here or below ({', '.join(VIDEO_SUFFIXES)})"
        no_videos = "; ".join([no_videos, *archive.describe_skipped()])
        raise InputError(f"{root}: {archive.unreadable.get('.', no_videos)}")
    return archive


def _walk_files(
    root: Path, excluded: list[Path], unreadable: dict[str, str]
) -> Iterator[tuple[Path, list[Path]]]:
    """Follow symbolic links, and visit each directory once."""
    visited = {directory.resolve() for directory in excluded}

    def record_error(error: OSError) -> None:
        unreadable[Path(error.filename).relative_to(root).as_posix()] = error.strerror or ""

    for path, subdirectories, files in os.walk(root, onerror=record_error, followlinks=True):
        directory = Path(path)
        if (resolved := directory.resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(resolved)
        children = _list_visible(directory, subdirectories)
        subdirectories[:] = [x.name for x in children if x.name.lower() not in SYSTEM_DIRECTORIES]
        yield directory, _list_visible(directory, files)


def _list_visible(directory: Path, names: list[str]) -> list[Path]:
    return sorted((directory / name for name in names if name[0] != "."), key=natural_sort_key)
