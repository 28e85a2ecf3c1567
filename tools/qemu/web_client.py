"""A client of the guest's web interface, which trusts only the provisioned certificate."""

import re
import ssl
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, HTTPSHandler, ProxyHandler, Request, build_opener

from tools.qemu.guest import TIMEOUT_S


class GuestWebClient:
    def __init__(self, port: int, certificate: Path) -> None:
        self._site = f"https://127.0.0.1:{port}"
        trust = HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
        self._opener = build_opener(ProxyHandler({}), trust, HTTPCookieProcessor())
        self._token = ""

    def get(self, path: str, form: bytes | None = None) -> bytes:
        request = Request(self._site + path, form, {"Referer": f"{self._site}/"})
        with self._opener.open(request, timeout=TIMEOUT_S) as response:
            body: bytes = response.read()
        if token := re.search(rb'name="csrf_token" value="([^"]+)"', body):
            self._token = token[1].decode()
        return body

    def get_if_available(self, path: str) -> bytes:
        try:
            return self.get(path)
        except HTTPError as error:
            if error.code not in (404, 503):
                raise
            return b""

    def post(self, path: str, **fields: str) -> bytes:
        return self.get(path, urlencode(fields | {"csrf_token": self._token}).encode())

    def sign_in(self, name: str, password: str) -> None:
        self.get("/login")
        self.post("/login", username=name, password=password)
