"""Runs tasks in a child process, so that a file that crashes or hangs the decoder fails alone."""

import time
from collections.abc import Callable
from pathlib import Path

from phacobox.batch.task import BatchTask, TaskOutcome, analyse_recording
from phacobox.errors import InputError
from phacobox.util.child_process import Channel, ChildProcess

STALL_TIMEOUT_S = 600  # Without a new frame.
PROGRESS_INTERVAL_S = 0.5

Request = tuple[BatchTask, Path]  # With the scratch directory.
Response = TaskOutcome | float  # The outcome, or the fraction done so far.


class AnalysisProcess:
    """Runs one task at a time, and reuses the child process between tasks."""

    def __init__(self, scratch_directory: Path) -> None:
        self._scratch_directory = scratch_directory
        self._child: ChildProcess[Request, Response] | None = None
        self._cancelled = False

    def run_task(
        self, task: BatchTask, on_progress: Callable[[float], None] = lambda _: None
    ) -> TaskOutcome:
        # Loading and testing the VLM takes several queries, with no progress between them.
        verification_s = 10 * task.options.verification.vlm_timeout_s
        if not self._child or not self._child.is_alive:
            self._child = ChildProcess(serve_tasks)
        fraction, cause = 0.0, "was cancelled"
        try:
            self._child.send((task, self._scratch_directory))
            while not self._cancelled:
                response = self._child.receive(STALL_TIMEOUT_S + (fraction == 1) * verification_s)
                if isinstance(response, TaskOutcome):
                    return response
                on_progress(fraction := response)
        except TimeoutError:
            cause = f"stalled for {STALL_TIMEOUT_S // 60} minutes"
        except ConnectionError:
            cause = "crashed, or ran out of memory"
        self._child.close()
        self._child = None
        return TaskOutcome(task.recording.name, error=f"its analysis {cause}")

    def cancel(self) -> None:
        """Thread-safe."""
        self._cancelled = True
        if child := self._child:
            child.process.kill()


def serve_tasks(channel: Channel[Response, Request]) -> None:
    reported_s = 0.0

    def send_progress(fraction: float) -> None:
        nonlocal reported_s
        if fraction == 1 or time.monotonic() - reported_s > PROGRESS_INTERVAL_S:
            reported_s = time.monotonic()
            channel.send(fraction)

    for task, scratch_directory in channel:
        try:
            channel.send(analyse_recording(task, scratch_directory, send_progress))
        except Exception as error:  # No recording may stop the batch.
            channel.send(TaskOutcome(task.recording.name, error=describe_error(error)))


def describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, InputError):
        return str(error)
    return f"its analysis failed: {type(error).__name__}: {error}"
