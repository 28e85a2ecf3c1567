"""case.json: what the unit records about a case."""

import os
import re
from datetime import date, datetime
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import Field

from phacobox.errors import InputError
from phacobox.storage.job_queue import JobQueue
from phacobox.storage.json_document import StoredRecord
from phacobox.util.ids import ID_PATTERN, generate_id

CASE_FILE = "case.json"
VIDEO_FILE = "video.mp4"
VALID_YEARS = range(1990, 2200)

# "footage" is live video outside any case. A "withheld" interval exists only until it is erased.
CaseKind = Literal["case", "footage", "withheld"]
CaseState = Literal["recording", "analysing", "ready", "failed"]
DateT = TypeVar("DateT", bound=date)


def list_case_ids(directory: Path) -> list[str]:
    names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208
    return sorted(filter(re.compile(ID_PATTERN).fullmatch, names))


def validate_date(value: DateT) -> DateT:
    if value.year not in VALID_YEARS:
        limits = f"from {VALID_YEARS[0]} to {VALID_YEARS[-1]}"
        raise InputError(f"the year must be {limits}, not {value.year}")
    return value


class BufferSpan(StoredRecord):
    """An interval of one run's segment buffer. `end_s` is None while the case is running."""

    run: str = Field(pattern=f"^{ID_PATTERN}$")
    start_s: float
    end_s: float | None = None


class SourcePart(StoredRecord):
    """An interval of a file in the case directory, from which the video is yet to be assembled."""

    file: str = Field(pattern=r"^part-\d+$")
    start_s: float = 0.0
    end_s: float | None = None
    at_s: float | None = None  # position in the case; default: the end of the previous part


class CaseAlert(StoredRecord):
    kind: Literal["near_iris", "eye_left_view"]
    time_s: float


class SplitOrigin(StoredRecord):
    """What a split cleared on this side, so that a merge can restore it."""

    case_id: str  # before the first split
    was_example: bool = False
    had_empty_steps: bool = False  # steps were given, and none was on this side


class Case(JobQueue):
    id: str = Field(default_factory=generate_id, pattern=f"^{ID_PATTERN}$")
    kind: CaseKind = "case"
    origin: Literal["capture", "import"] = "capture"
    started_at: datetime | None = None  # None while the system date is not set
    stored_at_s: float = 0.0  # on the retention clock
    retained_until_s: float | None = None  # on that clock; retention waits until then
    duration_s: float = 0.0
    simulated: bool = False
    doubtful_start: str = ""  # why this boundary is uncertain, as a sentence
    doubtful_end: str = ""
    notices: list[str] = []
    alerts: list[CaseAlert] = []
    video_removed: bool = False
    fingerprint: str = ""  # of the imported files
    span: BufferSpan | None = None
    parts: list[SourcePart] = []
    split_from: SplitOrigin | None = None

    @property
    def is_running(self) -> bool:
        return self.span is not None and self.span.end_s is None

    @property
    def is_buffered(self) -> bool:
        return self.is_running or "erase" in self.todo

    @property
    def state(self) -> CaseState:
        """A case can have a report in any state, since the report is regenerated."""
        if self.is_running:
            return "recording"
        if any(map(self.has_failed, self.todo)):
            return "failed"
        return "analysing" if set(self.todo) - {"erase", "strip", "second_look"} else "ready"

    def has_same_origin(self, other: "Case") -> bool:
        first, second = self.split_from, other.split_from
        return bool(first and second and first.case_id == second.case_id)

    def add_notices(self, *notices: str) -> None:
        self.notices = list(dict.fromkeys([*self.notices, *notices]))
