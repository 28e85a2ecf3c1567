"""The HTTPS certificate: the hospital's if one is installed, otherwise a self-signed one."""

import ipaddress
import socket
import ssl
import time
from datetime import datetime, timezone
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from phacobox.errors import InputError
from phacobox.storage.retention_clock import convert_wall_time
from phacobox.storage.store import Store
from phacobox.util.files import atomic_write

SELF_SIGNED_FILE, HOSPITAL_FILE = "tls-own.pem", "tls-hospital.pem"
# The system date may be unset when the self-signed certificate is created.
VALID_FROM = datetime(1970, 1, 1, tzinfo=timezone.utc)
VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=timezone.utc)


class CertificateInfo(NamedTuple):
    own: bool
    subject: str
    expires: datetime
    fingerprint: str  # SHA-256, as browsers show it


def get_certificate_file(store: Store) -> Path:
    hospital = store.private_directory / HOSPITAL_FILE
    return hospital if hospital.exists() else store.private_directory / SELF_SIGNED_FILE


def describe_certificate(store: Store) -> CertificateInfo | None:
    file = get_certificate_file(store)
    if not file.exists():
        return None
    leaf = x509.load_pem_x509_certificates(file.read_bytes())[0]
    fingerprint = leaf.fingerprint(hashes.SHA256()).hex(":").upper()
    is_own, subject = file.name == SELF_SIGNED_FILE, leaf.subject.rfc4514_string()
    return CertificateInfo(is_own, subject, leaf.not_valid_after_utc, fingerprint)


def create_self_signed_certificate(store: Store, host: str) -> None:
    file = store.private_directory / SELF_SIGNED_FILE
    if file.exists():
        return
    key, name = ec.generate_private_key(ec.SECP256R1()), socket.gethostname()
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"Phacobox {name}"[:64])])
    hosts = dict.fromkeys((name, f"{name}.local", "localhost", "127.0.0.1", host))
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(VALID_FROM)
        .not_valid_after(VALID_UNTIL)
        .add_extension(x509.SubjectAlternativeName(map(_make_general_name, hosts)), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    _save_certificate(file, certificate.public_bytes(pem) + secret)


def install_certificate(store: Store, pem: bytes) -> None:
    """`pem` contains the certificate, its chain and the key. It applies to new connections."""
    try:
        _check_validity_period(x509.load_pem_x509_certificates(pem)[0])
        _save_certificate(store.private_directory / HOSPITAL_FILE, pem)
    except (ValueError, ssl.SSLError) as error:
        expected = "a PEM certificate with its own private key, which must have no passphrase"
        raise InputError(f"the certificate cannot be used: expected {expected}") from error


def remove_installed_certificate(store: Store) -> None:
    (store.private_directory / HOSPITAL_FILE).unlink(missing_ok=True)


def get_tls_context(store: Store) -> ssl.SSLContext:
    file = get_certificate_file(store)
    return _create_context(file, file.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _create_context(file: Path, _mtime_ns: int = 0) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.load_cert_chain(file, password="")  # None would make OpenSSL prompt for one
    return context


def _check_validity_period(leaf: x509.Certificate) -> None:
    if not (now := convert_wall_time(time.time())):
        return
    if leaf.not_valid_after_utc < now:
        raise InputError(f"the certificate expired on {leaf.not_valid_after_utc:%Y-%m-%d}")


def _save_certificate(file: Path, pem: bytes) -> None:
    with atomic_write(file) as temporary_path:
        temporary_path.touch(0o600)
        temporary_path.write_bytes(pem)
        _create_context(temporary_path)  # validates that the key matches


def _make_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
