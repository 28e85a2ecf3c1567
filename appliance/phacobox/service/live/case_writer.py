"""Writes live cases and observations to the store, in order, on a background thread."""

import itertools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from phacobox.analysis.boundary_detector import RecordingInterval
from phacobox.analysis.frame_analyser import FrameAnalysis
from phacobox.analysis.observation_builder import ObservationBuilder
from phacobox.errors import InputError, is_disk_full
from phacobox.service.live.skip_state import SkipState
from phacobox.storage.case import BufferSpan, Case, CaseAlert
from phacobox.storage.retention_clock import convert_wall_time
from phacobox.storage.segment_buffer import OBSERVATIONS_SUFFIX, format_segment_name
from phacobox.storage.store import Store
from phacobox.surgery.observations import ObservationSource

CHUNK_DURATION_S = 5.0
MAX_PENDING_WRITES = 1000  # Over an hour of observation chunks, held while writes fail.
MAX_ALERTS = 500
INTERRUPTED_WARNING = "The unit stopped during this case. If it went on, the rest is the next case."

log = logging.getLogger(__name__)


class CaseWriter:
    def __init__(self, store: Store, run_id: str, source: ObservationSource) -> None:
        self.source = source
        self.time_s = 0.0  # The current run time.
        self._store, self._run_id = store, run_id
        self._run_directory = store.segment_buffer.directory / run_id
        self._builder: ObservationBuilder | None = None
        self._chunk_start_s = 0.0
        self._tasks: queue.Queue[Callable[[], object]] = queue.Queue()
        self._tasks.put(lambda: store.segment_buffer.begin_run(run_id))
        threading.Thread(target=self._run_tasks, name="case-writer", daemon=True).start()

    def add_frame(self, analysis: FrameAnalysis) -> None:
        self.advance_time(analysis.frame.time_s)
        if not self._builder:
            self._builder, self._chunk_start_s = ObservationBuilder(), analysis.frame.time_s
        self._builder.add_frame(analysis)

    def advance_time(self, time_s: float) -> None:
        self.time_s = time_s
        if time_s - self._chunk_start_s >= CHUNK_DURATION_S:
            self.flush_observations()

    def flush_observations(self) -> None:
        builder, self._builder = self._builder, None
        if builder and self._tasks.qsize() < MAX_PENDING_WRITES:
            observations = builder.build_observations(replace(self.source))
            times_s, size = observations.frames["time_s"], tuple(observations.frames["size"][0])
            end_s = times_s[-1] + 0.001
            name = format_segment_name(times_s[0], end_s, len(times_s), size, OBSERVATIONS_SUFFIX)
            self._tasks.put(lambda: observations.save(self._run_directory / name))

    def begin_interval(self, interval: RecordingInterval) -> None:
        if interval.kind == "footage":
            return
        self.flush_observations()
        case = Case(
            id=interval.id,
            kind=interval.kind,
            started_at=convert_wall_time(time.time() - (self.time_s - interval.start_s)),
            simulated=self.source.simulated,
            doubtful_start=interval.start_warning,
            span=BufferSpan(run=self._run_id, start_s=interval.start_s),
        )
        self._tasks.put(lambda: self._add_case(case))

    def pause_interval(self, interval: RecordingInterval) -> None:
        if interval.kind == "case":
            self.flush_observations()
            self._queue_edit(interval.id, lambda case: case.queue_jobs("gather"))

    def end_interval(self, interval: RecordingInterval, end_s: float, warning: str) -> None:
        if interval.kind != "footage":
            self.flush_observations()
            self._queue_close(interval.id, interval.start_s, end_s, warning)

    def add_alert(self, interval: RecordingInterval, alert: CaseAlert) -> None:
        def append(case: Case) -> None:
            case.alerts = [*case.alerts, alert][:MAX_ALERTS]

        self._queue_edit(interval.id, append)

    def save_skip_state(self, skip_state: SkipState) -> None:
        self._tasks.put(lambda: skip_state.write(self._store))

    def wait_for_writes(self, timeout_s: float = math.inf) -> None:
        deadline_s = time.monotonic() + timeout_s
        while self._tasks.unfinished_tasks and time.monotonic() < deadline_s:
            time.sleep(0.02)

    def recover_open_cases(self, skip_state: SkipState) -> Case | None:
        """Close the cases that a crash left open, except this run's last, which is returned."""
        cases = self._store.list_buffered_cases()
        open_cases = [(case.span, case) for case in cases if case.span and case.is_running]
        open_cases.sort(key=lambda pair: (pair[0].run, pair[0].start_s, pair[1].kind))
        resumed = None
        for (span, case), (later, _) in itertools.pairwise([*open_cases, (None, None)]):
            assert span and case
            if later and later.run == span.run:
                self._queue_close(case.id, span.start_s, later.start_s, "")
            elif span.run == self._run_id:
                resumed = case
            else:
                end_s = span.start_s + self._store.segment_buffer.get_duration_s(span) + 1
                if skip_state.armed and skip_state.confirmed_s and case.kind == "case":
                    cut_s = max(math.floor(skip_state.confirmed_s) + 1, span.start_s)
                    rest = Case(kind="withheld", span=BufferSpan(run=span.run, start_s=cut_s))
                    close_case(rest, max(end_s, cut_s), "")
                    self._tasks.put(partial(self._store.add_case, rest))
                    end_s = min(end_s, cut_s)
                self._queue_close(case.id, span.start_s, end_s, INTERRUPTED_WARNING)
        return resumed

    def _queue_close(self, case_id: str, start_s: float, end_s: float, warning: str) -> None:
        self._queue_edit(case_id, lambda case: close_case(case, end_s, warning))
        if end_s <= start_s:  # Discarded.
            self._tasks.put(lambda: self._store.delete_case(case_id))

    def _add_case(self, case: Case) -> None:
        case.stored_at_s = self._store.get_elapsed_s()
        self._store.add_case(case)
        if case.kind == "case":
            log.info("Case %s has started", case.id)

    def _queue_edit(self, case_id: str, change: Callable[[Case], None]) -> None:
        def task() -> None:
            with self._store.edit_case(case_id) as case:
                change(case)

        self._tasks.put(task)

    def _run_tasks(self) -> None:
        while True:
            task = self._tasks.get()
            for attempt in itertools.count():
                try:
                    with suppress(InputError, FileNotFoundError):  # The case has been deleted.
                        task()
                    break
                except OSError as error:  # Retry, because a dropped task may be a skip.
                    if not is_disk_full(error) and attempt % 60 == 0:
                        log.exception("A write to the store failed, and will be retried")
                    time.sleep(1)
            self._tasks.task_done()


def close_case(case: Case, end_s: float, warning: str) -> None:
    assert case.span
    case.span.end_s, case.doubtful_end = end_s, warning
    if case.kind == "withheld":
        case.queue_jobs("erase")
        return
    # The eye leaves the view at the end of every case, so that last alert is dropped.
    duration_s = end_s - case.span.start_s
    alerts = [alert for alert in case.alerts if alert.time_s < duration_s]
    if alerts and alerts[-1].kind == "eye_left_view" and alerts[-1].time_s > duration_s - 7:
        alerts.pop()
    case.alerts = alerts
    case.queue_jobs("gather", "video", "erase")
    log.info("Case %s has ended", case.id)
