"""The worker that maintains the store: jobs, footage, retention and free disk space."""

import math
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from phacobox.cases.footage import collect_footage
from phacobox.cases.retention import apply_retention
from phacobox.cases.step_learning import update_unit_priors
from phacobox.cases.vlm_monitor import VlmMonitor
from phacobox.config.loader import load_config
from phacobox.errors import InputError, is_disk_full
from phacobox.service.ipc.messages import StorageStatus, WorkerPost
from phacobox.service.link import Link, ServiceNotRunningError
from phacobox.service.process import WorkerConfig
from phacobox.service.workers.job_scheduler import JobScheduler
from phacobox.storage import disk_space
from phacobox.storage.job_queue import REPORT_JOBS, VIDEO_JOBS
from phacobox.storage.retention_clock import CLOCK_FILE, RetentionClock, convert_wall_time
from phacobox.storage.store import Store

POLL_INTERVAL_S, FOOTAGE_INTERVAL_S, MAINTENANCE_INTERVAL_S = 0.4, 3.0, 60.0
RECENT_CASE_COUNT = 10
FOOTAGE_DELAY_S, FOOTAGE_DELAY_AFTER_REPLAY_S = 120.0, 5.0  # In run time.


def run_maintenance(config: WorkerConfig, stop_event: threading.Event) -> None:
    worker = MaintenanceWorker(config)

    def run_until_stopped(work: Callable[[], bool | None]) -> None:
        while not stop_event.is_set():
            try:
                if work():
                    continue
            except OSError as error:
                if not is_disk_full(error):
                    raise
            stop_event.wait(POLL_INTERVAL_S)

    def start_thread(work: Callable[[], bool]) -> threading.Thread:
        thread = threading.Thread(target=run_until_stopped, args=(work,), daemon=True)
        thread.start()
        return thread

    report_thread = start_thread(lambda: worker.scheduler.run_next_job(REPORT_JOBS))
    file_thread = start_thread(worker.run_file_jobs)
    start_thread(lambda: worker.scheduler.run_next_job(VIDEO_JOBS, edits=True))  # Never joined.
    start_thread(worker.vlm_monitor.probe_if_due)  # Never joined.
    run_until_stopped(worker.exchange_status)
    worker.scheduler.kill_job_process()
    report_thread.join()
    file_thread.join()
    worker.finish_pending_jobs()


class MaintenanceWorker:
    def __init__(self, config: WorkerConfig) -> None:
        self._store, self._link = Store(config.data_directory), Link(config.data_directory)
        self.scheduler, self._run_id = JobScheduler(self._store, config), config.run_id
        self._status, self._state = StorageStatus(), self._link.exchange_state()
        self.vlm_monitor = VlmMonitor(self._store)
        self._clock_offset_s = self._store.get_elapsed_s() - time.monotonic()
        self._collected_s = self._maintained_s = self._measured_s = -math.inf
        with suppress(OSError):
            self._store.recover_transactions()
            self._store.reset_failed_jobs()

    def exchange_status(self) -> None:
        now_s, running = time.monotonic(), self.scheduler.running_job
        if now_s - self._measured_s >= 1:
            self._measured_s, self._status = now_s, self._measure_storage()
        self._status.vlm_error = self.vlm_monitor.error
        self._status.job = running.request.name if running else ""
        self._status.job_case_id = running.request.case_id if running else None
        with suppress(ServiceNotRunningError):
            post = WorkerPost(role="clerk", advanced_s=now_s, storage=self._status)
            self._state = self._link.exchange_state(post)
        state, safe_mode = self._state, bool(load_config(self._store.data_directory).error)
        self.scheduler.written_s = state.capture.written_s
        self.scheduler.poll_job_process(state.operating, safe_mode, state.advanced_s.get("job", 0))

    def run_file_jobs(self) -> bool:
        """Run the slow file operations, which must not delay a report or the status."""
        now_s, has_ended = time.monotonic(), self._state.capture.signal == "ended"
        if now_s - self._collected_s >= FOOTAGE_INTERVAL_S:
            self._collected_s = now_s
            self._collect_footage(FOOTAGE_DELAY_AFTER_REPLAY_S if has_ended else FOOTAGE_DELAY_S)
            self._backfill_start_times()
        if now_s - self._maintained_s >= MAINTENANCE_INTERVAL_S:
            self._maintained_s = now_s
            self._apply_retention()
            self._save_retention_clock()
            self._store.recover_transactions()
            if not self._state.operating:
                update_unit_priors(self._store)
        return self.scheduler.run_next_job(VIDEO_JOBS, urgent=self._status.hours_left == 0)

    def finish_pending_jobs(self) -> None:
        """At shutdown, write the last case's report and MP4. Other jobs wait for the next start."""
        run_next_job = self.scheduler.run_next_job
        with suppress(OSError, ServiceNotRunningError):
            self._save_retention_clock()
            if self._link.exchange_state().pipeline_stopped:
                self.scheduler.written_s = math.inf
                self._collect_footage(-math.inf)
                while run_next_job(REPORT_JOBS) or run_next_job(VIDEO_JOBS, urgent=True):
                    pass

    def _collect_footage(self, delay_s: float) -> None:
        for case in self._store.list_buffered_cases():
            if case.kind == "withheld" and case.span:
                self._store.segment_buffer.erase_span(case.span)
        collect_footage(self._store, self._run_id, self._state.capture.time_s - delay_s)

    def _apply_retention(self) -> None:
        config, error = load_config(self._store.data_directory)
        if not error:  # Safe mode must not delete video.
            total_bytes, size = self._status.total_bytes, self._state.capture.size
            min_free_bytes = disk_space.compute_min_free_bytes(total_bytes, size, config.recording)
            elapsed_s = self._clock_offset_s + time.monotonic()
            apply_retention(self._store, config.retention, elapsed_s, min_free_bytes)

    def _save_retention_clock(self) -> None:
        wall_s = time.time() if convert_wall_time(time.time()) else None
        clock = RetentionClock(elapsed_s=self._clock_offset_s + time.monotonic(), wall_s=wall_s)
        clock.save(self._store.data_directory / CLOCK_FILE)

    def _backfill_start_times(self) -> None:
        """Date this run's cases that started before the clock was set."""
        if not convert_wall_time(time.time()):
            return
        origin_s = time.time() - self._state.capture.time_s
        for case_id in self._store.list_undated_case_ids(self._run_id):
            with suppress(InputError), self._store.edit_case(case_id) as case:
                assert case.span
                case.started_at = convert_wall_time(origin_s + case.span.start_s)
                case.queue_jobs("report")

    def _measure_storage(self) -> StorageStatus:
        status = StorageStatus(**self._store.count_cases()._asdict())
        recording = load_config(self._store.data_directory).config.recording
        status.total_bytes, _, status.free_bytes = shutil.disk_usage(self._store.data_directory)
        status.recent_tracking = self._store.list_recent_tracking_qualities(RECENT_CASE_COUNT)
        status.tape_bytes = self._store.segment_buffer.count_video_bytes()
        reserve_bytes = disk_space.compute_reserve_bytes(status.total_bytes, recording)
        hourly_bytes = disk_space.compute_bytes_per_hour(self._state.capture.size, recording)
        available_bytes = max(status.free_bytes - status.tape_bytes - reserve_bytes, 0)
        status.hours_left = available_bytes / hourly_bytes
        return status
