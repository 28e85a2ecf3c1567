"""Starts a worker process, and runs its entry point in the child."""

import logging
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal, NamedTuple, NoReturn

from phacobox.service.ipc.messages import WorkerRole
from phacobox.service.systemd import configure_logging
from phacobox.storage.job_queue import JobName
from phacobox.util.child_process import Channel, ChildProcess

EXIT_REOPEN_DEVICE = 75  # The recorder exits with this to release a blocked device.
FLUSH_GRACE_PERIOD_S = 1.5
# Each is called with (WorkerConfig, stop_event), and imported only in its own process.
ENTRY_POINTS: dict[WorkerRole, str] = {
    "recorder": "phacobox.service.workers.recorder:run_recorder",
    "live": "phacobox.service.workers.live_analysis:run_live_analysis",
    "clerk": "phacobox.service.workers.maintenance:run_maintenance",
    "site": "phacobox.web.worker:run_web_server",
    "job": "phacobox.service.workers.job_process:run_job_process",
}
# Increments: a job is a child of the maintenance worker, so its niceness is 12.
NICENESS: dict[WorkerRole, int] = {"recorder": 0, "live": 2, "clerk": 8, "site": 8, "job": 4}

log = logging.getLogger(__name__)


class JobRequest(NamedTuple):
    case_id: str  # Empty for "adapt", which belongs to no case.
    name: JobName | Literal["adapt"]
    threads: int | None


class WorkerConfig(NamedTuple):
    data_directory: Path
    run_id: str
    source: str | None = None  # None is capture.device.
    speed: float = 1.0
    address: tuple[str, int] | None = None  # None disables the web interface.
    frame_buffer_fds: tuple[int, ...] = ()
    lock_fd: int = -1  # Held by every worker, so that no service starts while one still writes.
    listener_fd: int = -1  # A listening socket, which replaces `address`.
    job: JobRequest | None = None


WorkerProcess = ChildProcess[tuple[WorkerRole, WorkerConfig], None]


def start_worker(role: WorkerRole, config: WorkerConfig) -> WorkerProcess:
    """`config` is not passed in argv, because a replayed file's name may identify a patient."""
    fds = [config.lock_fd, config.listener_fd if role == "site" else -1]
    if role in ("recorder", "live"):
        fds += config.frame_buffer_fds
    child = ChildProcess(run_worker, pass_fds=[fd for fd in fds if fd >= 0])
    with suppress(ConnectionError):  # A child that has already exited is restarted.
        child.send((role, config))
    return child


def run_worker(channel: Channel[None, tuple[WorkerRole, WorkerConfig]]) -> NoReturn:
    role, config = channel.receive()
    stop_event = threading.Event()

    def flush_last_segment() -> None:
        stop_event.set()
        time.sleep(FLUSH_GRACE_PERIOD_S)

    if role == "recorder":
        channel.on_parent_exit = flush_last_segment
    if role == "job":
        # A process group, so that its VLM is killed with it. A new session would defeat
        # niceness, because the kernel's autogroups share processor time by session.
        os.setpgrp()
        channel.on_parent_exit = lambda: os.killpg(0, signal.SIGKILL)
    elif role != "site":
        signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    with suppress(OSError):  # The name that top and ps show.
        Path("/proc/self/comm").write_text(f"phaco-{role}")
    os.nice(NICENESS[role])
    configure_logging()
    # A worker with a dead thread would appear healthy.
    threading.excepthook = lambda failure: _exit_with_error(role, failure.exc_value)
    try:
        resolve_name(ENTRY_POINTS[role])(config, stop_event)
    except Exception as error:
        _exit_with_error(role, error)
    os._exit(0)  # A thread may be blocked in a driver.


def _exit_with_error(role: WorkerRole, error: BaseException | None) -> NoReturn:
    with suppress(Exception):
        log.error("The %s worker failed", role, exc_info=error)
    os._exit(1)
