"""Locks the data directory, keeps the workers running, and reports their health to systemd."""

import logging
import math
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from phacobox import __version__
from phacobox.config.loader import load_config, update_snapshot
from phacobox.config.schema import Config
from phacobox.errors import InputError
from phacobox.service import systemd
from phacobox.service.device_upgrade import keep_previous_device
from phacobox.service.diagnostics import find_problems
from phacobox.service.ipc.frame_buffer import FrameRingBuffer
from phacobox.service.ipc.messages import Status, WorkerRole
from phacobox.service.ipc.server import ControlServer, serve_control_socket
from phacobox.service.link import Link, ServiceNotRunningError
from phacobox.service.live.skip_state import SkipState
from phacobox.service.process import EXIT_REOPEN_DEVICE, WorkerConfig, WorkerProcess, start_worker
from phacobox.storage.store import Store
from phacobox.util.files import lock_directory
from phacobox.util.timeouts import TIMEOUT_SCALE

ROLES: tuple[WorkerRole, ...] = ("recorder", "live", "clerk", "site")  # In shutdown order.
PIPELINE_ROLES = ROLES[:2]
STALE_TIMEOUT_S = 5 * TIMEOUT_SCALE  # Without progress, after which WATCHDOG=1 is withheld.
HANG_TIMEOUT_S = {"recorder": 20, "live": 20, "clerk": 300, "site": math.inf}  # Before scaling.
START_TIMEOUT_S, STOP_TIMEOUT_S = 120 * TIMEOUT_SCALE, 15 * TIMEOUT_SCALE
READY_TIMEOUT_S = 30 * TIMEOUT_SCALE
LOCK_TIMEOUT_S = 5 * TIMEOUT_SCALE  # For the workers of a killed service to exit.
MAX_BACKOFF_S = 30

log = logging.getLogger(__name__)


@dataclass
class WorkerState:
    role: WorkerRole
    child: WorkerProcess | None = None
    settings: object = None  # From _select_settings, when it started.
    started_s: float = 0.0
    due_s: float = 0.0
    restarts: int = 0
    consecutive_failures: int = 0


def run_service(config: WorkerConfig, must_listen: bool) -> None:
    """Run until SIGTERM or SIGINT. Unless `must_listen`, a port in use is replaced."""
    store = Store(config.data_directory)
    with ExitStack() as stack:
        lock_fd, listener_fd = _lock_data_directory(store, stack), systemd.get_listener_fd()
        if must_listen and listener_fd < 0 and config.address:
            _check_address(*config.address)
        systemd.configure_logging()
        if not must_listen and listener_fd < 0 and config.address:
            listener_fd = stack.enter_context(_listen_on_free_port(*config.address)).fileno()
        if not config.source:
            keep_previous_device(store)
        stop_event = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop_event.set())
        config = config._replace(
            data_directory=store.data_directory,
            lock_fd=lock_fd,
            listener_fd=listener_fd,
            frame_buffer_fds=tuple(FrameRingBuffer.create()),
        )
        supervisor = Supervisor(config, SkipState.read(store).withholding)
        stack.enter_context(serve_control_socket(supervisor.control_server, store.data_directory))
        stack.callback(supervisor.stop_workers)
        log.info("Phacobox %s is starting", __version__)
        while not stop_event.is_set():
            supervisor.poll_workers()
            time.sleep(0.1)


def _check_address(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise InputError(f"--listen {host}:{port}: {error.strerror}") from error


def _listen_on_free_port(host: str, preferred_port: int) -> socket.socket:
    try:
        return socket.create_server((host, preferred_port))
    except OSError as error:
        listener = socket.create_server((host, 0))
        url = f"http://{host}:{listener.getsockname()[1]}"
        log.warning("Port %d: %s. Using %s instead", preferred_port, error.strerror, url)
        return listener


def _lock_data_directory(store: Store, stack: ExitStack) -> int:
    deadline_s, directory = time.monotonic() + LOCK_TIMEOUT_S, store.data_directory
    while True:
        with suppress(BlockingIOError):
            return stack.enter_context(lock_directory(store.segment_buffer.directory, wait=False))
        with suppress(ServiceNotRunningError):
            Link(directory).send_request("status")
            deadline_s = 0
        if time.monotonic() > deadline_s:
            raise InputError(f"{directory}: another `phacobox serve` is already using it")
        time.sleep(0.1)


def _select_settings(role: WorkerRole, config: Config) -> object:
    """Return the tables that the worker reads only when it starts."""
    return {
        "recorder": (config.capture, config.recording),
        "live": (config.segmentation, config.cases),
    }.get(role)


class Supervisor:
    def __init__(self, config: WorkerConfig, withholding: bool) -> None:
        self.control_server = ControlServer(self.get_status, withholding)
        self._state, self._config = self.control_server.state, config
        self._workers = [WorkerState(role) for role in ROLES if role != "site" or config.address]
        self._loaded = load_config(config.data_directory)
        self._started_s, self._published_s = time.monotonic(), -math.inf
        self._ready, self._summary = False, ""
        self._logged_messages: set[str] = set()

    def poll_workers(self) -> None:
        now_s, posted = time.monotonic(), self._state.advanced_s
        for worker in self._workers:
            if worker.child:
                self._check_worker(worker, worker.child, now_s)
            elif now_s >= worker.due_s:
                worker.child, worker.started_s = start_worker(worker.role, self._config), now_s
                worker.settings = _select_settings(worker.role, self._loaded.config)
        self._state.all_started = all(worker.role in posted for worker in self._workers[1:])
        is_up = all(role in posted for role in PIPELINE_ROLES)
        if not self._ready and (is_up or now_s - self._started_s > READY_TIMEOUT_S):
            self._ready = True
            systemd.notify("READY=1")
        if now_s - self._published_s >= systemd.get_watchdog_interval_s():
            self._published_s, self._loaded = now_s, load_config(self._config.data_directory)
            with suppress(OSError, InputError):  # Retried at the next interval.
                update_snapshot(self._config.data_directory)
            status = self.get_status()
            self._publish_status(status)
            self._restart_reconfigured_workers(status)

    def stop_workers(self) -> None:
        systemd.notify("STOPPING=1")
        for worker in self._workers:
            self._state.pipeline_stopped = worker.role not in PIPELINE_ROLES
            if child := worker.child:
                child.process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(STOP_TIMEOUT_S)
                child.close()
        log.info("Stopped")

    def get_status(self) -> Status:
        now_s, status = time.monotonic(), self.control_server.status.model_copy()
        stale_roles = [
            role
            for role in PIPELINE_ROLES
            if now_s - self._state.advanced_s.get(role, -math.inf) > STALE_TIMEOUT_S
        ]
        down_roles = [
            worker.role
            for worker in self._workers
            if self._ready and (worker.role in stale_roles or worker.consecutive_failures > 1)
        ]
        status.version, status.uptime_s = __version__, now_s - self._started_s
        status.healthy, status.config_error = not stale_roles, self._loaded.error
        status.restarts = {worker.role: worker.restarts for worker in self._workers}
        status.storage.job_progress = self.control_server.job_progress
        status.storage.job_error = self.control_server.job_error if status.storage.job else ""
        status.problems = find_problems(status, self._loaded.config, down_roles)
        return status

    def _check_worker(self, worker: WorkerState, child: WorkerProcess, now_s: float) -> None:
        if child.is_alive:
            advanced_s = self._state.advanced_s.get(worker.role, -math.inf)
            if advanced_s < worker.started_s:
                advanced_s = worker.started_s + START_TIMEOUT_S
            if now_s - advanced_s > HANG_TIMEOUT_S[worker.role] * TIMEOUT_SCALE:
                log.error("The %s worker has hung", worker.role)
                child.process.kill()
                worker.started_s = now_s
            elif now_s - worker.started_s > MAX_BACKOFF_S:
                worker.consecutive_failures = 0
            return
        child.close()
        worker.child = None
        if child.process.returncode not in (0, EXIT_REOPEN_DEVICE):
            log.error("The %s worker exited with status %d", worker.role, child.process.returncode)
            worker.restarts += 1
            worker.consecutive_failures += 1
        backoff_s = 0.25 * (2 ** min(worker.consecutive_failures, 10) - 2)
        worker.due_s = now_s + min(backoff_s, 2 if worker.role == "recorder" else MAX_BACKOFF_S)

    def _publish_status(self, status: Status) -> None:
        if status.healthy:
            systemd.notify("WATCHDOG=1")
        if status.summary != self._summary:
            self._summary = status.summary
            systemd.notify(f"STATUS={status.summary}")
        for problem in status.problems:
            if problem.message not in self._logged_messages:
                (log.error if problem.level == "error" else log.warning)("%s", problem.message)
        self._logged_messages = {problem.message for problem in status.problems}

    def _restart_reconfigured_workers(self, status: Status) -> None:
        """An operation defers a restart. In safe mode, only turning capture off applies."""
        config, error = self._loaded
        is_busy = {
            "recorder": status.live.operating and status.capture.signal == "live",
            "live": status.live.case_id is not None,
        }
        for worker in self._workers:
            settings = _select_settings(worker.role, config)
            is_turning_off = worker.role == "recorder" and config.capture.device == "none"
            may_restart = (is_turning_off or not error) and not is_busy.get(worker.role)
            if worker.child and may_restart and settings != worker.settings:
                log.info("Restarting the %s worker to apply new settings", worker.role)
                worker.settings = settings
                worker.child.process.terminate()
