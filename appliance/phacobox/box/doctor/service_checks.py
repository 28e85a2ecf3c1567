"""Checks of the service, its capture device, its disk and its certificate."""

import os
import shutil
import tempfile
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

from phacobox.admin.certificates import describe_certificate
from phacobox.box.doctor.result import CheckContext, CheckResult
from phacobox.capture.devices import find_devices
from phacobox.service.diagnostics import LOW_DISK_HOURS, SIGNAL_ADVICE
from phacobox.storage.store import Store

START_SERVICE_FIX = "Run `systemctl start phacobox`; `journalctl -u phacobox` says why it stopped."
FREE_SPACE_FIX = "Choose a retention rule under Settings, delete old cases, or fit a larger disk."
RUN_AS_ROOT_FIX = "Run this as root."
CAPTURE_FIXES = SIGNAL_ADVICE | {
    "off": "Choose a capture device under Settings, Input.",
    "starting": "Try again in a minute.",
    "ended": "Restart the service without --source, so that it uses a capture device.",
}
WRITE_TEST_MB = 32
WRITE_MARGIN = 5  # Recording shares the disk with MP4 assembly and playback.
RENEW_WITHIN = timedelta(days=30)


def find_access_fix(data_directory: Path) -> str:
    """Return advice if `data_directory` is unreadable or not a data directory, and otherwise ""."""
    try:
        (data_directory / "cases").stat()
    except PermissionError:
        return RUN_AS_ROOT_FIX
    except OSError:
        return f"No service has used {data_directory}. Correct that path, or start the service."
    return ""


def check_service(context: CheckContext) -> CheckResult:
    if not (status := context.status):
        found = f"No service answers for {context.data_directory}."
        fix = find_access_fix(context.data_directory) or START_SERVICE_FIX
        return CheckResult("FAIL", found, fix)
    errors = [problem.message for problem in status.problems if problem.level == "error"]
    if errors or not status.healthy:
        found = " ".join(errors) or "The recorder or live analysis is not advancing."
        return CheckResult("FAIL", found, "Follow that advice. If it persists, restart the unit.")
    return CheckResult("pass", f"Running for {status.uptime_s / 60:.0f} min.")


def check_capture(context: CheckContext) -> CheckResult:
    if not (status := context.status):
        if names := ", ".join(device.name for device in find_devices()):
            found = f"Found {names}, but no service is using it."
            return CheckResult("not run", found, START_SERVICE_FIX)
        return CheckResult("FAIL", "No capture device was found.", SIGNAL_ADVICE["no_device"])
    capture = status.capture
    found = f"{capture.summary}."
    if capture.signal != "live":
        return CheckResult("FAIL", found, CAPTURE_FIXES[capture.signal])
    if fixes := [problem.message for problem in status.problems if problem.code == "dropping"]:
        found += f" {capture.frames_dropped} of {capture.frames} frames were dropped."
        return CheckResult("FAIL", found, fixes[0])
    if capture.size and min(capture.size) < 720:
        return CheckResult("warning", found, "Set the camera to 1080p, for finer measurements.")
    return CheckResult("pass", found)


def check_disk(context: CheckContext) -> CheckResult:
    recording_mb_s = context.config.recording.megabits_per_s / 8
    free_mb = shutil.disk_usage(context.data_directory).free / 1e6
    hours = free_mb / recording_mb_s / 3600
    found = f"{free_mb / 1000:.0f} GB are free, enough for at least {hours:.0f} hours."
    if hours < 1:
        return CheckResult("FAIL", found, FREE_SPACE_FIX)
    megabyte = os.urandom(1_000_000)
    with tempfile.TemporaryFile(dir=context.data_directory, buffering=0) as test_file:
        started_s = time.perf_counter()
        test_file.writelines([megabyte] * WRITE_TEST_MB)
        os.fsync(test_file.fileno())
        write_mb_s = WRITE_TEST_MB / (time.perf_counter() - started_s)
    found += f" It writes {write_mb_s:.0f} MB/s."
    if write_mb_s < WRITE_MARGIN * recording_mb_s:
        return CheckResult("FAIL", found, "Keep the data on an SSD, not an SD card or USB drive.")
    if hours < LOW_DISK_HOURS and context.config.retention.rule != "by_space":
        return CheckResult("warning", found, FREE_SPACE_FIX)
    return CheckResult("pass", found)


def check_certificate(context: CheckContext) -> CheckResult:
    fix = "Install one from the hospital's certificate authority, under Settings."
    if not (certificate := describe_certificate(Store(context.data_directory, create=False))):
        return CheckResult("warning", "None: the web interface has only run on loopback.", fix)
    fingerprint = f"SHA-256 {certificate.fingerprint}"
    if certificate.own:
        return CheckResult("warning", f"Self-signed, so browsers warn. {fingerprint}", fix)
    remaining = certificate.expires - datetime.now(timezone.utc)
    found = f"{certificate.subject}, valid until {certificate.expires:%Y-%m-%d}. {fingerprint}"
    if remaining < RENEW_WITHIN:
        return CheckResult("warning" if remaining > timedelta() else "FAIL", found, fix)
    return CheckResult("pass", found)
