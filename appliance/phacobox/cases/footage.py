"""Stores the buffered video that belongs to no case as footage."""

import math
import shutil
from collections.abc import Iterator
from contextlib import suppress

from phacobox.storage.case import BufferSpan, Case
from phacobox.storage.disk_space import get_spare_bytes
from phacobox.storage.retention_clock import convert_wall_time
from phacobox.storage.segment_buffer import SegmentFile
from phacobox.storage.store import Store

MAX_FOOTAGE_DURATION_S, MAX_GAP_S = 1800, 60


def collect_footage(store: Store, run: str, settled_s: float) -> None:
    """In the current `run`, take only video before `settled_s`: a case may claim the rest."""
    for run_id in store.segment_buffer.list_runs():
        before_s = settled_s if run_id == run else math.inf
        segments = store.segment_buffer.list_files(BufferSpan(run=run_id, start_s=0))
        spans = _get_claimed_spans(store, run_id)
        if run_id == run:
            segments = _drop_segments_if_disk_is_low(store, run, segments, before_s)
        if any(_group_unclaimed_segments(segments, spans, before_s)):
            store.recover_transactions()  # A stale index must never turn a case into footage.
            spans = _get_claimed_spans(store, run_id)
        for group in _group_unclaimed_segments(segments, spans, before_s):
            with suppress(FileNotFoundError):  # its case was erased a moment ago
                store.add_case(_create_footage_record(store, group, run_id))
        for segment in segments:
            is_old_chunk = not segment.is_video and segment.end_s < before_s
            if is_old_chunk and not any(map(segment.belongs_to, spans)):
                segment.file.unlink(missing_ok=True)
        if run_id != run and not segments and not spans:
            shutil.rmtree(store.segment_buffer.directory / run_id)


def _drop_segments_if_disk_is_low(
    store: Store, run: str, files: list[SegmentFile], before_s: float
) -> list[SegmentFile]:
    """Keep the remaining space for cases, and return the files that are left.

    Video that live analysis has not seen may hold a case, so it is never dropped.
    """
    chunks = [file for file in files if not file.is_video and file.start_s < before_s]
    if not chunks or get_spare_bytes(store) >= 0:
        return files
    store.recover_transactions()
    spans, dropped = _get_claimed_spans(store, run), set()
    for file in files:
        is_unclaimed = file.end_s < before_s and not any(map(file.belongs_to, spans))
        overlaps = (chunk.start_s < file.end_s and file.start_s < chunk.end_s for chunk in chunks)
        if file.is_video and is_unclaimed and any(overlaps):
            file.file.unlink(missing_ok=True)
            dropped.add(file)
    return [file for file in files if file not in dropped]


def _get_claimed_spans(store: Store, run: str) -> list[BufferSpan]:
    return [case.span for case in store.list_buffered_cases() if case.span and case.span.run == run]


def _group_unclaimed_segments(
    segments: list[SegmentFile], spans: list[BufferSpan], before_s: float
) -> Iterator[list[SegmentFile]]:
    groups: list[list[SegmentFile]] = [[]]
    for segment in (segment for segment in segments if segment.is_video):
        group, is_claimed = groups[-1], any(map(segment.belongs_to, spans))
        if group and (
            is_claimed
            or segment.start_s - group[-1].end_s > MAX_GAP_S
            or segment.start_s - group[0].start_s >= MAX_FOOTAGE_DURATION_S
        ):
            groups.append([])
        if not is_claimed:
            groups[-1].append(segment)
    return (group for group in groups if group and group[-1].end_s < before_s)


def _create_footage_record(store: Store, group: list[SegmentFile], run: str) -> Case:
    return Case(
        kind="footage",
        started_at=convert_wall_time(group[0].file.stat().st_mtime - 1),
        stored_at_s=store.get_elapsed_s(),
        duration_s=round(group[-1].end_s - group[0].start_s, 4),
        span=BufferSpan(run=run, start_s=group[0].start_s, end_s=group[-1].end_s),
        todo=["video", "erase"],
    )
