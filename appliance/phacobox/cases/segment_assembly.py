"""Assembles a case's video and observations from the segment buffer."""

import math
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from phacobox.analysis.pipeline import SAME_FRAME_S
from phacobox.errors import InputError
from phacobox.storage.case import BufferSpan, Case
from phacobox.storage.segment_buffer import SEGMENT_SUFFIX, SegmentBuffer, SegmentFile
from phacobox.surgery.observations import (
    Observations,
    ObservationSource,
    merge_observations,
    slice_observations,
)
from phacobox.video.concat import Clip, ConcatResult, concatenate
from phacobox.video.mpegts import concatenate_segments, is_valid_segment


def assemble_video(segment_buffer: SegmentBuffer, case: Case, video: Path) -> ConcatResult | None:
    """Write `video`. Return None if the buffer has no video of the case."""
    assert case.span
    buffered = segment_buffer.list_files(case.span, SEGMENT_SUFFIX)
    if not (segments := [segment for segment in buffered if is_valid_segment(segment.file)]):
        return None
    start_s, end_s = segments[0].start_s - case.span.start_s, segments[-1].end_s - case.span.start_s
    files = [segment.file for segment in segments]
    concatenate_segments(files, start_s, end_s, video, case.simulated)
    sizes = Counter(segment.size for segment in segments)
    if len(sizes) == 1:
        return ConcatResult()
    # Not every browser plays a file whose frame size changes.
    width, height = map(int, sizes.most_common(1)[0][0].split("x"))
    mixed = video.rename(video.with_name("mixed.mp4"))
    try:
        return concatenate([Clip(mixed)], video, case.simulated, (width, height))
    finally:
        mixed.unlink()


def assemble_observations(chunks: list[SegmentFile], case: Case) -> Observations:
    assert case.span
    start_s, end_s, parts = case.span.start_s, case.span.end_s or math.inf, []
    for chunk in chunks:
        with suppress(InputError, FileNotFoundError):  # Its frames are analysed from the video.
            observations = Observations.load(chunk.file)
            parts.append(slice_observations(observations, start_s, end_s, -start_s))
    source = parts[0].source if parts else ObservationSource()
    source.duration_s, source.simulated = case.duration_s, case.simulated
    source.part_starts_s = [0.0]
    return merge_observations(parts, source)


def count_unmatched_frames(
    observations: Observations, segments: list[SegmentFile], span: BufferSpan
) -> tuple[int, int]:
    """Return the counts of frames recorded but not analysed, and analysed but not recorded."""
    times_s = observations.frames["time_s"] + span.start_s + SAME_FRAME_S / 2
    recorded_counts = np.array([segment.frames for segment in segments])
    starts = np.searchsorted(times_s, [segment.start_s for segment in segments])
    ends = np.searchsorted(times_s, [segment.end_s for segment in segments])
    matched_count = int(np.minimum(recorded_counts, ends - starts).sum())
    return int(recorded_counts.sum()) - matched_count, len(times_s) - matched_count
