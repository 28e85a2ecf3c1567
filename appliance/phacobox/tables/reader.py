"""Finds the header and the rows in a CSV or XLSX file."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from phacobox.errors import InputError
from phacobox.tables.table import Aliases, Row, Table, normalise_name
from phacobox.tables.xlsx import read_sheets

MAX_BYTES = 100_000_000
MAX_ROWS = 1_000_000
MAX_COLUMNS = 2_000
MAX_CELLS = 20_000_000
HEADER_SEARCH_ROWS = 100
SEPARATORS = ",;\t"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_table(file: Path, required: Sequence[str], aliases: Aliases | None = None) -> Table:
    """The header must have every `required` column, and may have others."""
    with file.open("rb") as stream:
        return parse_table(stream.read(MAX_BYTES + 1), str(file), required, aliases)


def parse_table(
    content: bytes, name: str, required: Sequence[str], aliases: Aliases | None = None
) -> Table:
    """Like `read_table`, for an upload. `name` identifies it in errors."""
    if len(content) > MAX_BYTES:
        raise InputError(f"{name}: larger than the limit of {MAX_BYTES // 10**6} MB for a table")
    aliases = aliases or {}
    search = _HeaderSearch(required, aliases)
    if content.startswith(b"PK\x03\x04"):
        sheets = dict(read_sheets(content, name, MAX_CELLS))
        headers = {title: match for title, rows in sheets.items() if (match := search.match(rows))}
        if len(headers) > 1:
            titles = ", ".join(map(repr, headers))
            raise InputError(f"{name}: sheets {titles} each hold such a table; keep one")
        for title, header in headers.items():
            _check_size(name, len(sheets[title]), header.width)
            return _build_table(name, sheets[title], header, aliases, "")
    else:
        # Counting bytes rejects an oversized file before it is decoded.
        line_count = max(content.count(b"\n"), content.count(b"\r"))
        line_count += not content.endswith((b"\n", b"\r"))
        separator_count = max(map(content.count, SEPARATORS.encode()))
        _check_size(name, line_count, 1 + separator_count / line_count)
        text = _decode(content, name)
        headers = {x: match for x in SEPARATORS if (match := search.match(_sample_csv(text, x)))}
        if headers:
            separator, header = max(headers.items(), key=lambda item: item[1][:2])
            _check_size(name, line_count, header.width)
            return _build_table(name, _read_csv(text, separator, name), header, aliases, separator)
    if len(search.missing) == len(required):
        raise InputError(f"{name}: no header row with the columns {', '.join(required)}")
    raise InputError(f"{name}: the header has no column {', '.join(search.missing)}")


def _check_size(name: str, row_count: int, width: float) -> None:
    """`row_count` includes the header."""
    if row_count > MAX_ROWS + 1 or row_count * width > MAX_CELLS:
        raise InputError(f"{name}: over the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells")
    if width > MAX_COLUMNS:
        raise InputError(f"{name}: over the limit of {MAX_COLUMNS:,} columns")


def _decode(content: bytes, name: str) -> str:
    match = charset_normalizer.from_bytes(content, cp_isolation=ENCODINGS).best()
    if match is None:
        cause = "not UTF-8, UTF-16 or Windows-1252 text"
        raise InputError(f"{name}: {cause}; save it as 'CSV UTF-8' or as XLSX")
    return str(match)


def _sample_csv(text: str, separator: str) -> Iterator[list[str]]:
    lines = io.StringIO(text[:1_000_000], newline="")
    with suppress(csv.Error):  # expected with the wrong separator
        yield from csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _read_csv(text: str, separator: str, name: str) -> Iterator[list[str]]:
    lines, line = io.StringIO(text, newline=""), 1
    try:
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            yield cells
            line += 1
    except csv.Error as error:
        raise InputError(f"{name}, row {line}: {error}; check its quotation marks") from None


class _HeaderMatch(NamedTuple):
    known_count: int
    cell_count: int
    row_index: int
    width: int  # up to the last heading


class _HeaderSearch:
    def __init__(self, required: Sequence[str], aliases: Aliases) -> None:
        self._keys = {
            name: set(map(normalise_name, (name, *aliases.get(name, ()))))
            for name in (*required, *aliases)
        }
        self._required = required
        self.missing = list(required)  # in the closest match so far

    def match(self, records: Iterable[list[str]]) -> _HeaderMatch | None:
        """Prefer the row with the most known columns, since a title can also match."""
        matches = []
        for index, cells in enumerate(islice(records, HEADER_SEARCH_ROWS)):
            present = set(map(normalise_name, cells))
            known = [name for name, keys in self._keys.items() if keys & present]
            missing = [name for name in self._required if name not in known]
            if not missing and any(present):
                width = max(number for number, cell in enumerate(cells, 1) if cell.strip())
                matches.append(_HeaderMatch(len(known), len(cells), index, width))
            self.missing = min(self.missing, missing, key=len)
        return max(matches, key=lambda match: match.known_count, default=None)


def _build_table(
    name: str, records: Iterable[list[str]], header: _HeaderMatch, aliases: Aliases, separator: str
) -> Table:
    numbered = islice(enumerate(records, 1), header.row_index, None)
    headings = [cell.strip() for cell in next(numbered)[1]]
    width = header.width
    table = Table(name, headings[:width], aliases, separator)
    for line, record in numbered:
        cells = list(map(str.strip, record))
        overflows = len(cells) > len(headings) and any(cells[width:])
        if len(cells) != width:
            cells = cells[:width] + [""] * (width - len(cells))
        # Concatenated exports repeat their header.
        if overflows or (any(cells) and cells != table.header):
            table.rows.append(Row(table, line, cells, overflows))
    return table
