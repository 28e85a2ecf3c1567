"""Sources of live frames: a V4L2 device, or a replayed file. Times count from the run's start."""

import itertools
import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, Protocol, cast

import av

from phacobox.capture import devices, v4l2
from phacobox.capture.devices import CaptureMode, OpenNode, SourceUnavailableError
from phacobox.errors import InputError
from phacobox.video.colour import BT601, BT709, BT2020
from phacobox.video.frame import Frame, VideoPacket
from phacobox.video.reader import VideoReader

AUTO, NONE = "auto", "none"
# A device that delivers no frame for this long is reopened.
READ_TIMEOUT_S, FIRST_READ_TIMEOUT_S = 2.5, 15
MAX_EMPTY_PACKETS = 10  # Consecutive.
# By Y'CbCr encoding; the others use BT.601. SMPTE 240M is within 0.02 of BT.709.
LUMA_WEIGHTS = {
    v4l2.YCBCR_ENC_709: BT709,
    v4l2.YCBCR_ENC_XV709: BT709,
    v4l2.YCBCR_ENC_SMPTE240M: BT709,
    v4l2.YCBCR_ENC_BT2020: BT2020,
    v4l2.YCBCR_ENC_BT2020_CONST_LUM: BT2020,
}


class CapturedFrame(NamedTuple):
    frame: Frame
    captured_s: float  # Monotonic time.
    lost_before: int = 0  # Frames that the driver dropped since the previous one.


class FrameSource(Protocol):
    name: str
    mode: str
    simulated: bool
    lossless: bool  # Reading late drops no frames.
    has_alternative: bool  # The next `read_frames` call tries another device.

    def read_frames(self) -> Generator[CapturedFrame, None, None]:
        """Yield frames until the source changes. May block, or raise SourceUnavailableError."""

    def get_time_s(self) -> float:
        """Return the run time. No future frame has an earlier timestamp."""

    def is_blocked(self, silent_s: float) -> bool:
        """Return whether `read_frames`, silent for `silent_s` on another thread, is stuck."""


def is_device(source: str) -> bool:
    return (
        source in (AUTO, NONE)
        or source.startswith(("/dev/video", "/dev/v4l/"))
        or Path(source).is_char_device()
    )


class ReplaySource:
    """Plays once, from the monotonic time `origin_s`. A restarted recorder joins it at `from_s`."""

    lossless, has_alternative = True, False

    def __init__(
        self, file: Path, origin_s: float, speed: float = 1.0, from_s: float = 0.0
    ) -> None:
        self._video = VideoReader([file])
        self._origin_s, self._speed, self._from_s = origin_s, speed, from_s
        self._next_s, self._ended = 0.0, False
        self.name, self.mode, self.simulated = "Replayed video", "", self._video.simulated

    def read_frames(self) -> Generator[CapturedFrame, None, None]:
        with suppress(InputError):  # A damaged file ends at the damage.
            for frame in () if self._ended else self._video.read_frames(decoder_threads=1):
                if frame.time_s < self._from_s:
                    continue
                self._next_s, self.mode = frame.time_s, "{}×{}".format(*frame.size)
                due_s = self._origin_s + frame.time_s / self._speed
                time.sleep(max(due_s - time.monotonic(), 0))
                yield CapturedFrame(frame, due_s)
        self._ended, self._next_s = True, math.inf
        raise SourceUnavailableError("ended")

    def get_time_s(self) -> float:
        return min((time.monotonic() - self._origin_s) * self._speed, self._next_s)

    def is_blocked(self, silent_s: float) -> bool:
        return False


class DeviceSource:
    """`device` is a path, NONE, or AUTO to try each eligible device in turn."""

    simulated = lossless = False

    def __init__(
        self,
        device: str,
        origin_s: float,
        dev: Path = Path("/dev"),
        open_node: OpenNode = v4l2.DeviceNode,
    ) -> None:
        self._device, self._origin_s, self._dev, self._open_node = device, origin_s, dev, open_node
        # Vary the first device tried, because it may have blocked the previous recorder process.
        self._attempts = itertools.count(int(self.get_time_s()))
        self._open: tuple[Path, int, CaptureMode] | None = None
        self.has_alternative = self._has_delivered = False
        self.name = self.mode = ""

    def read_frames(self) -> Generator[CapturedFrame, None, None]:
        path = self._choose_device()
        try:
            with closing(self._open_node(path)) as node:
                self.name, mode = node.query_capabilities()[0], devices.configure_device(node)
            self._open, self.mode = (path, path.stat().st_ino, mode), str(mode)
            with self.open_stream(path, mode) as container:
                with closing(self._open_node(path)) as node:  # FFmpeg has now set the format.
                    colorimetry = node.query_colorimetry()
                for captured in self._decode_frames(container, mode):
                    _apply_colorimetry(captured.frame, mode, colorimetry)
                    yield captured
        except (OSError, av.FFmpegError) as error:
            raise SourceUnavailableError("no_device", f"{path}: {error.strerror}") from error
        finally:
            self._open, self._has_delivered = None, False

    def open_stream(self, path: Path, mode: CaptureMode) -> av.container.InputContainer:
        # A minimal probe makes FFmpeg deliver the first frame without buffering.
        options = {**mode.get_ffmpeg_options(), "probesize": "32", "analyzeduration": "0"}
        return av.open(str(path), "r", "v4l2", container_options=options)

    def get_time_s(self) -> float:
        return time.monotonic() - self._origin_s

    def is_blocked(self, silent_s: float) -> bool:
        is_starting = not (self._has_delivered or self.has_alternative)
        timeout_s = FIRST_READ_TIMEOUT_S if is_starting else READ_TIMEOUT_S
        return self._open is not None and (silent_s > timeout_s or self._has_changed())

    def _choose_device(self) -> Path:
        if self._device == NONE:
            raise SourceUnavailableError("off")
        if self._device != AUTO:
            return Path(self._device)
        found = devices.find_devices(self._dev, self._open_node)
        eligible = [device for device in found if device.is_automatic]
        self.has_alternative = len(eligible) > 1
        if not eligible:
            advice = "is not a listed capture device; to use it, select it under Settings > Input"
            raise SourceUnavailableError("no_device", f"{found[0].name} {advice}" if found else "")
        return eligible[next(self._attempts) % len(eligible)].path

    def _decode_frames(
        self, container: av.container.InputContainer, mode: CaptureMode
    ) -> Iterator[CapturedFrame]:
        stream, checked_s, previous_s = container.streams.video[0], time.monotonic(), None
        empty_count = 0
        stream.codec_context.thread_count = 1  # Frame threading adds latency.
        for packet in map(_copy_packet, container.demux(stream)):
            arrived_s = time.monotonic()
            # FFmpeg empties a buffer that is flagged as corrupt or has an unexpected size.
            empty_count = 0 if packet.size else empty_count + 1
            if empty_count >= MAX_EMPTY_PACKETS:
                raise SourceUnavailableError("unsupported_format", f"unreadable frames in {mode}")
            if mode.timings and arrived_s - checked_s > 1:
                checked_s = arrived_s
                if self._has_changed():
                    return
            # Most drivers use the monotonic clock, with less jitter than the arrival time.
            timestamp_s = (packet.pts or 0) * float(stream.time_base or 0)
            captured_s = timestamp_s if 0 <= arrived_s - timestamp_s < 2 else arrived_s
            try:
                decoded = stream.decode(packet) if packet.size else []
            except av.FFmpegError:  # USB occasionally delivers a partial frame.
                continue
            for image in decoded:
                intervals = (captured_s - (previous_s or captured_s)) * (mode.fps or 0)
                previous_s, self._has_delivered = captured_s, True
                aspect = mode.get_pixel_aspect((image.width, image.height))
                frame = Frame(image, captured_s - self._origin_s, aspect)
                yield CapturedFrame(frame, captured_s, max(round(intervals) - 1, 0))

    def _has_changed(self) -> bool:
        """Return whether the device was unplugged, or its source changed resolution or stopped."""
        if not (opened := self._open):
            return False
        path, inode, mode = opened
        try:
            if path.stat().st_ino != inode:
                return True
            if not mode.timings:
                return False
            with closing(self._open_node(path)) as node:
                return v4l2.parse_timings_size(node.query_timings()) != mode.size
        except OSError:
            return True


def _apply_colorimetry(frame: Frame, mode: CaptureMode, colorimetry: v4l2.Colorimetry) -> None:
    """FFmpeg's V4L2 demuxer does not tag raw frames. Compressed streams carry their own tags."""
    if mode.fourcc in devices.COMPRESSED_FORMATS:
        return
    if colorimetry.ycbcr_encoding and mode.fourcc not in ("RGB3", "BGR3"):
        frame.weights = LUMA_WEIGHTS.get(colorimetry.ycbcr_encoding, BT601)
    if colorimetry.full_range is not None:
        frame.full_range = colorimetry.full_range


def _copy_packet(packet: VideoPacket) -> VideoPacket:
    """FFmpeg's packets point into the driver's buffers, and must not outlive the stream."""
    copy = cast(VideoPacket, av.Packet(packet.size))
    if packet.size:
        copy.update(packet)  # type: ignore[arg-type]
    copy.pts = packet.pts
    return copy
