"""The worker that reads the source, and writes frames to segments and the frame buffer."""

import logging
import math
import os
import shutil
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from phacobox.capture import sources
from phacobox.capture.devices import SourceUnavailableError
from phacobox.capture.format_correction import FormatCorrector
from phacobox.capture.segment_writer import SegmentWriter
from phacobox.capture.signal_monitor import SignalMonitor
from phacobox.config.loader import load_config
from phacobox.config.schema import Config
from phacobox.constants import UNSAVED_KEY_FILE
from phacobox.service.ipc.frame_buffer import FrameBufferWriter, FrameHeader, FrameRingBuffer
from phacobox.service.ipc.messages import SIGNAL_TITLES, CaptureStatus, SignalState, WorkerPost
from phacobox.service.link import Link, ServiceNotRunningError
from phacobox.service.process import EXIT_REOPEN_DEVICE, WorkerConfig
from phacobox.storage.disk_space import compute_reserve_bytes
from phacobox.storage.segment_buffer import SEGMENT_SUFFIX, SegmentBuffer, format_segment_name
from phacobox.util.geometry import Size
from phacobox.util.timeouts import TIMEOUT_SCALE

POLL_INTERVAL_S, RETRY_DELAY_S = 0.2, 0.5
FRAME_TIMEOUT_S = 2.0 * TIMEOUT_SCALE  # No frame for this long means "no_signal".
NEXT_DEVICE_TIMEOUT_S = 1.5  # Without live video, when there are several devices.
MIN_FRAME_INTERVAL_S = 1 / 37  # A faster source is decimated to about 30 fps.
WORKER_START_TIMEOUT_S = 30 * TIMEOUT_SCALE

log = logging.getLogger(__name__)


def run_recorder(worker_config: WorkerConfig, stop_event: threading.Event) -> None:
    directory = worker_config.data_directory
    config, link = load_config(directory).config, Link(directory)
    source = _open_source(worker_config, config, link, stop_event)
    run_directory = SegmentBuffer(directory / "tape").begin_run(worker_config.run_id)
    frame_writer = FrameBufferWriter(FrameRingBuffer(*worker_config.frame_buffer_fds))
    recorder = Recorder(source, config, run_directory, frame_writer)
    recorder.withholding = link.exchange_state().withholding
    arguments = [directory / UNSAVED_KEY_FILE]
    threading.Thread(target=recorder.run_capture_loop, args=arguments, daemon=True).start()
    is_blocked = False
    while not (is_blocked or stop_event.wait(POLL_INTERVAL_S)):
        recorder.update_status()
        is_blocked = recorder.is_source_blocked()
        post = WorkerPost(role="recorder", advanced_s=recorder.advanced_s, capture=recorder.status)
        with suppress(ServiceNotRunningError):
            state = link.exchange_state(post)
            recorder.withholding, recorder.buffered_bytes = state.withholding, state.buffered_bytes
    recorder.close()
    if is_blocked:
        log.warning("A read from the capture device is blocked; restarting the recorder")
        os._exit(EXIT_REOPEN_DEVICE)


def _open_source(
    worker_config: WorkerConfig, config: Config, link: Link, stop_event: threading.Event
) -> sources.FrameSource:
    name = worker_config.source or config.capture.device
    if sources.is_device(name):
        return sources.DeviceSource(name, link.send_request("begin"))
    # A replay can wait until the other workers have started.
    deadline_s = time.monotonic() + WORKER_START_TIMEOUT_S
    while not (state := link.exchange_state()).all_started and time.monotonic() < deadline_s:
        if stop_event.wait(0.05):
            break
    origin_s = link.send_request("begin")
    from_s = (time.monotonic() - origin_s) * worker_config.speed if state.capture.time_s else 0.0
    return sources.ReplaySource(Path(name), origin_s, worker_config.speed, from_s)


class Recorder:
    """`run_capture_loop` needs its own thread, because a device read can block indefinitely."""

    def __init__(
        self,
        source: sources.FrameSource,
        config: Config,
        run_directory: Path,
        frame_writer: FrameBufferWriter,
    ) -> None:
        def get_path(start_s: float, end_s: float, count: int, size: Size) -> Path:
            return run_directory / format_segment_name(start_s, end_s, count, size, SEGMENT_SUFFIX)

        self.status, self.withholding, self.buffered_bytes = CaptureStatus(), False, 0
        self._source, self._settings, self._run_directory = source, config.recording, run_directory
        self._frame_writer = frame_writer
        self._segment_writer = SegmentWriter(get_path, config.recording)
        self._monitor, self._corrector = SignalMonitor(), FormatCorrector(config.capture)
        self._arrived_s = time.monotonic()
        self._busy_since_s: float | None = None
        self._previous_frame_s = self._kept_frame_s = -math.inf
        self._live_since_s, self._interval_s = 0.0, 1.0
        self._lost_count, self._closed = 0, False
        self._check_disk_space()

    @property
    def advanced_s(self) -> float:
        """Monotonic time of the last progress. Waiting for a signal counts as progress."""
        return min(self._segment_writer.advanced_s, self._busy_since_s or math.inf)

    @property
    def _silent_s(self) -> float:
        return 0.0 if self._busy_since_s else time.monotonic() - self._arrived_s

    def run_capture_loop(self, unsaved_key_file: Path) -> None:
        while unsaved_key_file.exists():  # Anyone at the console could read the key, and the video.
            self._arrived_s = time.monotonic()
            self._set_signal("key_not_saved")
            time.sleep(RETRY_DELAY_S)
        while not self._closed and self.status.signal != "ended":
            try:
                self._read_source()
            except SourceUnavailableError as error:
                self._set_signal(error.signal, error.detail)
                time.sleep(RETRY_DELAY_S)

    def is_source_blocked(self) -> bool:
        """Return whether only a restart of this process can reopen the source."""
        silent_s = self._silent_s
        return silent_s > FRAME_TIMEOUT_S / 2 and self._source.is_blocked(silent_s / TIMEOUT_SCALE)

    def update_status(self) -> None:
        status, segment_writer = self.status, self._segment_writer
        now_s, idle = self._source.get_time_s(), segment_writer.idle
        if self._silent_s > FRAME_TIMEOUT_S and status.signal not in ("off", "no_device", "ended"):
            self._set_signal("no_signal")
        if status.signal != "live":
            header = FrameHeader(time_s=now_s, ended=status.signal == "ended" and idle)
            self._frame_writer.write_header(header)
        self._check_disk_space()
        status.source, status.mode = self._source.name, self._source.mode
        status.encoder, status.corrections = segment_writer.encoder_name, self._corrector.applied
        status.recording = status.signal == "live" and not (self.withholding or status.disk_full)
        status.time_s, status.written_s = now_s, now_s if idle else segment_writer.written_s
        status.frames_recorded = segment_writer.recorded_count
        status.frames_dropped = segment_writer.dropped_count + self._lost_count

    def close(self) -> None:
        self._closed = True
        self._segment_writer.close()

    def _read_source(self) -> None:
        self._arrived_s = alive_s = time.monotonic()
        with closing(self._source.read_frames()) as frames:
            for captured in frames:
                self._busy_since_s = time.monotonic()
                self.process_frame(captured)
                self._arrived_s, self._busy_since_s = time.monotonic(), None
                alive_s = self._arrived_s if self.status.signal == "live" else alive_s
                is_dead = self._arrived_s - alive_s > NEXT_DEVICE_TIMEOUT_S
                if self._closed or (is_dead and self._source.has_alternative):
                    return
        time.sleep(POLL_INTERVAL_S)

    def process_frame(self, captured: sources.CapturedFrame) -> None:
        frame, status = captured.frame, self.status
        time_s = frame.time_s = round(max(frame.time_s, 0.0), 4)
        self._interval_s += 0.2 * (min(time_s - self._previous_frame_s, 0.1) - self._interval_s)
        self._previous_frame_s = time_s
        decimating = self._interval_s < MIN_FRAME_INTERVAL_S
        if time_s - self._kept_frame_s < (0.9 * MIN_FRAME_INTERVAL_S if decimating else 0.002):
            return
        self._kept_frame_s, was_live = time_s, status.signal == "live"
        self._set_signal(self._monitor.classify_frame(frame))
        if status.signal != "live":
            return
        if not was_live:
            self._live_since_s = time_s
        image = self._corrector.correct_frame(frame)
        if status.size not in (None, image.size):
            status.size_changes += 1
            log.info("The frame size is now %d×%d", *image.size)
        status.size, status.frames = image.size, status.frames + 1
        self._lost_count += 0 if decimating else captured.lost_before
        header = FrameHeader(0, time_s, captured.captured_s, self._live_since_s)
        self._frame_writer.write_frame(image, header._replace(simulated=self._source.simulated))
        if not (self.withholding or status.disk_full):
            self._segment_writer.add_frame(image, time_s, wait=self._source.lossless)

    def _set_signal(self, signal: SignalState, detail: str = "") -> None:
        if signal != self.status.signal and signal in ("live", "ended"):
            log.info("Signal: %s", SIGNAL_TITLES[signal].lower())
        self.status.signal, self.status.detail = signal, detail

    def _check_disk_space(self) -> None:
        """Assembling an MP4 temporarily needs as much space again as the buffered segments."""
        disk = shutil.disk_usage(self._run_directory)
        reserve = compute_reserve_bytes(disk.total, self._settings)
        required_bytes = self.buffered_bytes + reserve * (1.25 if self.status.disk_full else 1)
        failing = time.monotonic() - self._segment_writer.failed_s < 2
        self.status.disk_full = disk.free < required_bytes or failing
