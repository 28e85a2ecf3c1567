"""The worker that analyses live frames. When it falls behind, it skips to the newest frame."""

import base64
import queue
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np

from phacobox.admin.model_registry import load_configured_segmenter
from phacobox.analysis.boundary_detector import BoundaryInput
from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.capture.sources import is_device
from phacobox.config.loader import load_config
from phacobox.config.schema import SegmentationSettings
from phacobox.constants import LiveCommand
from phacobox.errors import InputError
from phacobox.service.ipc import frame_buffer
from phacobox.service.ipc.frame_buffer import FrameBufferReader, FrameHeader, FrameRingBuffer
from phacobox.service.ipc.messages import LiveStatus, WorkerPost
from phacobox.service.link import Link, ServiceNotRunningError
from phacobox.service.live.case_writer import CaseWriter
from phacobox.service.live.session import LiveSession
from phacobox.service.live.skip_state import SkipState
from phacobox.service.process import WorkerConfig
from phacobox.storage.store import Store
from phacobox.surgery.observations import ObservationSource
from phacobox.util.geometry import Box, Size
from phacobox.video.content_region import ContentRegionTracker
from phacobox.video.frame import Frame
from phacobox.video.i420 import to_even_size
from phacobox.video.images import encode_jpeg
from phacobox.video.reader import VideoReader
from phacobox.vision.segmenter import compute_input_size

MAX_BACKLOG_FRAMES = frame_buffer.SLOT_COUNT - 3
POST_INTERVAL_S = 0.1
PREVIEW_PIXELS = 768 * 432
LATENCY_TARGET_S, LATENCY_WINDOW_FRAMES = 0.1, 1800
SHUTDOWN_WRITE_TIMEOUT_S = 10


def run_live_analysis(config: WorkerConfig, stop_event: threading.Event) -> None:
    worker = LiveAnalysisWorker(config)
    threading.Thread(target=worker.post_status_forever, name="status", daemon=True).start()
    while not stop_event.is_set():
        worker.process_next_frame()
    worker.stop()


class LiveAnalysisWorker:
    def __init__(self, worker_config: WorkerConfig) -> None:
        directory = worker_config.data_directory
        store, config = Store(directory), load_config(directory).config
        self._link, self._status = Link(directory), LiveStatus(ready=True)
        self._reader = FrameBufferReader(FrameRingBuffer(*worker_config.frame_buffer_fds))
        frame_sizes = _predict_frame_sizes(worker_config.source)
        self._analyser = self._load_analyser(config.segmentation, frame_sizes)
        source = ObservationSource(model=self._status.model, backend=self._status.backend)
        self._writer = CaseWriter(store, worker_config.run_id, source)
        self._writer.time_s = now_s = self._link.exchange_state().capture.time_s
        pause_s = config.cases.pause_minutes * 60
        self._session = LiveSession(self._writer, SkipState.read(store), pause_s, now_s)
        self._backlog: deque[FrameHeader] = deque()
        self._commands: queue.Queue[tuple[int, LiveCommand, str | None]] = queue.Queue()
        self._command_results: deque[tuple[int, bool]] = deque(maxlen=50)
        self._latencies_s: deque[float] = deque(maxlen=LATENCY_WINDOW_FRAMES)
        self._frame: Frame | None = None
        self._advanced_s, self._status_updated_s = time.monotonic(), 0.0
        self._preview_requested = self._ended = False
        self._session.update_status(self._status, False)

    def process_next_frame(self) -> None:
        self._backlog += self._reader.read_headers(0 if self._backlog else POST_INTERVAL_S)
        if len(self._backlog) > MAX_BACKLOG_FRAMES:
            newest = self._backlog.pop()
            self._status.frames_skipped += sum(bool(header.width) for header in self._backlog)
            self._backlog = deque([newest])
        if self._backlog:
            self._process_header(self._backlog.popleft())
        while not self._commands.empty():
            command_id, command, case_id = self._commands.get()
            self._session.update_status(self._status, self._preview_requested)
            if is_valid := not self._status.find_command_error(command, case_id):
                self._session.apply_command(command)
                self._session.update_status(self._status, self._preview_requested)
            self._command_results.append((command_id, is_valid))
        self._advanced_s = time.monotonic()
        if self._advanced_s - self._status_updated_s >= POST_INTERVAL_S:
            self._status_updated_s = self._advanced_s
            self._session.update_status(self._status, self._preview_requested)

    def stop(self) -> None:
        self._backlog += self._reader.read_headers(0)
        for header in list(self._backlog)[-MAX_BACKLOG_FRAMES:]:
            self._process_header(header)
        self._session.finish_case(interrupted=True)
        self._writer.wait_for_writes(SHUTDOWN_WRITE_TIMEOUT_S)

    def post_status_forever(self) -> None:
        last_command_id, previewed_frame = -1, None
        while True:
            post = WorkerPost(role="live", advanced_s=self._advanced_s, live=self._status)
            frame, may_preview = self._frame, not self._session.withholding
            if self._preview_requested and may_preview and frame and frame is not previewed_frame:
                rgb, previewed_frame = frame.to_rgb(to_even_size(frame.size, PREVIEW_PIXELS)), frame
                post.preview = base64.b64encode(encode_jpeg(rgb, quality=75)).decode()
            if latencies_s := sorted(self._latencies_s.copy()):
                self._status.latency_ms = round(1000 * latencies_s[len(latencies_s) * 99 // 100], 1)
            # Read these first, so that the posted state reflects every acknowledged command.
            post.command_results = dict(self._command_results.copy())
            post.withholding = self._session.withholding
            with suppress(ServiceNotRunningError):
                state = self._link.exchange_state(post)
                self._preview_requested = state.preview_requested
                for command_id, command in state.commands.items():
                    if command_id > last_command_id:
                        last_command_id = command_id
                        self._commands.put((command_id, *command))
            time.sleep(POST_INTERVAL_S)

    def _process_header(self, header: FrameHeader) -> None:
        if not header.width:
            self._session.advance_time(header.time_s)
            if header.ended and not self._ended:
                self._ended = True
                self._session.finish_case(interrupted=False)
            return
        if not (image := self._reader.read_image(header)):
            self._status.frames_skipped += 1
            return
        self._frame = Frame(image.to_video_frame(), header.time_s)
        self._writer.source.simulated = header.simulated
        if not self._analyser:
            self._session.detector.process_frame(BoundaryInput(header.time_s))
            self._session.advance_time(header.time_s)
            return
        self._session.process_frame(self._analyser.analyse_frame(self._frame), header.live_since_s)
        latency_s = time.monotonic() - header.captured_s
        self._latencies_s.append(latency_s)
        self._status.frames_analysed += 1
        self._status.frames_within_100_ms += latency_s <= LATENCY_TARGET_S

    def _load_analyser(
        self, settings: SegmentationSettings, frame_sizes: list[Size]
    ) -> FrameAnalyser | None:
        """Return None if no model loads. The unit then still records, with manual cases only."""
        try:
            segmenter, self._status.model_error = load_configured_segmenter(settings, threads=1)
        except InputError as error:
            self._status.model_error = f"Nothing is analysed: {error}"
            return None
        for size in frame_sizes:  # Compiling takes most of a second, so do it before any frame.
            width, height = compute_input_size(size)
            segmenter.segment(np.zeros((height, width, 3), np.uint8), Box(0, 0, *size))
        self._status.model, self._status.backend = segmenter.model_name, segmenter.backend_name
        return FrameAnalyser(segmenter)


def _predict_frame_sizes(source: str | None) -> list[Size]:
    if source and not is_device(source):
        with suppress(InputError):
            first_frame = next(VideoReader([Path(source)]).read_frames())
            return [ContentRegionTracker().update(first_frame).size]
    return [(1920, 1080), (1440, 1080)]
