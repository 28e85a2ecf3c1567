"""The entry point of the service's web worker."""

import logging
import socket
import threading
import time
from contextlib import suppress

from phacobox.errors import InputError
from phacobox.service.ipc.messages import WorkerPost
from phacobox.service.link import Link, ServiceNotRunningError
from phacobox.service.process import WorkerConfig
from phacobox.web.server import serve


def run_web_server(config: WorkerConfig, stop_event: threading.Event) -> None:
    assert config.address
    with suppress(ServiceNotRunningError):
        post = WorkerPost(role="site", advanced_s=time.monotonic())
        Link(config.data_directory).exchange_state(post)
    listener = socket.socket(fileno=config.listener_fd) if config.listener_fd >= 0 else None
    try:
        serve(config.data_directory, *config.address, listener)
    except InputError as error:  # About the address or the certificate, so it is safe to log.
        logging.getLogger(__name__).error("%s", error)
        raise
