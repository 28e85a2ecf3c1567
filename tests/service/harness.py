"""The recorder and live analysis in one process, without real-time pacing."""

import av
from tools.soak.videos import SMALL_SIZE, render_scenes

from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.capture.sources import CapturedFrame
from phacobox.cases.footage import collect_footage
from phacobox.cases.job_handlers import JobRunner
from phacobox.config.schema import Config
from phacobox.service.ipc.frame_buffer import FrameBufferReader, FrameBufferWriter, FrameRingBuffer
from phacobox.service.live.case_writer import CaseWriter
from phacobox.service.live.session import LiveSession
from phacobox.service.live.skip_state import SkipState
from phacobox.service.workers.recorder import Recorder
from phacobox.surgery.observations import ObservationSource
from phacobox.util.ids import generate_id
from phacobox.video.frame import Frame


class StubSource:
    name = mode = ""
    simulated = lossless = True


class PipelineHarness:
    def __init__(self, store, segmenter=None):
        self.store, self.run_id, self.time_s = store, generate_id(), 0.0
        buffer = FrameRingBuffer.create()
        self.recorder = Recorder(
            StubSource(),
            Config(),
            store.segment_buffer.begin_run(self.run_id),
            FrameBufferWriter(buffer),
        )
        self.writer = CaseWriter(store, self.run_id, ObservationSource())
        self.session = LiveSession(self.writer, SkipState.read(store), 600, 0.0)
        self._reader = FrameBufferReader(buffer)
        self._analyser = segmenter and FrameAnalyser(segmenter)

    def play_scenes(self, *scenes, size=SMALL_SIZE, fps=3, analysed=True):
        start_s = self.time_s
        for time_s, rgb in render_scenes(scenes, size, fps):
            self.feed_frame(rgb, start_s + time_s, analysed)
            self.time_s = start_s + time_s + 1 / fps
        return self

    def feed_frame(self, rgb, time_s, analysed=True):
        self.recorder.withholding = self.session.withholding
        self.recorder.process_frame(
            CapturedFrame(Frame(av.VideoFrame.from_ndarray(rgb, "rgb24"), time_s), 0)
        )
        for header in self._reader.read_headers(0):
            if analysed and self._analyser:
                frame = Frame(self._reader.read_image(header).to_video_frame(), header.time_s)
                self.session.process_frame(self._analyser.analyse_frame(frame), header.live_since_s)

    def crash(self):
        self.recorder.close()
        self.writer.wait_for_writes()

    def finish(self):
        """Run all pending jobs, and return the case directories in time order."""
        self.session.finish_case(interrupted=False)
        self.crash()
        collect_footage(self.store, self.run_id, float("inf"))
        for case_id in self.store.find_case_ids("busy"):
            JobRunner(self.store, Config()).run_pending_jobs(case_id)
        return self.list_stored("case")

    def list_stored(self, kind):
        directories = [
            self.store.get_case_directory(row["id"]) for row in self.store.list_cases(kind)
        ]
        return sorted(directories, key=lambda directory: directory.load_case().span.start_s)
