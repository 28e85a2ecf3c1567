"""Parsers for numbers and dates in common notations. They raise ValueError with the cause."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta

# Case-sensitive, because Na and Nan are names.
PLACEHOLDERS = {
    *("-", "–", "—", "--", "---", "n/a", "N/A", "N/a", "n.a.", "N.A.", "na", "NA", "nan", "NaN"),
    *("null", "NULL", "#N/A", "#NV", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"),
}
FORMULA_PREFIXES = ("=", "+", "-", "@")
MAX_VALUE_LENGTH = 64  # characters in a number or a date
PLAIN_NUMBER = re.compile(r"[+-]?(?:\d+(?:([.,])\d*)?|([.,])\d+)(?:[eE][+-]?\d+)?", re.ASCII)
GROUPED_NUMBER = re.compile(
    r"[+-]?[1-9]\d{0,2}([., '’])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?", re.ASCII
)
AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}", re.ASCII)  # 1,234: 1.234 or 1234
SCIENTIFIC_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+", re.I)
# Maps full-width characters, typographic dashes and non-breaking spaces to ASCII.
TYPOGRAPHY = {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)} | str.maketrans(
    {"−": "-", "–": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " "}
)

TIME_OF_DAY = re.compile(
    r"[T, ]+\d\d?:\d\d(:\d\d(\.\d+)?)? ?([AP]M)? ?(Z|UTC|[+-]\d\d:?\d\d)?$", re.I
)
YEAR_LAST = re.compile(
    r"(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|(?<=[./])\d\d)"
)  # 21-03-15 could be year first
SERIAL_DATE = re.compile(r"([2-6]\d{4})([.,]\d+)?")  # a spreadsheet's day count, 1954 to 2091
SERIAL_EPOCH = date(1899, 12, 30)
UNAMBIGUOUS_DATE_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")


def quote_cell(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "…")


def clean_cell(text: str) -> str:
    """Return "" for a placeholder, and remove the apostrophe that escapes a formula."""
    if text.startswith("'") and text[1:].lstrip().startswith(FORMULA_PREFIXES):
        return text[1:].lstrip()
    return "" if text in PLACEHOLDERS else text


def parse_identifier(text: str) -> str:
    """Reject a long ID that a spreadsheet has rounded, since different IDs become equal."""
    if SCIENTIFIC_NUMBER.fullmatch(text):
        advice = "format the column as text and enter the IDs again"
        raise ValueError(f"{quote_cell(text)} is an ID that a spreadsheet has rounded; {advice}")
    return text


def parse_number(text: str, decimal_marks: str = ".") -> float:
    """`decimal_marks` are those that the table uses, which disambiguate 1,234 and 1.234."""
    plain = text.strip() if text.isascii() else text.translate(TYPOGRAPHY).strip()
    if (ambiguous := AMBIGUOUS_NUMBER.fullmatch(plain)) and ambiguous[1] not in decimal_marks:
        raise ValueError(
            f"{quote_cell(text)} is ambiguous: write {plain.replace(ambiguous[1], '')} "
            f"or, if it has decimals, {plain}0"
        )
    if len(plain) <= MAX_VALUE_LENGTH:
        if not PLAIN_NUMBER.fullmatch(plain) and (grouped := GROUPED_NUMBER.fullmatch(plain)):
            plain = plain.replace(grouped[1], "")
        if PLAIN_NUMBER.fullmatch(plain) and math.isfinite(value := float(plain.replace(",", "."))):
            return value
    raise ValueError(f"{quote_cell(text)} is not a number" if text else "no value")


def parse_numbers(texts: Sequence[str], decimal_marks: str) -> list[float]:
    """Apply `parse_number` to a column, with NaN for invalid values."""
    is_plain = re.fullmatch(f"[0-9{decimal_marks}-]*", "".join(texts))
    if is_plain and max(map(len, texts), default=0) <= MAX_VALUE_LENGTH:
        with suppress(ValueError):
            return [float(text.replace(",", ".") or "nan") for text in texts]
    numbers = dict.fromkeys(texts, math.nan)
    for text in numbers:
        with suppress(ValueError):
            numbers[text] = parse_number(text, decimal_marks)
    return [numbers[text] for text in texts]


def detect_decimal_marks(texts: Iterable[str]) -> str:
    """Return the marks that are unambiguously decimal somewhere in `texts`."""
    numbers = filter(PLAIN_NUMBER.fullmatch, {text for text in texts if "." in text or "," in text})
    unambiguous = "".join(text for text in numbers if not AMBIGUOUS_NUMBER.fullmatch(text))
    return "".join(mark for mark in ".," if mark in unambiguous)


def parse_date(text: str, day_first: bool | None = None) -> date:
    """A time of day is ignored. 01/02/2024 needs `day_first`; 01.02.2024 is always 1 February."""
    day = TIME_OF_DAY.sub("", text[:MAX_VALUE_LENGTH].translate(TYPOGRAPHY))
    if serial := SERIAL_DATE.fullmatch(day):
        return SERIAL_EPOCH + timedelta(int(serial[1]))
    with suppress(ValueError):
        if re.fullmatch(r"\d{8}", day):
            return date(int(day[:4]), int(day[4:6]), int(day[6:]))
    if not (parts := YEAR_LAST.fullmatch(day)):
        for date_format in UNAMBIGUOUS_DATE_FORMATS:
            with suppress(ValueError):
                return datetime.strptime(re.sub(r"[-./, ]+", " ", day), date_format).date()
        raise ValueError(f"{quote_cell(text)} is not a date; write it as YYYY-MM-DD")
    first, second, year = int(parts[1]), int(parts[3]), int(parts[4])
    if len(parts[4]) == 2:
        year += 1900 if year >= 69 else 2000  # as strptime does
    if parts[2] == "." or first > 12 or first == second:
        day_first = True
    elif second > 12:
        day_first = False
    elif day_first is None:
        raise ValueError(f"{quote_cell(text)} could be day or month first; write it as YYYY-MM-DD")
    try:
        return date(year, second, first) if day_first else date(year, first, second)
    except ValueError:
        raise ValueError(f"{quote_cell(text)} is not a valid date") from None


def detect_day_first(texts: Iterable[str]) -> bool | None:
    """Return None if `texts` shows neither order, or both."""
    dates = [parts for text in texts if (parts := YEAR_LAST.match(text)) and parts[2] != "."]
    day_first, month_first = (any(int(parts[group]) > 12 for parts in dates) for group in (1, 3))
    return None if day_first == month_first else day_first
