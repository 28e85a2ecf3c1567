"""Runs the CLI and the server, and a signed-in HTTP client."""

import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.cookiejar import CookieJar
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

HOST = "127.0.0.1"


class WebClient:
    def __init__(self, url: str, name: str, password: str) -> None:
        self._url = url
        self._opener = build_opener(ProxyHandler({}), HTTPCookieProcessor(CookieJar()))
        self.post("/login", self._fetch_csrf_token("/login"), username=name, password=password)
        self.token = self._fetch_csrf_token("/account")

    def get(self, path: str, **headers: str) -> bytes:
        with self._opener.open(Request(self._url + path, headers=headers)) as response:
            return bytes(response.read())

    def post(self, path: str, token: str, **form: str | list[str]) -> bytes:
        body = urlencode({**form, "csrf_token": token}, doseq=True).encode()
        with self._opener.open(self._url + path, body) as response:
            return bytes(response.read())

    def _fetch_csrf_token(self, path: str) -> str:
        return str(re.findall(r'name="csrf_token" value="(.+?)"', self.get(path).decode())[0])


def run_phacobox(*arguments: object) -> str:
    command = [sys.executable, "-m", "phacobox", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr)
    return process.stdout


@contextmanager
def run_server(data_directory: Path, source: Path | None = None) -> Iterator[str]:
    """Yield the URL of `phacobox serve` or, without `source`, of the web server alone."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    site = "import sys, pathlib, phacobox.web.server as s; s.serve(pathlib.Path(sys.argv[1]), "
    command = ["-c", f"{site}{HOST!r}, {port})", str(data_directory)]
    if source:
        command = ["-m", "phacobox", "serve", f"--data={data_directory}", f"--source={source}"]
        command.append(f"--listen={HOST}:{port}")
    with subprocess.Popen([sys.executable, *command]) as process:
        try:
            while process.poll() is None and not _is_listening(port):
                time.sleep(0.2)
            yield f"http://{HOST}:{port}"
        finally:
            process.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
