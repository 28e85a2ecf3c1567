#!/usr/bin/env python3
"""A stub of the hospital's VLM server. QEMU starts one for each connection, on its stdin."""

import json
import socket
import ssl
from http.server import BaseHTTPRequestHandler
from socketserver import BaseServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self._reply({"data": [{"id": "blind"}]})

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self._reply({"choices": [{"message": {"content": '{"colour": "green"}'}}]})

    def log_message(self, format: str, *args: object) -> None:
        """Suppress logging, because stderr is also the connection."""

    def _reply(self, body: object) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    context, no_address = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ("", 0)
    context.load_cert_chain("site.crt", "site.key")
    with context.wrap_socket(socket.socket(fileno=0), server_side=True) as connection:
        BaseServer(no_address, Handler).finish_request(connection, no_address)
