"""Probes the installed service from outside: through systemd, HTTPS and the control socket."""

import hashlib
import re
import ssl
import time
from contextlib import closing
from enum import IntEnum
from functools import cache
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import NamedTuple

from phacobox.box import host
from phacobox.box.host import DATA_DIRECTORY, read_command_output
from phacobox.errors import InputError
from phacobox.service.ipc.messages import SignalState, Status
from phacobox.service.link import Link, ServiceNotRunningError
from phacobox.util.files import write_file
from phacobox.util.timeouts import TIMEOUT_SCALE

POLL_INTERVAL_S, RESPONSE_TIMEOUT_S = 3.0, 4 * TIMEOUT_SCALE
MIN_HEALTHY_RESPONSES = 3  # Consecutive, so that a service that crashes after starting fails.
MAX_RESTARTS = 3


class CaptureLevel(IntEnum):
    NONE = 0
    DEVICE_FOUND = 1
    FRAMES_RECEIVED = 2


CAPTURE_LEVELS: dict[SignalState, CaptureLevel] = {
    "no_signal": CaptureLevel.DEVICE_FOUND,
    "unsupported_mode": CaptureLevel.DEVICE_FOUND,
    "unsupported_format": CaptureLevel.DEVICE_FOUND,
    "live": CaptureLevel.FRAMES_RECEIVED,
    "colour_bars": CaptureLevel.FRAMES_RECEIVED,
    "frozen": CaptureLevel.FRAMES_RECEIVED,
}


class HealthResponse(NamedTuple):
    healthy: bool
    fingerprint: str  # SHA-256 of the server's certificate.


def get_unit_property(name: str, unit: str = "phacobox.service") -> str:
    return read_command_output("systemctl", "show", "--value", "--property", name, unit)


@cache
def get_site_address() -> tuple[str, int]:
    match = re.search(r"\[?([\w.:]*?)\]?:(\d+) ", get_unit_property("Listen", "phacobox.socket"))
    address, port = match.groups() if match else ("::", 443)
    return "127.0.0.1" if address in ("::", "0.0.0.0") else address, int(port)


def request_health(address: str, port: int) -> HealthResponse | None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # The peer is this host.
    connection = HTTPSConnection(address, port, timeout=RESPONSE_TIMEOUT_S, context=context)
    try:
        with closing(connection):
            connection.request("GET", "/health")
            digest = hashlib.sha256(connection.sock.getpeercert(binary_form=True) or b"").digest()
            return HealthResponse(connection.getresponse().status == 200, digest.hex(":").upper())
    except (OSError, HTTPException):
        return None


def get_service_status(data_directory: Path) -> Status | None:
    try:
        return Link(data_directory).status()
    except ServiceNotRunningError:
        return None


def save_capture_baseline(max_level: CaptureLevel = CaptureLevel.FRAMES_RECEIVED) -> None:
    """Record how far capture works before an update, for `wait_for_health` after it."""
    level = min(_get_capture_level(get_service_status(DATA_DIRECTORY)), max_level)
    write_file(_get_baseline_file(), str(level.value))


def wait_for_health(timeout_s: float = 300 * TIMEOUT_SCALE) -> None:
    """Wait until the recorder and live analysis advance, and capture reaches its baseline."""
    deadline_s, healthy_count = time.monotonic() + timeout_s, 0
    baseline = int(host.read_optional_text(_get_baseline_file()) or CaptureLevel.NONE)
    while healthy_count < MIN_HEALTHY_RESPONSES:
        if int(get_unit_property("NRestarts") or 0) >= MAX_RESTARTS:
            raise InputError(f"The service has restarted {MAX_RESTARTS} times.")
        status = get_service_status(DATA_DIRECTORY)
        has_regressed = _get_capture_level(status) < baseline
        response = status and not has_regressed and request_health(*get_site_address())
        healthy_count = healthy_count + 1 if response and response.healthy else 0
        if not healthy_count and time.monotonic() > deadline_s:
            if status and has_regressed:
                raise InputError(f"Capture worked before the update. Now: {status.capture.summary}")
            raise InputError(f"The service was not healthy within {timeout_s:.0f} s.")
        time.sleep(POLL_INTERVAL_S)


def may_have_active_case(data_directory: Path) -> bool:
    """Also true while the service is starting or stalled, when it cannot detect a patient."""
    try:
        status = Link(data_directory).status()
    except ServiceNotRunningError as error:
        return isinstance(error.__cause__, TimeoutError)  # A timeout means busy, not stopped.
    is_starting = not status.live.ready and status.uptime_s < 60
    is_stalled = not status.healthy and status.capture.signal == "live"
    return status.patient_present or is_starting or is_stalled


def wait_for_no_case(data_directory: Path = DATA_DIRECTORY, idle_s: float = 10) -> None:
    """Wait for `idle_s` without a case, which is longer than a restart of the service takes."""
    busy_s, printed = time.monotonic(), False
    while True:
        if may_have_active_case(data_directory):
            busy_s = time.monotonic()
            if not printed:
                printed = True
                print("Waiting for the case to end.", flush=True)
        elif time.monotonic() - busy_s >= idle_s:
            return
        time.sleep(min(POLL_INTERVAL_S, idle_s))


def _get_capture_level(status: Status | None) -> CaptureLevel:
    return CAPTURE_LEVELS.get(status.capture.signal if status else "off", CaptureLevel.NONE)


def _get_baseline_file() -> Path:
    """The system image reboots into an update, so there the file must be persistent."""
    directory = host.STATE_DIRECTORY if host.IMAGE_DIRECTORY.is_dir() else Path("/run")
    return directory / "phacobox-capture-baseline"
