"""Filters and constants for the templates."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from phacobox.admin.accounts import MIN_PASSWORD_LENGTH
from phacobox.constants import OVERLAY_COLOURS, STEPS
from phacobox.service.ipc.messages import SIGNAL_TITLES
from phacobox.surgery.complications.kinds import COMPLICATION_TITLES
from phacobox.surgery.steps.timeline import STEP_TITLES

EYE_TITLES = {"OD": "Right eye", "OS": "Left eye"}
TECHNIQUE_TITLES = {"phaco": "Phaco", "msics": "MSICS"}
ALERT_TITLES = {"near_iris": "Phaco tip near the iris", "eye_left_view": "The eye left the view"}
CONSTANTS = {
    "EYES": EYE_TITLES,
    "TECHNIQUES": TECHNIQUE_TITLES,
    "ROLES": {"trainee": "Trainee", "teacher": "Teacher", "engineer": "Engineer"},
    "KINDS": COMPLICATION_TITLES,
    "STEP_CHOICES": {step: STEP_TITLES[step] for step in STEPS},
    "SIGNALS": SIGNAL_TITLES,
    "ALERTS": ALERT_TITLES,
    "COLOURS": OVERLAY_COLOURS,
    "MIN_PASSWORD_LENGTH": MIN_PASSWORD_LENGTH,
    "REPORT_STYLESHEETS": ("report", "flags", "iol"),
}


def format_sentence(message: str) -> str:
    """Capitalise `message`, unless it starts with a file name, and end it with a full stop."""
    if message.partition(" ")[0].isalpha():
        message = message[0].upper() + message[1:]
    return message if message.endswith((".", "?")) else f"{message}."


def format_bytes(count: float) -> str:
    for unit, unit_bytes in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= unit_bytes:
            return f"{count / unit_bytes:.3g} {unit}"
    return f"{count / 1e3:.3g} kB"


def format_date(timestamp: str | datetime | None) -> str:
    return f"{_to_local_time(timestamp):%a %-d %b %Y}" if timestamp else "Date unknown"


def format_time_of_day(timestamp: str | datetime | None, seconds: bool = False) -> str:
    return f"{_to_local_time(timestamp):{'%H:%M:%S' if seconds else '%H:%M'}}" if timestamp else "–"


def format_datetime_input(timestamp: str | datetime | None) -> str:
    return f"{_to_local_time(timestamp):%Y-%m-%dT%H:%M}" if timestamp else ""


def format_precise_time(seconds: float) -> str:
    """Format 75.26 as "1:15.3", which `forms.parse_case_time` reads back."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def format_case(row: Mapping[str, Any]) -> str:
    """Identify a case from its index row, for choices and confirmations."""
    parts = (
        f"patient {row['patient'] or 'not set'}",
        EYE_TITLES.get(row["eye"], "eye not set").lower(),
        f"surgeon {row['surgeon'] or 'not set'}",
        TECHNIQUE_TITLES.get(row["technique"]),
        format_time_of_day(row["started_at"]) if row["started_at"] else "undated",
    )
    return ", ".join(filter(None, parts))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _to_local_time(timestamp: str | datetime) -> datetime:
    return (
        datetime.fromisoformat(timestamp) if isinstance(timestamp, str) else timestamp
    ).astimezone()


FILTERS = {
    "format_bytes": format_bytes,
    "format_case": format_case,
    "format_count": format_count,
    "format_date": format_date,
    "format_datetime_input": format_datetime_input,
    "format_precise_time": format_precise_time,
    "format_sentence": format_sentence,
    "format_time_of_day": format_time_of_day,
}
