"""Decides when and where queued jobs run, so that a report never waits for a long job."""

import logging
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from phacobox.admin.adaptation_queue import AdaptationQueue
from phacobox.cases.job_handlers import JobRunner
from phacobox.config.loader import load_config
from phacobox.errors import is_disk_full
from phacobox.service.process import JobRequest, WorkerConfig, WorkerProcess, start_worker
from phacobox.storage.case import Case
from phacobox.storage.job_queue import ANALYSIS_JOBS, VERIFICATION_JOBS, JobName
from phacobox.storage.store import CaseNotFoundError, Store
from phacobox.util.timeouts import TIMEOUT_SCALE

ERASE_DELAY_S = 15.0  # Lets a client finish with the segments of a playlist it has just fetched.
RETRY_DELAY_S = 5.0
# Without progress. Verification reports progress only after each flag.
ANALYSIS_TIMEOUT_S, BACKGROUND_TIMEOUT_S = 600 * TIMEOUT_SCALE, 4 * 3600 * TIMEOUT_SCALE

log = logging.getLogger(__name__)


class RunningJob(NamedTuple):
    request: JobRequest
    child: WorkerProcess
    started_s: float


class JobScheduler:
    def __init__(self, store: Store, config: WorkerConfig) -> None:
        self.written_s = 0.0  # Run time up to which segments are written.
        self.running_job: RunningJob | None = None
        self._store, self._config = store, config
        self._adaptation = AdaptationQueue(store)
        self._due_s: dict[tuple[str, JobName], float] = {}

    def run_next_job(
        self, jobs: tuple[JobName, ...], urgent: bool = False, edits: bool = False
    ) -> bool:
        """Run the first ready one of `jobs` on this thread, and return whether there was one.

        `edits` selects only the slow "video" jobs of imports, splits and merges, which are
        otherwise excluded. `urgent` skips ERASE_DELAY_S.
        """
        for case, job in self._iter_ready_jobs(jobs, urgent):
            if edits != (job == "video" and not case.span):
                continue
            config = load_config(self._store.data_directory).config
            try:
                JobRunner(self._store, config).run_job(case.id, job)
            except CaseNotFoundError:
                pass
            except Exception as error:
                if is_disk_full(error):
                    self._due_s[case.id, job] = time.monotonic() + RETRY_DELAY_S
                else:
                    log.exception("The job %s of case %s failed", job, case.id)
                    self._record_failure(case.id, job)
            else:
                if job == "video" and case.span:
                    self._due_s[case.id, "erase"] = time.monotonic() + ERASE_DELAY_S
                if job == "gather":
                    log.info("Case %s has its report", case.id)
            return True
        return False

    def poll_job_process(self, operating: bool, safe_mode: bool, advanced_s: float) -> None:
        """Start or reap the job process.

        An operation or an analysis preempts verification, and any of those preempts adaptation.
        """
        next_request = self._find_next_request(operating, safe_mode)
        if self.running_job:
            request, child, started_s = self.running_job
            if request.name in ANALYSIS_JOBS:
                timeout_s, is_preempted = ANALYSIS_TIMEOUT_S, False
            elif request.name == "adapt":
                timeout_s, is_preempted = BACKGROUND_TIMEOUT_S, next_request != request
            else:
                has_analysis = next_request is not None and next_request.name in ANALYSIS_JOBS
                timeout_s, is_preempted = BACKGROUND_TIMEOUT_S, operating or has_analysis
            if not child.is_alive:
                if child.process.returncode:
                    self._record_failure(request.case_id, request.name)
            elif time.monotonic() - max(advanced_s, started_s) > timeout_s:
                log.error("The job %s %s has hung", request.name, request.case_id)
                self._record_failure(request.case_id, request.name)
            elif not is_preempted:
                return
            self.kill_job_process()
        elif next_request:
            child = start_worker("job", self._config._replace(job=next_request))
            self.running_job = RunningJob(next_request, child, time.monotonic())

    def kill_job_process(self) -> None:
        if running := self.running_job:
            with suppress(ProcessLookupError):
                os.killpg(running.child.process.pid, signal.SIGKILL)
            running.child.close()
            self.running_job = None

    def _find_next_request(self, operating: bool, safe_mode: bool) -> JobRequest | None:
        is_idle = not (operating or safe_mode)
        for jobs in (ANALYSIS_JOBS, VERIFICATION_JOBS) if is_idle else (ANALYSIS_JOBS,):
            for case, job in self._iter_ready_jobs(jobs):
                return JobRequest(case.id, job, threads=1 if operating else None)
        return JobRequest("", "adapt", None) if is_idle and self._adaptation.is_queued() else None

    def _iter_ready_jobs(
        self, jobs: tuple[JobName, ...], urgent: bool = False
    ) -> Iterator[tuple[Case, JobName]]:
        for key, due_s in list(self._due_s.items()):
            if due_s <= time.monotonic():
                self._due_s.pop(key, None)
        for case, job in self._store.find_ready_jobs(jobs):
            span = case.span
            end_s = span.end_s or 0 if span and span.run == self._config.run_id else -math.inf
            is_due = (case.id, job) not in self._due_s or (urgent and job == "erase")
            if is_due and end_s <= self.written_s:
                yield case, job

    def _record_failure(self, case_id: str, job: JobName | Literal["adapt"]) -> None:
        if job == "adapt":
            self._adaptation.record_failure()
            return
        self._due_s[case_id, job] = time.monotonic() + RETRY_DELAY_S
        self._store.record_job_failure(case_id, job)
