import json
import socketserver
import threading

import pytest

from phacobox.service.ipc.messages import LiveStatus, Status
from phacobox.service.link import open_socket_address
from phacobox.storage.store import Store


@pytest.fixture
def unit(tmp_path):
    """A data directory whose control socket answers with `unit.status`, as a service would."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.rfile.readline()
            self.wfile.write(json.dumps(server.status.model_dump()).encode() + b"\n")

    store = Store(tmp_path / "data")
    with open_socket_address(store.data_directory) as address:
        server = socketserver.UnixStreamServer(address, Handler)
    server.store, server.data_directory = store, store.data_directory
    server.status = Status(healthy=True, uptime_s=600, live=LiveStatus(ready=True))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
