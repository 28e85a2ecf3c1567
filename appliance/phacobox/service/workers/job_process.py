"""The worker that runs one analysis, verification or adaptation job. Exiting frees its memory."""

import os
import threading
import time
from contextlib import suppress

from phacobox.admin.model_registry import ModelUnavailableError
from phacobox.cases.job_handlers import JobRunner
from phacobox.config.loader import load_config
from phacobox.labelling.adaptation import AdaptationJob
from phacobox.service.ipc.messages import WorkerPost
from phacobox.service.link import Link, ServiceNotRunningError
from phacobox.service.process import WorkerConfig
from phacobox.storage.job_queue import ANALYSIS_JOBS
from phacobox.storage.store import CaseNotFoundError, Store

MODEL_RETRY_DELAY_S = 10.0


def run_job_process(config: WorkerConfig, stop_event: threading.Event) -> None:
    assert config.job
    job, directory, posted_s = config.job, config.data_directory, 0.0

    def post_status(fraction: float, error: str = "") -> None:
        nonlocal posted_s
        if error or not fraction or time.monotonic() - posted_s >= 1:
            posted_s, progress = time.monotonic(), min(fraction, 1.0)
            post = WorkerPost(
                role="job", advanced_s=posted_s, job_progress=progress, job_error=error
            )
            with suppress(ServiceNotRunningError):
                Link(directory).exchange_state(post)

    post_status(0.0)
    if job.name not in ANALYSIS_JOBS:
        os.nice(19)
    store = Store(directory)
    if job.name == "adapt":
        AdaptationJob(store, load_config(directory).config.segmentation, post_status).run()
        return
    while True:
        runner = JobRunner(store, load_config(directory).config, job.threads, post_status)
        try:
            with suppress(CaseNotFoundError):
                runner.run_job(job.case_id, job.name)
            return
        except ModelUnavailableError as error:  # Another model's results must not be stored.
            post_status(0.0, str(error))
        if stop_event.wait(MODEL_RETRY_DELAY_S):
            return
