"""The Cheroot server: HTTP on loopback addresses, HTTPS on all others."""

import ipaddress
import logging
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

from cheroot import wsgi
from cheroot.makefile import MakeFile
from cheroot.server import HTTPConnection, HTTPRequest
from werkzeug.utils import redirect
from werkzeug.wrappers import Request

from phacobox.admin import certificates
from phacobox.errors import InputError
from phacobox.web.app import create_app
from phacobox.web.context import AppContext

THREAD_COUNT = 32  # Each playing video occupies a thread.
SOCKET_TIMEOUT_S = 20
MAX_HEADER_BYTES = 64_000
MAX_UNREAD_BYTES = 1_000_000
TLS_HANDSHAKE = b"\x16"

log = logging.getLogger(__name__)


def serve(
    data_directory: Path, host: str, port: int, listener: socket.socket | None = None
) -> None:
    """`listener`, an already bound socket, replaces `host` and `port`."""
    server = WebServer(data_directory, host, port, listener)
    server.start_listening()
    try:
        server.serve()
    finally:
        server.stop()


class WebServer(wsgi.Server):
    def __init__(
        self, data_directory: Path, host: str, port: int, listener: socket.socket | None = None
    ) -> None:
        host, port = listener.getsockname()[:2] if listener else (host, port)
        self._listener, self.secure = listener, not is_loopback(host)
        self.app = create_app(data_directory, secure=self.secure)
        self.context: AppContext = self.app.extensions["context"]
        super().__init__(
            (host, port), self._handle_request, THREAD_COUNT, "Phacobox", request_queue_size=128
        )
        self.timeout, self.shutdown_timeout = SOCKET_TIMEOUT_S, 1
        self.keep_alive_conn_limit = 200
        self.max_request_header_size = MAX_HEADER_BYTES
        self.ConnectionClass = _Connection

    @property
    def url(self) -> str:
        host, port = self.bind_addr[:2]
        if host in ("0.0.0.0", "::"):
            host = socket.gethostname()
        scheme = "https" if self.secure else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"

    def start_listening(self) -> None:
        """Bind the socket. `serve` then handles requests until `stop`."""
        host, port = self.bind_addr[:2]
        if self.secure:
            certificates.create_self_signed_certificate(self.context.store, host)
        try:
            self.prepare()
        except OSError as error:
            raise InputError(
                f"{host}:{port}: the web interface cannot listen on this address: {error}"
            ) from error
        for template in self.app.jinja_env.list_templates(["html"]):  # Precompile.
            self.app.jinja_env.get_template(template)
        log.info("The web interface is at %s", self.url)
        if self.secure and (certificate := certificates.describe_certificate(self.context.store)):
            log.info("Its certificate's SHA-256 fingerprint is %s", certificate.fingerprint)
        if code := self.context.accounts.get_setup_code():
            log.warning("No teacher has an account yet. The setup code is %s", code)

    def bind(self, family: int, type: int, proto: int = 0) -> socket.socket:
        if not self._listener:
            return cast(socket.socket, super().bind(family, type, proto))
        self.socket = self._listener
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._listener

    def error_log(self, msg: str = "", level: int = logging.INFO, traceback: bool = False) -> None:
        """Demote warnings: browsers drop a connection whenever a video is paused."""
        log.log(logging.DEBUG if level < logging.ERROR else level, "%s", msg, exc_info=traceback)

    def _handle_request(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if self.secure and environ["wsgi.url_scheme"] != "https":
            return redirect(f"https://{Request(environ).host}/")(environ, start_response)
        return self.app(environ, start_response)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _Request(HTTPRequest):
    def send_headers(self) -> None:
        # For keep-alive, Cheroot would read the whole body of a rejected upload into memory.
        if self.chunked_read or getattr(self.rfile, "remaining", 0) > MAX_UNREAD_BYTES:
            self.close_connection = True
        super().send_headers()


class _Connection(HTTPConnection):
    """Performs the TLS handshake in the worker thread, and accepts plain HTTP for redirection.

    Cheroot's own handshake runs in the accept thread, where one idle client blocks all others.
    """

    RequestHandlerClass = _Request
    server: WebServer
    _protocol_detected = False

    def communicate(self) -> bool:
        if self.server.secure and not self._protocol_detected:
            self._protocol_detected = True
            try:
                if self.socket.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE:
                    self._start_tls()
            except OSError:
                return False
        communicate: Callable[[], bool] = super().communicate
        return communicate()

    def _start_tls(self) -> None:
        context = certificates.get_tls_context(self.server.context.store)
        self.rfile.close()
        self.wfile.close()
        self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.rfile = MakeFile(self.socket, "rb", self.rbufsize)
        self.wfile = MakeFile(self.socket, "wb", self.wbufsize)
        self.socket.do_handshake()
        self.ssl_env = {"wsgi.url_scheme": "https"}
