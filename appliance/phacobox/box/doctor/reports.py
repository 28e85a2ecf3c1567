"""The acceptance record, and the support bundle. Neither reads a case or an account."""

import importlib.metadata
import json
import platform
import re
import socket
import textwrap
import zipfile
from datetime import datetime
from pathlib import Path
from typing import Any

from phacobox.box import host
from phacobox.box.doctor.result import CheckContext, CheckResult
from phacobox.util.files import atomic_write, write_file

CheckResults = dict[str, CheckResult]
FORMAT = 1
LOG_LINES = "5000"
SETUP_CODE_PATTERN = re.compile(r"\b[A-Z2-9]{4}(-[A-Z2-9]{4}){2}\b")  # The web worker logs it.
# Allowlists, so that a field added later is excluded by default.
STATUS_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("version", "uptime_s", "healthy", "restarts", "problems", "capture"), True),
    "live": {"ready", "model", "backend", "frames_analysed", "frames_skipped", "latency_ms"},
    "storage": {"total_bytes", "free_bytes", "cases", "damaged_cases", "failed_cases", "queued"},
}
CONFIG_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("capture", "recording", "cases", "retention", "segmentation"), True),
    "second_look": {"sam", "whole_case", "vlm", "vlm_timeout_s", "threads"},
}
JOURNAL = ("journalctl", "--merge", "--no-pager", "--output=short-iso", "--lines", LOG_LINES)
COMMANDS = {
    "service.log": (*JOURNAL, "--unit=phacobox*", "--unit=rauc"),
    "kernel.log": (*JOURNAL, "_TRANSPORT=kernel"),
    "failed-units.txt": ("systemctl", "--failed", "--no-pager"),
    "disks.txt": ("lsblk", "--output", "NAME,TYPE,SIZE,FSTYPE,FSAVAIL,TRAN,MODEL"),
    "processor.txt": ("lscpu",),
    "capture.txt": ("v4l2-ctl", "--list-devices", "--all"),
}


def get_outcome(results: CheckResults) -> str:
    verdicts = {result.verdict for result in results.values()}
    if "FAIL" in verdicts:
        return "not accepted"
    if "not run" in verdicts:
        return "incomplete"
    return "accepted with warnings" if "warning" in verdicts else "accepted"


def format_result(name: str, result: CheckResult) -> str:
    texts = [result.found, *([f"To fix: {result.fix}"] if result.fix else [])]
    lines = [line for text in texts for line in textwrap.wrap(text, 56, break_on_hyphens=False)]
    return f"{result.verdict:8}{name:16}" + f"\n{'':24}".join(lines)


def build_summary(results: CheckResults) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "unit": socket.gethostname(),
        "serial": host.get_serial_number(),
        "version": host.get_version(),
        "system": platform.platform(),
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "outcome": get_outcome(results),
        "checks": {name: result._asdict() for name, result in results.items()},
    }


def write_acceptance_record(file: Path, results: CheckResults) -> None:
    summary = build_summary(results)
    headings = ("unit", "serial", "version", "system", "date", "outcome")
    parts = [
        "Phacobox acceptance record",
        "\n".join(f"{heading.title():9}{summary[heading]}" for heading in headings),
        "\n".join(format_result(name, result) for name, result in results.items()),
        "To be checked by hand:\n"
        "[ ] The theatre's monitor keeps its picture with the unit switched off and unplugged.\n"
        "[ ] The electrical safety test of the whole system is done (IEC 60601-1, clause 16).\n"
        "[ ] The recovery key is stored away from the unit.",
        "Engineer: ______________________   Signature: ______________________",
        "Phacobox is for teaching, audit and research. It is not cleared for clinical decisions.",
    ]
    write_file(file, "\n\n".join(parts) + "\n")


def write_support_bundle(file: Path, context: CheckContext, results: CheckResults) -> None:
    packages = (f"{each.name}=={each.version}" for each in importlib.metadata.distributions())
    texts = {
        "doctor.json": json.dumps(build_summary(results), indent=1),
        "settings.json": context.config.model_dump_json(indent=1, include=CONFIG_FIELDS),
        "packages.txt": "\n".join(sorted(packages, key=str.lower)),
        **{name: host.read_command_output(*command) for name, command in COMMANDS.items()},
    }
    if context.status:
        texts["status.json"] = context.status.model_dump_json(indent=1, include=STATUS_FIELDS)
    with atomic_write(file) as temporary_path, zipfile.ZipFile(temporary_path, "w") as bundle:
        for name, text in texts.items():
            # ZipInfo defaults to 1980. ZIP cannot store the 1970 of an unset clock.
            entry = zipfile.ZipInfo(name)
            bundle.writestr(entry, SETUP_CODE_PATTERN.sub("[code]", text), zipfile.ZIP_DEFLATED)
