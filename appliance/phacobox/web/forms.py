"""Parsers for form fields and query parameters. They raise InputError, naming the field."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from flask import request

from phacobox.errors import InputError
from phacobox.storage.case import validate_date
from phacobox.storage.person_names import clean_name
from phacobox.web.context import context

TIME_PATTERN = re.compile(
    r"(?:(?:(\d{1,2}):)?(\d{1,3}):(?=[0-5]\d(?!\d)))?(\d{1,5}(?:[.,]\d{1,6})?)"
)
ROUNDING_S = 1.0  # The displayed, rounded end time may exceed the duration.
MAX_LISTED_OPTIONS = 8

OptionT = TypeVar("OptionT", bound=str)
RETENTION_RULES = {
    "by_age": ("For a set time", "Video is deleted after a number of days, 365 by default."),
    "by_space": ("While there is disk space", "The oldest video is deleted when the disk fills."),
    "keep_all": ("For ever", "Nothing is deleted. On a full disk, cases are not recorded."),
}


def get_text(name: str, max_length: int = 200, *, multiline: bool = False) -> str:
    text = request.values.get(name, "").replace("\r\n", "\n").replace("\0", "").strip()
    if len(text) > max_length:
        raise InputError(
            f"the {_format_field_name(name)} is longer than the limit of {max_length:,} characters"
        )
    return text if multiline else " ".join(text.split())


def is_checked(name: str) -> bool:
    return get_choice(name, ("yes", "no", "")) == "yes"


def get_choice(name: str, options: Collection[OptionT]) -> OptionT:
    for option in options:
        if option == request.values.get(name, ""):
            return option
    expected = ", ".join(filter(None, options)) if len(options) <= MAX_LISTED_OPTIONS else ""
    raise InputError(f"“{name}” must be one of: {expected or 'the listed values'}")


def require_known_parameters(*names: str) -> None:
    """Reject a query parameter that is not in `names`, or is repeated, instead of ignoring it."""
    for name, values in request.args.lists():
        if name not in names:
            raise InputError(f"unknown parameter “{name[:40]}”; expected {', '.join(names)}")
        if len(values) > 1:
            raise InputError(f"the parameter “{name}” is repeated")


def get_integer(name: str, minimum: int, maximum: int, default: int | None = None) -> int:
    text = get_text(name)
    if not text and default is not None:
        return default
    if text.isdecimal() and minimum <= int(text) <= maximum:
        return int(text)
    raise InputError(
        f"the {_format_field_name(name)} must be a whole number from {minimum} to {maximum:,}"
    )


def get_case_time(name: str, duration_s: float) -> float:
    return parse_case_time(get_text(name), duration_s)


def parse_case_time(text: str, duration_s: float) -> float:
    """Parse 75.5, 1:15.5 or 0:01:15 into seconds, up to `duration_s`."""
    if not (parts := TIME_PATTERN.fullmatch(text.strip())):
        raise InputError(f"“{text[:20]}” is not a time; write minutes and seconds, as 2:35")
    hours, minutes, rest = (float((part or "0").replace(",", ".")) for part in parts.groups())
    time_s = hours * 3600 + minutes * 60 + rest
    if time_s > duration_s + ROUNDING_S:
        raise InputError(f"the time {text} is after the end of the case")
    return min(time_s, duration_s)


def get_datetime(name: str) -> datetime | None:
    if not (text := get_text(name)):
        return None
    try:
        return validate_date(datetime.fromisoformat(text)).astimezone()
    except ValueError:
        raise InputError(f"“{name}” must be a date such as 2027-03-31") from None


def get_person_name(name: str) -> str:
    """Return the account's spelling of the name, if there is such an account."""
    text = clean_name(request.values.get(name, ""))
    account = context.accounts.load_accounts().find_account(text) if text else None
    return account.name if account else text


def get_page(item_count: int, page_size: int) -> tuple[int, int]:
    """Return the requested page number, from 1, and the number of pages."""
    page_count = max(math.ceil(item_count / page_size), 1)
    return min(get_integer("page", 1, 10**6, default=1), page_count), page_count


def get_new_password() -> str:
    password = request.form.get("password", "")
    if request.form.get("again", password) != password:
        raise InputError("the two passwords differ")
    return password


def get_uploads(name: str) -> list[tuple[Path, str]]:
    """Return the temporary path and the client's file name of each file, of at least one."""
    uploads = []
    for upload in request.files.getlist(name):
        if upload.filename:
            upload.stream.flush()
            uploads.append((Path(upload.stream.name), upload.filename[:255]))
    if not uploads:
        raise InputError(f"{_format_field_name(name)}: choose a file first")
    return uploads


@contextmanager
def name_uploads_in_errors(uploads: list[tuple[Path, str]]) -> Iterator[None]:
    """Replace temporary paths with the client's file names in the block's InputError."""
    try:
        yield
    except InputError as error:
        message = str(error)
        for path, file_name in uploads:
            message = message.replace(str(path), f"“{file_name}”")
        raise InputError(message) from error


def has_upload(name: str) -> bool:
    return bool(request.files.get(name))


def read_upload(name: str) -> tuple[bytes, str]:
    """Return the content and file name. The route's `max_bytes` bounds the size."""
    path, file_name = get_uploads(name)[0]
    return path.read_bytes(), file_name


def _format_field_name(name: str) -> str:
    return name.replace("_", " ")
