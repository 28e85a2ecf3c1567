"""The client of the control socket. Each request and each response is one line of JSON."""

import base64
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from phacobox.constants import LiveCommand
from phacobox.errors import InputError
from phacobox.service.ipc.messages import SharedState, Status, WorkerPost
from phacobox.util.timeouts import TIMEOUT_SCALE

SOCKET_FILE = "private/control.sock"
TIMEOUT_S = 15 * TIMEOUT_SCALE


class ServiceNotRunningError(InputError):
    pass


class Link:
    """Thread-safe. Every method raises ServiceNotRunningError if no service responds."""

    def __init__(self, data: Path) -> None:
        self._data_directory = data

    def status(self) -> Status:
        return Status.model_validate(self.send_request("status"))

    def preview(self) -> bytes | None:
        """Return the latest frame as a JPEG. Previews are encoded only while they are requested.

        The result is None at first, without a live signal, and while a patient is skipped.
        """
        encoded = self.send_request("preview")
        return base64.b64decode(encoded) if encoded else None

    def command(self, command: LiveCommand, case_id: str | None = None) -> None:
        """Block until live analysis has applied `command`. Raise InputError if it has not.

        With `case_id`, it applies only if that case is running; "" means that none is.
        """
        target = {} if case_id is None else {"case_id": case_id}  # 0.1.0 rejects this field.
        if not self.send_request("command", command=command, **target):
            cause = self.status().live.find_command_error(command, case_id)
            raise InputError(f"{command} was not applied: {cause or 'no response from analysis'}")

    def exchange_state(self, post: WorkerPost | None = None) -> SharedState:
        return SharedState.model_validate(self.send_request("post", post=post))

    def send_request(self, what: str, **fields: object) -> Any:
        line = json.dumps({"what": what, **fields}, default=BaseModel.model_dump) + "\n"
        directory = self._data_directory
        try:
            with socket.socket(socket.AF_UNIX) as client, open_socket_address(directory) as address:
                client.settimeout(TIMEOUT_S)
                client.connect(address)
                client.sendall(line.encode())
                with client.makefile("rb") as response:
                    return json.loads(response.readline())
        except (OSError, ValueError) as error:
            raise ServiceNotRunningError(f"{directory}: no service is answering") from error


@contextmanager
def open_socket_address(data_directory: Path) -> Iterator[str]:
    """Yield a short alias of the socket's path, because AF_UNIX allows only 107 bytes."""
    file = data_directory / SOCKET_FILE
    directory_fd = os.open(file.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory_fd}/{file.name}"
    finally:
        os.close(directory_fd)
