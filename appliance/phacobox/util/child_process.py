"""Runs a function in a child process and exchanges typed messages with it.

Unlike `multiprocessing.Process`, this neither forks a threaded parent nor re-imports its main
module, and it works inside a daemonic process such as a Dask worker.
"""

import importlib
import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

Sent = TypeVar("Sent")
Received = TypeVar("Received")

KILL_TIMEOUT_S = 10
# The parent handles SIGINT. The working directory may hold untrusted files, so it leaves sys.path.
_BOOTSTRAP = f"""import sys
sys.path = [path for path in sys.path if path]
import signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
from {__name__} import run_child
run_child(*sys.argv[1:])"""


class Channel(Generic[Sent, Received]):
    """One end of the connection. Messages are pickled."""

    def __init__(self, descriptor: int) -> None:
        self._connection: Connection[Sent, Received] = Connection(descriptor)
        self.on_parent_exit: Callable[[], object] = lambda: None  # Runs in the child.

    def send(self, message: Sent) -> None:
        """Raise ConnectionError if the other process has exited."""
        self._connection.send(message)

    def receive(self, timeout_s: float | None = None) -> Received:
        """Raise TimeoutError after `timeout_s`, or ConnectionError if the other process exited."""
        if not self._connection.poll(timeout_s):
            raise TimeoutError(f"no message within {timeout_s} s")
        try:
            return self._connection.recv()
        except (EOFError, OSError) as error:
            raise ConnectionError("the other process has exited") from error

    def __iter__(self) -> Iterator[Received]:
        while True:
            yield self.receive()


class ChildProcess(Channel[Sent, Received]):
    """Runs `target(channel)`, a module-level function. The child exits when its parent does."""

    def __init__(
        self,
        target: Callable[[Channel[Received, Sent]], object],
        *,
        pass_fds: Sequence[int] = (),
        quiet: bool = False,
    ) -> None:
        """`quiet` discards the child's stdout and stderr."""
        parent_end, child_end = socket.socketpair()
        super().__init__(parent_end.detach())
        output = subprocess.DEVNULL if quiet else None
        with child_end:
            arguments = target.__module__, target.__name__, str(child_end.fileno())
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[child_end.fileno(), *pass_fds],
            )

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    def close(self) -> None:
        """Kill the child. Another thread must call `process.kill()` instead."""
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # Uninterruptible I/O, such as a dead NFS mount.
            self.process.wait(KILL_TIMEOUT_S)
        self._connection.close()


def run_child(module: str, function: str, descriptor: str) -> None:
    channel: Channel[object, object] = Channel(int(descriptor))

    def exit_with_parent() -> None:
        poller = select.poll()
        poller.register(int(descriptor), select.POLLHUP)
        poller.poll()
        channel.on_parent_exit()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with suppress(ConnectionError):
        getattr(importlib.import_module(module), function)(channel)
