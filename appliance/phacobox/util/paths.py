"""Ordering and display of file names."""

import re
from pathlib import Path


def natural_sort_key(path: Path) -> str:
    """Sort `case2` before `case10`, ignoring case."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path).casefold())


def escape_undecodable(text: str) -> str:
    """Make text that contains file names encodable as UTF-8, whatever the locale.

    Python represents undecodable bytes as surrogates. Those that are not UTF-8 become `\\xNN`.
    """
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
