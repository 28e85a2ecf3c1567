"""Reads a table of steps."""

import re
from pathlib import Path

from phacobox.constants import STEPS
from phacobox.errors import InputError
from phacobox.surgery.steps.timeline import STEP_TITLES, Step, validate_steps
from phacobox.tables import Row, normalise_name, parse_number, read_table

UNITS = ("", "s", "sec", "secs", "seconds", "mm:ss", "hh:mm:ss")
COLUMN_ALIASES = {
    "step": ["phase", "step name", "phase name"],
    "start_s": [f"{x} {unit}" for x in ("start", "start time", "begin", "from") for unit in UNITS],
    "end_s": [f"{x} {unit}" for x in ("end", "end time", "stop", "to") for unit in UNITS],
}
SYNONYMS = {
    "wounds": ["incision", "wound"],
    "inject_anterior_chamber": ["viscoelastic injection", "OVD injection"],
    "capsulorhexis": ["capsulorrhexis", "rhexis", "CCC"],
    "hydrodissection": ["hydro"],
    "phaco": ["phacoemulsification"],
    "irrigation_aspiration": ["I/A", "irrigation and aspiration", "cortex aspiration"],
    "inject_lens": ["lens implantation", "IOL", "IOL insertion", "IOL implantation"],
    "remove_viscoelastic": ["OVD removal", "viscoelastic suction"],
    "close_wounds": ["closure", "wound hydration"],
}
SPELLINGS = {
    normalise_name(spelling): step
    for step in STEPS
    for spelling in (step, STEP_TITLES[step], *SYNONYMS.get(step, ()))
}
IDLE = "idle"
MAX_OVERRUN_FACTOR = 10  # a video may be cut short, but frames or milliseconds overrun it by more
TIMESTAMP_PATTERN = re.compile(r"(?:(\d{1,2}):)?(\d{1,3}):([0-5]\d(?:[.,]\d+)?)")
SECONDS_SUFFIX = re.compile(r"(?<=\d)\s*(s|secs?|seconds?)$", re.I)


def read_steps(file: Path, video_s: float | None = None) -> list[Step]:
    """`video_s`, the duration of the video, is used to reject times in other units."""
    steps = []
    table = read_table(file, required=list(COLUMN_ALIASES), aliases=COLUMN_ALIASES)
    for row in table.rows:
        key = normalise_name(row.text("step"))
        if key in SPELLINGS:
            steps.append(
                (SPELLINGS[key], _parse_seconds(row, "start_s"), _parse_seconds(row, "end_s"))
            )
        elif key != IDLE:
            cause = f"{row.text('step')!r} is not a step; the steps are {', '.join(STEPS)}"
            raise row.error("step", cause)
    if not steps:
        raise InputError(f"{file}: no steps in this table")
    last_s = max(end_s for _, _, end_s in steps)
    # A spreadsheet saves m:ss as h:mm:00, which makes every time a whole number of minutes.
    is_whole_minutes = all(time_s % 60 == 0 for step in steps for time_s in step[1:])
    is_clock = all(text.count(":") == 2 for text in table.get_texts("end_s"))
    factor = 1 if is_whole_minutes and is_clock else MAX_OVERRUN_FACTOR
    if video_s and last_s > factor * (video_s + 1):
        raise InputError(
            f"{file}: the steps run to {last_s:g} s, but the video lasts {video_s:.0f} s. Give the "
            "times in seconds; a spreadsheet turns 2:59 into 2 hours and 59 minutes"
        )
    table.log_unused_columns()
    try:
        return validate_steps(steps)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def _parse_seconds(row: Row, column: str) -> float:
    """Parse seconds, min:s or h:min:s."""
    if match := TIMESTAMP_PATTERN.fullmatch(row.text(column)):
        hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
        return 3600 * hours + 60 * minutes + seconds
    marks = row.table.get_decimal_marks(column)
    return row.parse(column, lambda text: parse_number(SECONDS_SUFFIX.sub("", text), marks))
