"""Encodes frames into one-second MPEG-TS segments, so that a crash loses at most one second."""

import io
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import av

from phacobox.config.schema import RecordingSettings
from phacobox.util.files import fsync_path
from phacobox.util.geometry import Size
from phacobox.video.encoder import SOFTWARE_ENCODER, encode_frame, list_encoders, open_encoder
from phacobox.video.frame import VideoPacket
from phacobox.video.i420 import I420Image
from phacobox.video.mpegts import mux_segment
from phacobox.video.timestamps import DEFAULT_FRAME_INTERVAL_S
from phacobox.video.writer import TIME_BASE

MAX_QUEUED_FRAMES = 45
TRIAL_FPS = 3
IDLE_TIMEOUT_S = 0.5  # Without a frame, after which the partial segment is written.

SegmentPathFactory = Callable[[float, float, int, Size], Path]  # start_s, end_s, frame count, size
log = logging.getLogger(__name__)


class SegmentWriter:
    """Encodes and writes on one background thread, and calls fsync on another."""

    def __init__(self, get_path: SegmentPathFactory, settings: RecordingSettings) -> None:
        self.encoder_name = ""
        self.recorded_count = self.dropped_count = 0
        self.written_s = 0.0  # Run time up to which segments are written.
        self.failed_s = -math.inf  # Monotonic time of the last failed write.
        self.advanced_s = time.monotonic()
        self._get_path, self._megabits = get_path, settings.megabits_per_s
        self._encoders = list_encoders(settings.encoder)
        self._queue: queue.Queue[tuple[I420Image, float] | None] = queue.Queue(MAX_QUEUED_FRAMES)
        self._encoder: av.VideoCodecContext | None = None
        self._shape: tuple[Size, int] = ((0, 0), 0)
        self._packets: list[VideoPacket] = []
        self._second: int | None = None
        self._interval_s = DEFAULT_FRAME_INTERVAL_S
        self._sync_executor = ThreadPoolExecutor(1)
        self._thread = threading.Thread(target=self._run_encoder, name="encoder", daemon=True)
        self._thread.start()

    def add_frame(self, image: I420Image, time_s: float, wait: bool = False) -> None:
        try:
            self._queue.put((image, time_s), block=wait)
        except queue.Full:
            self.dropped_count += 1

    def close(self) -> None:
        """Block until every queued frame is written and synced."""
        self._queue.put(None)
        self._thread.join()
        self._sync_executor.shutdown()

    @property
    def idle(self) -> bool:
        return not self._queue.unfinished_tasks and self._encoder is None

    def _run_encoder(self) -> None:
        while True:
            self.advanced_s = time.monotonic()
            try:
                item = self._queue.get(timeout=IDLE_TIMEOUT_S)
            except queue.Empty:
                self._flush_encoder()
                continue
            if item is None:
                return self._flush_encoder()
            try:
                self._encode_frame(*item)
            except av.FFmpegError:
                if self.encoder_name in ("", SOFTWARE_ENCODER):
                    raise
                log.error("The %s encoder failed; switching to libx264", self.encoder_name)
                self._encoders = [SOFTWARE_ENCODER]
                self._flush_encoder()
                self._encode_frame(*item)
            self._queue.task_done()

    def _encode_frame(self, image: I420Image, time_s: float) -> None:
        if (image.size, image.colour_space) != self._shape:
            self._flush_encoder()
        if not self._encoder:
            if not self.encoder_name:
                usable = (n for n in self._encoders if _is_encoder_usable(n, image, self._megabits))
                self._encoders = list(dict.fromkeys([next(usable), SOFTWARE_ENCODER]))
            self._encoder = open_encoder(self._encoders, image, self._megabits)
            self.encoder_name = self._encoder.name
            self._shape = image.size, image.colour_space
            if self.encoder_name == SOFTWARE_ENCODER:
                self._encoders = [SOFTWARE_ENCODER]
        # Case boundaries fall on whole seconds, so each second starts with a keyframe.
        is_keyframe = self._second != math.floor(time_s)
        self._second = math.floor(time_s)
        self._collect_packets(encode_frame(self._encoder, image, time_s, is_keyframe))

    def _collect_packets(self, packets: list[VideoPacket]) -> None:
        for packet in packets:
            if self._packets:
                gap_s = _get_packet_time_s(packet) - _get_packet_time_s(self._packets[-1])
                self._interval_s = gap_s if gap_s <= 1 else self._interval_s
                if packet.is_keyframe:
                    self._write_segment(_get_packet_time_s(packet))
            self._packets.append(packet)

    def _flush_encoder(self) -> None:
        if self._encoder:
            with suppress(av.FFmpegError):
                self._collect_packets(self._encoder.encode(None))
        if self._packets:
            self._write_segment(math.inf)
        self._encoder = self._second = None

    def _write_segment(self, next_s: float) -> None:
        packets, self._packets, size = self._packets, [], self._shape[0]
        end_s = min(_get_packet_time_s(packets[-1]) + self._interval_s, next_s)
        file = self._get_path(_get_packet_time_s(packets[0]), end_s, len(packets), size)
        temporary_path = file.with_name(f".{file.name}")
        try:
            temporary_path.write_bytes(mux_segment(packets, size))
            temporary_path.rename(file)
        except OSError as error:
            temporary_path.unlink(missing_ok=True)
            if time.monotonic() - self.failed_s > 60:
                log.error("Cannot write a video segment: %s", error.strerror)
            self.failed_s, self.dropped_count = time.monotonic(), self.dropped_count + len(packets)
        else:
            self.recorded_count += len(packets)
            self._sync_executor.submit(self._sync_segment, file)
        self.written_s = end_s if next_s == math.inf else next_s

    def _sync_segment(self, file: Path) -> None:
        """Runs after the rename, so that a slow fsync does not block encoding."""
        try:
            fsync_path(file)
            fsync_path(file.parent)
        except FileNotFoundError:
            pass  # A withheld segment may already be erased.
        except OSError as error:
            log.error("Cannot sync a video segment: %s", error.strerror)
            self.failed_s = time.monotonic()


def _is_encoder_usable(name: str, image: I420Image, megabits: float) -> bool:
    """Encode trial segments, and check that each starts as forced and decodes alone.

    h264_v4l2m2m may send its SPS and PPS only once, and h264_nvmpi ignores forced keyframes.
    """
    if name == SOFTWARE_ENCODER:
        return True
    try:
        encoder = open_encoder([name], image, megabits)
    except av.FFmpegError:
        return False
    packets: list[VideoPacket] = []
    with suppress(av.FFmpegError):
        for index in range(3 * TRIAL_FPS):
            packets += encode_frame(encoder, image, index / TRIAL_FPS, index % TRIAL_FPS == 0)
        packets += encoder.encode(None)
        segments = [packets[second * TRIAL_FPS :][:TRIAL_FPS] for second in range(3)]
        if all(_decodes_alone(segment, image.size) for segment in segments):
            return True
    log.warning("Segments from the %s encoder do not decode alone, so it is not used", name)
    return False


def _decodes_alone(packets: list[VideoPacket], size: Size) -> bool:
    if len(packets) < TRIAL_FPS or not packets[0].is_keyframe:
        return False
    with av.open(io.BytesIO(mux_segment(packets, size)), "r", "mpegts") as segment:
        return sum(not frame.is_corrupt for frame in segment.decode(video=0)) == len(packets)


def _get_packet_time_s(packet: VideoPacket) -> float:
    return round(float((packet.pts or 0) * TIME_BASE), 4)
