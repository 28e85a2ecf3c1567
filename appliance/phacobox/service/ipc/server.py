"""The supervisor's end of the control socket. Its state is in memory only."""

import itertools
import json
import logging
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from phacobox.service.ipc.messages import Request, SharedState, Status, WorkerPost
from phacobox.service.link import SOCKET_FILE, TIMEOUT_S, open_socket_address
from phacobox.util.timeouts import TIMEOUT_SCALE

MAX_REQUEST_BYTES = 2_000_000
COMMAND_TIMEOUT_S = 10 * TIMEOUT_SCALE
PREVIEW_REQUEST_TTL_S, PREVIEW_MAX_AGE_S = 5.0, 2.0

log = logging.getLogger(__name__)


class ControlServer:
    def __init__(self, get_status: Callable[[], Status], withholding: bool) -> None:
        self.state = SharedState(withholding=withholding)
        self.status = Status()  # Holds the sections that the workers post.
        self.job_progress, self.job_error = 0.0, ""
        self._origin_s: float | None = None
        self._preview, self._preview_s, self._preview_requested_s = "", 0.0, -PREVIEW_REQUEST_TTL_S
        self._command_ids = itertools.count()
        self._command_results: dict[int, bool] = {}
        self._condition = threading.Condition()
        self._handlers: dict[str, Callable[[Request], object]] = {
            "status": lambda _: get_status(),
            "preview": lambda _: self._get_preview(),
            "command": self._run_command,
            "begin": lambda _: self._get_origin_s(),
            "post": lambda request: self._exchange_state(request.post),
        }

    def handle_request(self, line: bytes) -> bytes:
        request = Request.model_validate(json.loads(line))
        response = self._handlers[request.what](request)
        return json.dumps(response, default=BaseModel.model_dump).encode() + b"\n"

    def _get_preview(self) -> str:
        self._preview_requested_s = time.monotonic()
        is_fresh = self._preview_requested_s - self._preview_s < PREVIEW_MAX_AGE_S
        return self._preview if is_fresh and not self.state.withholding else ""

    def _run_command(self, request: Request) -> bool:
        """Queue the command for the live worker, and return whether it was applied in time."""
        if not request.command:
            return False
        with self._condition:
            command_id, commands = next(self._command_ids), self.state.commands
            commands[command_id] = request.command, request.case_id
            self._condition.wait_for(lambda: command_id not in commands, COMMAND_TIMEOUT_S)
            commands.pop(command_id, None)
            return self._command_results.pop(command_id, False)

    def _get_origin_s(self) -> float:
        """Return the monotonic time at which this run began. The first request sets it."""
        self._origin_s = self._origin_s or time.monotonic()
        return self._origin_s

    def _exchange_state(self, post: WorkerPost | None) -> SharedState:
        state, status = self.state, self.status
        with self._condition:
            if post:
                self._store_post(post)
                self._condition.notify_all()
            request_age_s = time.monotonic() - self._preview_requested_s
            state.preview_requested = request_age_s < PREVIEW_REQUEST_TTL_S
            state.capture, state.operating = status.capture, status.live.operating
            state.buffered_bytes = status.storage.tape_bytes
            return state.model_copy(deep=True)

    def _store_post(self, post: WorkerPost) -> None:
        status = self.status
        status.capture, status.live = post.capture or status.capture, post.live or status.live
        status.storage = post.storage or status.storage
        self.state.advanced_s[post.role] = post.advanced_s
        if post.role == "live":
            self.state.withholding = post.withholding
        if post.role == "job":
            self.job_progress, self.job_error = post.job_progress, post.job_error
        if post.preview:
            self._preview, self._preview_s = post.preview, time.monotonic()
        for command_id, was_applied in post.command_results.items():
            if self.state.commands.pop(command_id, None):
                self._command_results[command_id] = was_applied


@contextmanager
def serve_control_socket(control_server: ControlServer, data_directory: Path) -> Iterator[None]:
    """Access is restricted by the permissions of the data directory's private/."""

    class Handler(socketserver.StreamRequestHandler):
        timeout = TIMEOUT_S

        def handle(self) -> None:
            self.wfile.write(control_server.handle_request(self.rfile.readline(MAX_REQUEST_BYTES)))

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads, request_queue_size = True, 128

        def handle_error(self, request: object, client_address: object) -> None:
            log.warning("A control socket request failed", exc_info=True)

    (data_directory / SOCKET_FILE).unlink(missing_ok=True)
    with open_socket_address(data_directory) as address:
        server = Server(address, Handler)
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
        (data_directory / SOCKET_FILE).unlink(missing_ok=True)
