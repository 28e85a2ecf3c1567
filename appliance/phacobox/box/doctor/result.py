"""The input and the result of a check."""

from pathlib import Path
from typing import Literal, NamedTuple

from phacobox.config.schema import Config
from phacobox.service.ipc.messages import Status


class CheckContext(NamedTuple):
    data_directory: Path
    config: Config
    status: Status | None  # None if no service is running.


class CheckResult(NamedTuple):
    """The field names are keys in `doctor --json`."""

    verdict: Literal["pass", "warning", "FAIL", "not run"]
    found: str
    fix: str = ""
