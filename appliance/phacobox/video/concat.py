"""Concatenates clips into one MP4: remuxed if a browser can play them, else transcoded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import av
from av.container import OutputContainer

from phacobox.util.geometry import Size
from phacobox.video.encoder import configure_encoder, encode_frame
from phacobox.video.frame import VideoPacket
from phacobox.video.i420 import letterbox, to_even_size
from phacobox.video.reader import SIMULATED_TAG, VideoPart, VideoReader
from phacobox.video.timestamps import DEFAULT_FRAME_INTERVAL_S, TIME_TOLERANCE_S
from phacobox.video.writer import TIME_BASE, open_mp4_output

PLAYABLE_PROFILES = ("Constrained Baseline", "Baseline", "Main", "High")
TIMESTAMPED_CONTAINERS = ("mov", "matroska", "mpegts")


@dataclass(frozen=True)
class Clip:
    file: Path
    start_s: float = 0.0
    end_s: float | None = None
    output_start_s: float | None = None  # default: the end of the previous clip
    width_scale: float = 1.0

    def get_shift_s(self, previous_end_s: float) -> float:
        """Return the output time minus the input time."""
        start_s = previous_end_s if self.output_start_s is None else self.output_start_s
        return start_s - self.start_s

    def starts_after(self, time_s: float) -> bool:
        return bool(self.start_s) and time_s < self.start_s - TIME_TOLERANCE_S

    def ends_by(self, time_s: float) -> bool:
        return time_s >= (self.end_s or math.inf) - TIME_TOLERANCE_S


@dataclass
class ConcatResult:
    duration_s: float = 0.0
    notices: list[str] = field(default_factory=list)
    resized: bool = False  # existing observations no longer match the frame size


class _RemuxError(Exception):
    pass


def concatenate(
    clips: Sequence[Clip], file: Path, simulated: bool, size: Size | None = None
) -> ConcatResult:
    """Audio and metadata are dropped. Passing `size` forces transcoding at that size."""
    comment = SIMULATED_TAG if simulated else ""
    if size is None:
        try:
            with open_mp4_output(file, comment) as output:
                return _remux(clips, output)
        except (_RemuxError, av.InvalidDataError, av.error.ArgumentError):
            pass
    with open_mp4_output(file, comment) as output:
        return _transcode(clips, output, size)


def _remux(clips: Sequence[Clip], output: OutputContainer) -> ConcatResult:
    if len({_get_codec_parameters(clip) for clip in clips}) > 1:
        raise _RemuxError
    result, stream, last_dts_s = ConcatResult(), None, -math.inf
    for clip in clips:
        shift_s, is_first = clip.get_shift_s(result.duration_s), True
        with VideoPart(clip.file) as part:
            stream = stream or output.add_stream_from_template(part.stream)
            tick_s = part.tick_s
            shift = round(shift_s / tick_s) - (part.stream.start_time or 0)
            for packet in part.demux():
                if packet.pts is None or packet.dts is None:
                    raise _RemuxError
                if packet.is_corrupt or packet.is_discard:
                    raise _RemuxError
                if clip.ends_by(part.get_time_s(packet)):
                    break
                if clip.starts_after(part.get_time_s(packet)):
                    continue
                packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                if (is_first and not packet.is_keyframe) or packet.dts * tick_s <= last_dts_s:
                    raise _RemuxError
                is_first, last_dts_s = False, packet.dts * tick_s
                frame_duration_s = (packet.duration or 0) * tick_s or DEFAULT_FRAME_INTERVAL_S
                result.duration_s = max(result.duration_s, packet.pts * tick_s + frame_duration_s)
                packet.stream = stream
                output.mux_one(packet)
            else:
                part.duration_s = result.duration_s - shift_s
                result.notices += [f"The video {notice}" for notice in part.generate_notices()]
    return result


def _get_codec_parameters(clip: Clip) -> tuple[bytes | None, Size]:
    """Return the parameters that all remuxed clips must share."""
    with VideoPart(clip.file, clip.width_scale) as part:
        first, context = next(part.read_frames(), None), part.decoder
        is_cut = bool(clip.start_s or clip.end_s)
        if not (
            first
            and first.is_untransformed
            and part.probe.is_continuous
            and part.probe.time_scale == 1
            and not part.probe.has_decode_order
            and part.format in TIMESTAMPED_CONTAINERS
            and context.name == "h264"
            and context.profile in PLAYABLE_PROFILES
            and context.pix_fmt in ("yuv420p", "yuvj420p")
            and not (is_cut and context.has_b_frames)
        ):
            raise _RemuxError
        return context.extradata, first.size


def _transcode(clips: Sequence[Clip], output: OutputContainer, size: Size | None) -> ConcatResult:
    videos = [VideoReader([clip.file], clip.width_scale) for clip in clips]
    longest = max(videos, key=lambda video: video.expected_duration_s)
    size = to_even_size(size or next(longest.read_frames()).size)
    options = {"preset": "veryfast", "crf": "20", "forced-idr": "1"}
    stream = output.add_stream("libx264", 30, options)
    assert isinstance(stream, av.VideoStream)
    result, last_keyframe_s = ConcatResult(), -math.inf
    for clip, video in zip(clips, videos, strict=True):
        shift_s = clip.get_shift_s(result.duration_s)
        for frame in video.read_frames():
            if clip.ends_by(frame.time_s):
                break
            if clip.starts_after(frame.time_s):
                continue
            image, time_s = letterbox(frame, size), max(frame.time_s + shift_s, 0.0)
            if last_keyframe_s < 0:
                configure_encoder(stream.codec_context, image)
                stream.time_base = TIME_BASE
                output.start_encoding()
            is_keyframe = time_s >= last_keyframe_s + 1 - TIME_TOLERANCE_S
            last_keyframe_s = time_s if is_keyframe else last_keyframe_s
            result.resized |= frame.size != size
            packets = encode_frame(stream.codec_context, image, time_s, is_keyframe)
            _mux_encoded(output, stream, packets)
        result.duration_s = shift_s + (clip.end_s or video.duration_s)
        result.notices += video.notices
    _mux_encoded(output, stream, stream.codec_context.encode(None))
    return result


def _mux_encoded(
    output: OutputContainer, stream: av.VideoStream, packets: list[VideoPacket]
) -> None:
    for packet in packets:
        packet.stream, packet.duration = stream, round(DEFAULT_FRAME_INTERVAL_S / TIME_BASE)
        output.mux_one(packet)
