import http.client
import io
import socket
import ssl
import threading
from contextlib import closing

import pytest

from phacobox.admin import certificates
from phacobox.errors import InputError
from phacobox.storage.store import Store
from phacobox.web.server import WebServer

HOST = "127.0.0.1"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """On a socket that is handed to it, and as if that faced the network."""
    monkeypatch.setattr("phacobox.web.server.is_loopback", lambda host: False)
    server = WebServer(tmp_path / "data", "", 0, socket.create_server((HOST, 0)))
    server.start_listening()
    threading.Thread(target=server.serve, daemon=True).start()
    yield server
    server.stop()


def connect_https(server, timeout=60):
    """Trusts only the certificate that the unit should be using."""
    context = ssl.create_default_context(
        cafile=certificates.get_certificate_file(server.context.store)
    )
    return closing(http.client.HTTPSConnection(*server.bind_addr, context=context, timeout=timeout))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7", "theatre", "127.0.0.1", "::1"])
def test_https_is_used_except_on_loopback(tmp_path, host):
    assert WebServer(tmp_path, host, 0).secure == (host not in ("127.0.0.1", "::1"))


def test_https_works_beside_a_silent_client_and_plain_http_is_redirected(server):
    server.timeout = 600
    with socket.create_connection(server.bind_addr), connect_https(server) as connection:
        for _ in range(2):
            connection.request("GET", "/login")
            response = connection.getresponse()
            assert b"Set up this unit" in response.read()
            connection.request("GET", "/cases")
            assert connection.getresponse().read()
        cookie = response.headers["Set-Cookie"]
        assert all(word in cookie for word in ("__Host-", "Secure", "HttpOnly", "SameSite=Lax"))
    with closing(http.client.HTTPConnection(*server.bind_addr)) as plain:
        plain.request("GET", "/login", headers={"X-Forwarded-Proto": "https"})
        response = plain.getresponse()
        assert (response.status, response.headers["Location"]) == (302, f"{server.url}/")


def test_unauthenticated_upload_is_rejected_unread(server):
    with connect_https(server) as connection:
        connection.request("POST", "/cases/upload", headers={"Content-Length": str(10**10)})
        response = connection.getresponse()
        assert (response.status, response.headers["Connection"]) == (401, "close")


def test_installed_certificate_is_validated_and_used_without_restart(server, site, tmp_path):
    assert site.store.data_directory == server.context.store.data_directory
    own, hospital = certificates.describe_certificate(site.store), Store(tmp_path / "hospital")
    certificates.create_self_signed_certificate(hospital, HOST)
    issued, marker, key = (
        certificates.get_certificate_file(hospital).read_bytes().partition(b"-----BEGIN PRIV")
    )
    other_key = certificates.get_certificate_file(site.store).read_bytes().partition(marker)[2]

    def install(key, status):
        files = {"certificate": (io.BytesIO(issued), "a.pem"), "key": (io.BytesIO(key), "a.key")}
        site["Engineer"].post_form("/settings/site/certificate", status, **files)

    for bad in (b"", marker + other_key):
        install(bad, 400)
    assert certificates.describe_certificate(site.store) == own
    install(marker + key, 200)
    assert (
        certificates.describe_certificate(site.store).fingerprint
        == certificates.describe_certificate(hospital).fingerprint
    )
    with connect_https(server) as connection:
        connection.request("GET", "/health")
        assert connection.getresponse().status == 503


def test_bind_error_names_address(server, tmp_path):
    with pytest.raises(InputError, match=f"{HOST}:{server.bind_addr[1]}"):
        WebServer(tmp_path / "other", *server.bind_addr).start_listening()
