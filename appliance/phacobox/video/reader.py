"""Decodes the video files of one case as a single stream of frames."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile
from pathlib import Path
from typing import NamedTuple

import av

from phacobox.errors import InputError
from phacobox.video.fingerprint import compute_fingerprint
from phacobox.video.frame import Frame, StereoLayout, VideoPacket, is_mirrored
from phacobox.video.part_order import sort_parts
from phacobox.video.probe import (
    cache_by_file,
    get_format,
    get_video_stream,
    open_container,
    probe_video,
)
from phacobox.video.stereo import detect_stereo_layout
from phacobox.video.timestamps import MAX_FRAME_GAP_S, normalise_timestamps

MAX_FRAME_PIXELS, MIN_FRAME_SIDE = 8192 * 4320, 64
MAX_CASE_DURATION_S = 12 * 3600
FAST_DECODE_MIN_SIDE = 1440
SIMULATED_TAG = "Simulated by Phacobox"
TRANSPORT_PACKET_BYTES = (188, 192, 204)
STEREO_SAMPLE_POSITIONS = (0.5, 0.25, 0.75)  # fractions of the duration
MAX_SKIPPED_FRACTION = 0.01  # of the frames, without a notice
REPEATED_PART_NOTICE = "Two parts are copies of one recording, so its time is counted twice."
PART_ORDER_NOTICE = (
    "The parts were joined in the order given, but their names or dates show another order."
)


class VideoReader:
    """Consecutive parts. The constructor validates them all, before any analysis starts."""

    def __init__(self, parts: Sequence[Path], width_scale: float = 1.0) -> None:
        self.parts = list(parts)
        self.width_scale = width_scale  # corrects an aspect ratio that the files do not declare
        self.expected_duration_s = 0.0  # always positive
        self.simulated = False
        # These three are complete once `read_frames` is exhausted.
        self.duration_s = 0.0
        self.part_starts_s: list[float] = []
        self.notices: list[str] = []
        for file in self.parts:
            with VideoPart(file) as part:
                if next(part.decode(part.demux()), None) is None:
                    raise InputError(f"{file}: no frame of this video can be decoded")
                self.expected_duration_s += part.probe.duration_s
                self.simulated |= part.container.metadata.get("comment") == SIMULATED_TAG
            if self.expected_duration_s > MAX_CASE_DURATION_S:
                limit_h = MAX_CASE_DURATION_S // 3600
                raise InputError(f"{file}: one case can last at most {limit_h} hours")

    def read_frames(self, decoder_threads: int = 0, fast_decode: bool = False) -> Iterator[Frame]:
        """`decoder_threads=0` uses every core.

        `fast_decode` skips deblocking on large non-reference frames. It is a fifth of the work,
        and has no effect at the network's input size.
        """
        self.duration_s, self.part_starts_s, self.notices = 0.0, [], []
        for number, file in enumerate(self.parts, start=1):
            self.part_starts_s.append(self.duration_s)
            with VideoPart(file, self.width_scale) as part:
                decoder = part.decoder
                decoder.thread_type, decoder.thread_count = "AUTO", decoder_threads
                if fast_decode and min(decoder.width, decoder.height) >= FAST_DECODE_MIN_SIDE:
                    decoder.options = {"skip_loop_filter": "noref"}
                for frame in part.read_frames():
                    frame.time_s += self.duration_s
                    yield frame
                self.duration_s += part.duration_s
                subject = "The video" if len(self.parts) == 1 else f"Part {number} of the video"
                self.notices += [f"{subject} {notice}" for notice in part.generate_notices()]
        self.notices += self.generate_part_notices()

    def generate_part_notices(self) -> Iterator[str]:
        if sort_parts(self.parts) != self.parts:
            yield PART_ORDER_NOTICE
        if len({compute_fingerprint([file]) for file in self.parts}) < len(self.parts):
            yield REPEATED_PART_NOTICE


class VideoPart:
    """One open file."""

    def __init__(self, file: Path, width_scale: float = 1.0) -> None:
        self.file, self.probe, self._width_scale = file, probe_video(file), width_scale
        self.container = open_container(file, ignore_edit_list=self.probe.has_decode_order)
        self.format = get_format(self.container)
        self.stream = get_video_stream(self.container, self.probe.stream_index)
        self.decoder = self.stream.codec_context
        self.tick_s = float(self.stream.time_base or 1) * self.probe.time_scale
        self.duration_s = 0.0  # of the frames read so far
        self._pixel_aspect = self.stream.sample_aspect_ratio or 1
        # The container's aspect ratio overrides the codec's, which can change at a keyframe.
        self._follows_codec_aspect = self._pixel_aspect == (self.decoder.sample_aspect_ratio or 1)
        self._min_timestamp_s, self._max_timestamp_s = math.inf, -math.inf
        self._decoded_count = self._yielded_count = 0
        self._corrupt_frame_count = self._packet_count = 0
        self._is_truncated = False

    def __enter__(self) -> "VideoPart":
        return self

    def __exit__(self, *_: object) -> None:
        self.container.close()

    def get_time_s(self, packet: VideoPacket) -> float:
        """Valid if the timestamps are continuous."""
        return ((packet.pts or 0) - (self.stream.start_time or 0)) * self.tick_s

    def demux(self, seek_s: float | None = None) -> Iterator[VideoPacket]:
        """Yield packets from the current position, or from a keyframe near `seek_s`."""
        try:
            packets = self.container.demux(self.stream)
            if seek_s is not None:
                timestamp = (self.stream.start_time or 0) + round(seek_s / self.tick_s)
                self.container.seek(timestamp, stream=self.stream)
                packets = dropwhile(lambda packet: not packet.is_keyframe, packets)
            for packet in packets:
                if packet.size:
                    self._packet_count += 1
                    self._is_truncated = packet.is_corrupt
                    yield packet
        except av.FFmpegError:
            self._is_truncated = True

    def decode(
        self, packets: Iterable[VideoPacket]
    ) -> Iterator[tuple[av.VideoFrame, float | None]]:
        """Yield each frame with its raw timestamp in seconds. `packets` starts at a keyframe."""
        self._check_size(self.decoder.width, self.decoder.height)
        self.decoder.flush_buffers()
        for packet in chain(packets, [None]):
            try:
                frames = self.decoder.decode(packet)
            except av.FFmpegError:
                self._corrupt_frame_count += 1
                continue
            for frame in frames:
                self._check_size(frame.width, frame.height)
                self._corrupt_frame_count += frame.is_corrupt
                self._decoded_count += 1
                yield frame, self._record_timestamp(frame)

    def read_frames(self, packets: Iterable[VideoPacket] | None = None) -> Iterator[Frame]:
        """Yield every frame or, if the timestamps are continuous, those in `packets`."""
        content, interval_s = _inspect_content(self.file), self.probe.interval_s
        origin_s = None if packets is None else content.origin_s
        decoded_frames = self.decode(self.demux() if packets is None else packets)
        for decoded, time_s in normalise_timestamps(decoded_frames, interval_s, origin_s):
            self.duration_s = time_s + (min((decoded.duration or 0) * self.tick_s, 1) or interval_s)
            self._yielded_count += 1
            if decoded.key_frame and self._follows_codec_aspect:
                self._pixel_aspect = self.decoder.sample_aspect_ratio or 1
            frame = Frame(decoded, time_s, float(self._pixel_aspect), content.is_mirrored)
            frame.crop_to_left_view(content.layout)
            frame.size = round(frame.size[0] * self._width_scale), frame.size[1]
            yield frame

    def generate_notices(self) -> Iterator[str]:
        """Yield a predicate for each correction and each loss, once the file has been read."""
        if (layout := _inspect_content(self.file).layout) != "flat":
            yield f"is {layout.replace('_', '-')} 3D: its left view was analysed."
        if (scale := self._width_scale) != 1:
            yield f"shows a distorted eye, so its width was multiplied by {scale:.2f}."
        if (scale := self.probe.time_scale) != 1:
            yield f"plays at {scale:.3g} times the real speed. All times are real times."
        if count := self.probe.skipped_track_count:
            yield f"has {count + 1} video tracks, of which only one was read."
        skipped_count = self._decoded_count - self._yielded_count
        if skipped_count > MAX_SKIPPED_FRACTION * self._decoded_count:
            yield f"has {skipped_count} frames with invalid timestamps, which were skipped."
        if self._max_timestamp_s - self._min_timestamp_s - self.duration_s > MAX_FRAME_GAP_S - 60:
            yield "has a clock jump of an hour or more, which was not counted."
        yield from self._describe_damage()

    def _describe_damage(self) -> Iterator[str]:
        declared_s, size = self._read_declared_duration_s(), self.file.stat().st_size
        read_s = max(self.duration_s, self._max_timestamp_s - self._min_timestamp_s)
        ends_mid_packet = self.format == "mpegts" and all(size % n for n in TRANSPORT_PACKET_BYTES)
        # A long last frame also leaves `read_s` short, but then every packet has been read.
        if declared_s - read_s > 1.0 and self._packet_count != self.stream.frames:
            yield f"is cut short: {self.duration_s:.1f} s of {declared_s:.1f} s were analysed."
        elif self._is_truncated or ends_mid_packet:
            yield f"is cut short, and was analysed as far as it goes ({self.duration_s:.1f} s)."
        elif not self.container.duration and self.format == "matroska":
            yield f"was never closed, so it may be cut short at {self.duration_s:.1f} s."
        elif self._corrupt_frame_count:
            yield f"is damaged: {self._corrupt_frame_count} frames were corrupt."

    def _record_timestamp(self, frame: av.VideoFrame) -> float | None:
        timestamp = frame.dts if self.probe.has_decode_order else frame.pts
        if timestamp is None:
            return None
        self._min_timestamp_s = min(self._min_timestamp_s, timestamp * self.tick_s)
        self._max_timestamp_s = max(self._max_timestamp_s, timestamp * self.tick_s)
        return timestamp * self.tick_s

    def _read_declared_duration_s(self) -> float:
        """Return the header's duration of the video alone, since audio can be longer; or 0."""
        container, stream = self.container, self.stream
        if not self.probe.is_continuous:
            return 0.0
        if ticks := (self.format == "avi" and stream.frames) or stream.duration:
            return ticks * self.tick_s
        start_s = (container.start_time or 0) / av.time_base
        if container.duration and len(container.streams) == 1:
            return container.duration / av.time_base - max(start_s, 0)
        with suppress(KeyError, ValueError):  # a Matroska tag
            hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
            return hours * 3600 + minutes * 60 + seconds - start_s
        return 0.0

    def _check_size(self, width: int, height: int) -> None:
        """`width` is 0 until the first keyframe."""
        if width and (width * height > MAX_FRAME_PIXELS or min(width, height) < MIN_FRAME_SIDE):
            limits = f"the limits are {MIN_FRAME_SIDE}×{MIN_FRAME_SIDE} to 8192×4320"
            raise InputError(f"{self.file}: the frame size is {width}×{height}; {limits}")


class _VideoContent(NamedTuple):
    origin_s: float | None = None  # the timestamp of the first frame
    is_mirrored: bool = False
    layout: StereoLayout = "flat"


@cache_by_file
def _inspect_content(file: Path) -> _VideoContent:
    """Decided once per file, so that sequential and random access give the same frames."""
    with VideoPart(file) as part:
        if not (first := next(part.decode(part.demux()), None)):
            return _VideoContent()
        mirrored = is_mirrored(first[0])
        votes: list[StereoLayout] = []
        for position in STEREO_SAMPLE_POSITIONS:
            # Without an index, a seek can land after the last keyframe.
            sample, _ = next(part.decode(part.demux(position * part.probe.duration_s)), first)
            votes.append(detect_stereo_layout(Frame(sample, 0.0, 1.0, mirrored)))
            if votes.count(votes[-1]) > len(STEREO_SAMPLE_POSITIONS) / 2:
                return _VideoContent(first[1], mirrored, votes[-1])
        return _VideoContent(first[1], mirrored)
