"""Runs the checks. A check that raises fails, and the others still run."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from phacobox.box.doctor import model_checks, service_checks, system_checks
from phacobox.box.doctor.model_checks import FETCH_MODELS_FIX, REINSTALL_FIX
from phacobox.box.doctor.result import CheckContext, CheckResult
from phacobox.box.health_probes import get_service_status
from phacobox.config.loader import load_config
from phacobox.errors import InputError, is_disk_full
from phacobox.util.privileges import run_as_owner


class DoctorCheck(NamedTuple):
    run: Callable[[CheckContext], CheckResult]
    fix: str = ""  # For an exception. Empty derives it from the exception and the data directory.
    heavy: bool = False  # Competes with a running case for the processor or the disk.
    as_root: bool = False


CHECKS = {
    "service": DoctorCheck(service_checks.check_service, service_checks.START_SERVICE_FIX),
    "capture": DoctorCheck(service_checks.check_capture, as_root=True),
    "back-end": DoctorCheck(model_checks.check_backend, REINSTALL_FIX, heavy=True),
    "models": DoctorCheck(model_checks.check_models, FETCH_MODELS_FIX, heavy=True),
    "speed": DoctorCheck(model_checks.check_speed, REINSTALL_FIX, heavy=True),
    "disk": DoctorCheck(service_checks.check_disk, heavy=True),
    "encryption": DoctorCheck(system_checks.check_encryption, as_root=True),
    "clock": DoctorCheck(system_checks.check_clock, as_root=True),
    "certificate": DoctorCheck(service_checks.check_certificate),
    "isolation": DoctorCheck(system_checks.check_isolation, as_root=True),
    "simulated-case": DoctorCheck(model_checks.check_simulated_case, REINSTALL_FIX, heavy=True),
}


def load_context(data_directory: Path) -> CheckContext:
    with run_as_owner(data_directory):
        config = load_config(data_directory).config
        return CheckContext(data_directory, config, get_service_status(data_directory))


def run_checks(data_directory: Path, selected: list[str]) -> Iterator[tuple[str, CheckResult]]:
    for name, check in CHECKS.items():
        if name in selected:  # Reload the context, because a case may have started meanwhile.
            yield name, _run_check(check, load_context(data_directory))
        else:
            yield name, CheckResult("not run", "Not selected by --only.")


def _run_check(check: DoctorCheck, context: CheckContext) -> CheckResult:
    if check.heavy and context.status and context.status.patient_present:
        return CheckResult("not run", "A case may be running.", "Check again between cases.")
    try:
        with nullcontext() if check.as_root else run_as_owner(context.data_directory):
            return check.run(context)
    except Exception as error:
        is_expected = isinstance(error, InputError | OSError)
        found = f"{error}." if is_expected else f"The check raised {type(error).__name__}."
        return CheckResult("FAIL", found, _choose_fix(check, context.data_directory, error))


def _choose_fix(check: DoctorCheck, data_directory: Path, error: Exception) -> str:
    if is_disk_full(error):
        return service_checks.FREE_SPACE_FIX
    if isinstance(error, PermissionError):
        if os.geteuid() != 0:
            return service_checks.RUN_AS_ROOT_FIX
        return f"Give the owner of {data_directory} access to {error.filename or 'its files'}."
    if fix := check.fix or service_checks.find_access_fix(data_directory):
        return fix
    if isinstance(error, OSError):
        return "Check the disk: `journalctl -k` shows its errors."
    return "Report this, with the support bundle."
