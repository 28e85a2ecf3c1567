"""Runs tasks on this machine."""

import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from phacobox.batch.task import BatchTask, TaskOutcome
from phacobox.batch.worker_process import AnalysisProcess
from phacobox.util.parallel import get_cpu_count

BYTES_PER_JOB = 2 * 10**9  # With SAM 2 and a small VLM.


def get_default_job_count() -> int:
    """One recording per core is faster than all cores on one, if memory allows."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(get_cpu_count(), memory_bytes // BYTES_PER_JOB), 1)


def run_locally(
    tasks: Sequence[BatchTask],
    job_count: int,
    scratch_directory: Path,
    on_progress: Callable[[str, float], None],
) -> Generator[TaskOutcome, None, None]:
    """Yield outcomes in order of completion. `on_progress` is called from other threads."""
    processes = [AnalysisProcess(scratch_directory) for _ in range(job_count)]
    idle: SimpleQueue[AnalysisProcess] = SimpleQueue()
    for process in processes:
        idle.put(process)

    def run_task(task: BatchTask) -> TaskOutcome:
        process = idle.get()
        try:
            return process.run_task(task, partial(on_progress, task.recording.name))
        finally:
            idle.put(process)

    with ThreadPoolExecutor(job_count) as pool:
        try:
            for future in as_completed(pool.submit(run_task, task) for task in tasks):
                yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in processes:
                process.cancel()
