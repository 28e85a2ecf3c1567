"""Opens a video container, selects its stream and measures its timeline."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, TypeVar

import av
from av.container import InputContainer

from phacobox.errors import InputError
from phacobox.video.timestamps import DEFAULT_FRAME_INTERVAL_S, measure_timeline

# Playlist formats are excluded: they would make FFmpeg open other files and URLs.
ALLOWED_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,asf,flv,mxf,dv,ogg,h264,hevc"
RAW_FORMATS = ("h264", "hevc")
OPEN_OPTIONS = {
    "format_whitelist": ALLOWED_CONTAINERS,
    "protocol_whitelist": "file",
    "merge_pmt_versions": "1",  # An MPEG-TS stream continues when its PID changes.
}
MIN_TRACK_FRACTION = 0.1  # of the longest track's frames; a shorter track is a preview
ORDER_SAMPLE_PACKETS = 64
MAX_MP4_BOXES = 100  # An unfragmented file has about four at the top level.
# Recorders write metadata in any encoding, which PyAV rejects by default before version 19.
PYAV_OPTIONS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}

Result = TypeVar("Result")


@dataclass(frozen=True)
class VideoProbe:
    stream_index: int
    interval_s: float  # nominal time between frames
    duration_s: float
    is_continuous: bool  # time is the timestamp minus a constant, so seeking is valid
    time_scale: float  # real time over playback time; it is applied to the two times above
    has_decode_order: bool  # the presentation timestamps are in decoding order, and unusable
    skipped_track_count: int


def cache_by_file(function: Callable[[Path], Result]) -> Callable[[Path], Result]:
    """Memoise `function` until its file is modified."""
    cached = lru_cache(maxsize=256)(lambda file, _version: function(file))

    def call(file: Path) -> Result:
        stat = file.stat() if file.exists() else None
        return cached(file, stat and (stat.st_ino, stat.st_size, stat.st_mtime_ns))

    return call


def open_container(file: Path, ignore_edit_list: bool = False) -> InputContainer:
    if file.is_dir():
        raise InputError(f"{file}: is a directory; use `phacobox batch` to analyse a directory")
    if not file.is_file():
        raise InputError(f"{file}: {'not a file' if file.exists() else 'no such file'}")
    with file.open("rb") as handle:
        header = handle.read(132)
    if not header:
        raise InputError(f"{file}: the file is empty")
    options = OPEN_OPTIONS | {"ignore_editlist": str(int(ignore_edit_list))}
    try:
        container: InputContainer = av.open(
            f"file:{file.resolve()}", "r", container_options=options, **PYAV_OPTIONS
        )
    except av.FFmpegError as error:
        cause = "not a video in a known format (MP4, MOV, MKV, AVI, MPEG-TS), or damaged"
        if header[4:8] == b"ftyp":
            cause = "this MP4 has no readable index: it was cut off before it was finished"
        elif header[128:] == b"DICM":
            cause = "a DICOM file; export its video as MP4"
        raise InputError(f"{file}: {cause}") from error
    return container


def get_video_stream(container: InputContainer, index: int) -> av.VideoStream:
    return next(stream for stream in container.streams.video if stream.index == index)


def get_format(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


@cache_by_file
def probe_video(file: Path) -> VideoProbe:
    """Headers omit the duration, overstate it after truncation or derive it from a clock that
    was reset. It is therefore always measured, from the timestamps of the packets.
    """
    index, skipped_track_count = _select_stream(file)
    has_decode_order = _has_decode_order(file, index)
    # The edit list of such a file is derived from the wrong timestamps, and hides frames.
    with open_container(file, ignore_edit_list=has_decode_order) as container:
        stream = get_video_stream(container, index)
        if get_format(container) == "mov" and stream.frames and _count_mp4_files(file) > 1:
            advice = "give the original files as parts"  # The demuxer would read only the first.
            raise InputError(f"{file}: several MP4 files joined byte by byte; {advice}")
        rate, scale = stream.guessed_rate, _get_time_scale(container, stream)
        if get_format(container) in RAW_FORMATS and not (rate := stream.codec_context.framerate):
            advice = "add one with `ffmpeg -r RATE -i FILE -c copy case.mp4`"
            raise InputError(f"{file}: this raw stream does not declare its frame rate; {advice}")
        tick_s = scale * float(stream.time_base or 1)
        interval_s = scale * (min(1 / float(rate), 1.0) if rate else DEFAULT_FRAME_INTERVAL_S)
        timestamps_s = [dts and dts * tick_s for dts in _read_dts(container, stream)]
    timeline = measure_timeline(timestamps_s, interval_s)
    return VideoProbe(index, interval_s, *timeline, scale, has_decode_order, skipped_track_count)


def _select_stream(file: Path) -> tuple[int, int]:
    """Return the index of the largest full-length track, and the number of other video tracks."""
    with open_container(file) as container:
        cover_art = av.stream.Disposition.attached_pic
        streams = [
            x for x in container.streams.video if x.codec_context and not x.disposition & cover_art
        ]
        if not streams:
            raise InputError(f"{file}: the file has no video stream that can be decoded")
        counts: Counter[int] = Counter()
        with suppress(av.FFmpegError):
            if len(streams) > 1:
                counts.update(x.stream_index for x in container.demux(streams) if x.size)
        streams = [x for x in streams if counts[x.index] > 1] or streams[:1]  # without stills
        min_count = MIN_TRACK_FRACTION * max(counts.values(), default=0)
        best = max(streams, key=lambda x: (counts[x.index] >= min_count, x.width * x.height))
        return best.index, len(streams) - 1


def _has_decode_order(file: Path, index: int) -> bool:
    """Detect B-frames whose packets were stamped in the order of storage."""
    with open_container(file, ignore_edit_list=True) as container, suppress(av.FFmpegError):
        stream = get_video_stream(container, index)
        if get_format(container) == "avi":  # It stores no presentation timestamps.
            return True
        if stream.codec_context.has_b_frames:
            packets = list(islice(container.demux(stream), ORDER_SAMPLE_PACKETS))
            frames = (frame for packet in packets for frame in packet.decode())
            return _is_sorted(x.pts for x in packets) and not _is_sorted(x.pts for x in frames)
    return False


def _count_mp4_files(file: Path) -> int:
    """Count the top-level `ftyp` boxes."""
    count = 0
    with file.open("rb") as handle:
        for _ in range(MAX_MP4_BOXES):
            header = handle.read(16)
            size = int.from_bytes(header[8:] if header[:4] == b"\0\0\0\1" else header[:4], "big")
            if len(header) < 16 or not 8 <= size < 2**40:
                break
            count += header[4:8] == b"ftyp"
            handle.seek(size - 16, os.SEEK_CUR)
    return count


def _is_sorted(timestamps: Iterable[int | None]) -> bool:
    return all(a <= b for a, b in pairwise(x for x in timestamps if x is not None))


def _get_time_scale(container: InputContainer, stream: av.VideoStream) -> float:
    """Android tags slow motion and time-lapse with the rate of capture."""
    with suppress(KeyError, ValueError, ZeroDivisionError):
        capture_rate = float(container.metadata["com.android.capture.fps"])
        average, nominal = float(stream.average_rate or 0), float(stream.guessed_rate or 0)
        # Dropped frames bias the average rate, and jitter can multiply the nominal one.
        rate = nominal if nominal < 1.25 * average else average
        # In dim light, an ordinary recording can fall to half of its 30 frames a second.
        is_slow_motion = capture_rate >= max(rate, nominal) * (1.9 if capture_rate > 30 else 2.9)
        if (is_slow_motion or capture_rate <= rate / 1.9) and 0.001 < capture_rate < 10_000:
            return rate / capture_rate or 1.0
    return 1.0


def _read_dts(container: InputContainer, stream: av.VideoStream) -> Iterator[int | None]:
    if get_format(container) == "mov" and len(stream.index_entries) == stream.frames > 0:
        size = container.size or 0  # The sample table saves reading the whole file.
        yield from (x.timestamp for x in stream.index_entries if x.pos < size and not x.is_discard)
        return
    with suppress(av.FFmpegError):  # The reader reports truncation.
        yield from (x.dts for x in container.demux(stream) if x.size and not x.is_discard)
