"""Segments of one second of H.264 in MPEG-TS, playable alone or concatenated."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import av
from av.container import OutputContainer

from phacobox.util.geometry import Size
from phacobox.video.frame import VideoPacket
from phacobox.video.reader import SIMULATED_TAG
from phacobox.video.writer import TIME_BASE, open_mp4_output

PACKET_BYTES = 188


def mux_segment(packets: Sequence[VideoPacket], size: Size) -> bytes:
    """`packets` starts at a keyframe."""
    content = io.BytesIO()
    # Signal that the continuity counters restart in each segment.
    with av.open(content, "w", "mpegts", {"mpegts_flags": "initial_discontinuity"}) as output:
        stream = output.add_mux_stream("h264", 30, width=size[0], height=size[1])
        stream.time_base = TIME_BASE
        for packet in packets:
            packet.stream, packet.dts = cast(av.VideoStream, stream), packet.pts
            output.mux_one(packet)
    return content.getvalue()


def is_valid_segment(file: Path) -> bool:
    """A power cut can leave the last segment empty or zero-filled."""
    with file.open("rb") as handle:
        header = handle.read(4 * PACKET_BYTES)
    return header[::PACKET_BYTES] == b"GGGG"


def concatenate_segments(
    segments: Sequence[Path], first_s: float, end_s: float, file: Path, simulated: bool
) -> None:
    """`first_s` is the case time at which the first segment starts.

    The first frame is displayed from zero, so that video time equals case time.
    """
    with (
        av.open(_ConcatenatedFiles(segments), "r", "mpegts") as source,
        open_mp4_output(file, SIMULATED_TAG if simulated else "") as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        packets = (p for p in source.demux(video=0) if p.size and p.pts is not None)
        pending = next(packets)
        shift = round(first_s / TIME_BASE) - (pending.pts or 0)  # MPEG-TS also uses TIME_BASE
        pts = 0
        for packet in packets:
            next_pts = (packet.pts or 0) + shift
            # After a power cut, the last segment can contain arbitrary timestamps.
            if pts < next_pts < end_s / TIME_BASE:
                _mux_packet(output, stream, pending, pts, next_pts)
                pending, pts = packet, next_pts
        end_pts = min(round(end_s / TIME_BASE), pts + round(1 / TIME_BASE))
        _mux_packet(output, stream, pending, pts, end_pts)


def _mux_packet(
    output: OutputContainer, stream: av.VideoStream, packet: VideoPacket, pts: int, end_pts: int
) -> None:
    packet.pts = packet.dts = pts
    packet.duration, packet.stream = max(end_pts - pts, 1), stream
    output.mux_one(packet)


class _ConcatenatedFiles(io.RawIOBase):
    """Reads many files as one stream, which is much faster than probing each."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._contents = (file.read_bytes() for file in files)
        self._current = io.BytesIO()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        while not (chunk := self._current.read(size)):
            content = next(self._contents, None)
            if content is None:
                break
            self._current = io.BytesIO(content)
        return chunk
