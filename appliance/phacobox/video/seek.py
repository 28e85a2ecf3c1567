"""Random access to video files, at the times that a sequential read gives their frames."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from phacobox.video.frame import Frame, VideoPacket
from phacobox.video.probe import probe_video
from phacobox.video.reader import VideoPart
from phacobox.video.timestamps import TIME_TOLERANCE_S

IntervalReader = Callable[[float, float], Iterator[Frame]]  # from `start_s` to `end_s` inclusive
SEEK_MARGINS_S = (0.0, 2.0, 15.0)  # without an index, a seek can land after the requested time


def make_interval_reader(
    parts: Sequence[Path], part_starts_s: Sequence[float], width_scale: float = 1.0
) -> IntervalReader:
    def read_interval(start_s: float, end_s: float) -> Iterator[Frame]:
        first = max(bisect_right(part_starts_s, start_s + TIME_TOLERANCE_S) - 1, 0)
        for file, offset_s in zip(parts[first:], part_starts_s[first:], strict=True):
            for frame in _read_frames_from(file, start_s - offset_s, width_scale):
                frame.time_s += offset_s
                if frame.time_s > end_s + TIME_TOLERANCE_S:
                    return
                if frame.time_s >= start_s - TIME_TOLERANCE_S:
                    yield frame

    return read_interval


def find_split_time(file: Path, near_s: float) -> float | None:
    """Return the time of a keyframe within 1 s of `near_s`, or else of the next frame."""
    with VideoPart(file) as part:
        frames = []
        for packet in part.demux(max(near_s - 1, 0)):
            if (time_s := part.get_time_s(packet)) > 0:
                frames.append((time_s, packet.is_keyframe))
            if time_s > near_s + 2:
                break
    keyframes_s = [t for t, is_keyframe in frames if is_keyframe and abs(t - near_s) <= 1]
    later_s = [time_s for time_s, _ in frames if time_s >= near_s]
    return min(keyframes_s or later_s, key=lambda time_s: abs(time_s - near_s), default=None)


def read_missing_frames(file: Path, is_known: Callable[[float], bool]) -> Iterator[Frame]:
    """Yield the frames whose time is not `is_known`, decoding only the GOPs that contain one."""
    with VideoPart(file) as part:
        for group in _group_by_keyframe(part.demux()):
            while group and is_known(part.get_time_s(group[-1])):
                group.pop()
            frames = part.read_frames(group) if group else ()
            yield from (frame for frame in frames if not is_known(frame.time_s))


def _read_frames_from(file: Path, start_s: float, width_scale: float) -> Iterator[Frame]:
    """Yield frames from `start_s` or earlier, to the end of `file`."""
    for margin_s in SEEK_MARGINS_S:
        if start_s <= margin_s or not probe_video(file).is_continuous:
            break
        with VideoPart(file, width_scale) as part:
            frames = part.read_frames(part.demux(start_s - margin_s))
            first = next(frames, None)
            if first and 0 < first.time_s <= start_s + TIME_TOLERANCE_S:
                yield first
                yield from frames
                return
    with VideoPart(file, width_scale) as part:
        part.decoder.thread_type = "AUTO"
        yield from part.read_frames()


def _group_by_keyframe(packets: Iterator[VideoPacket]) -> Iterator[list[VideoPacket]]:
    group: list[VideoPacket] = []
    for packet in packets:
        if packet.is_keyframe:
            yield group
            group = []
        group.append(packet)
    yield group
