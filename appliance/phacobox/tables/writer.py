"""Writes CSV with commas and decimal points, escaping spreadsheet formulas."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace

from phacobox.tables.cell_parsers import FORMULA_PREFIXES, PLAIN_NUMBER
from phacobox.util.files import atomic_write
from phacobox.util.paths import escape_undecodable

Cells = Sequence[object]
RowGroup = tuple[Cells, Iterable[Cells]]  # the leading cells of every row, and the rows


def generate_csv_chunks(header: Sequence[str], groups: Iterable[RowGroup]) -> Iterator[str]:
    """None and NaN become empty cells. Numbers are not rounded."""
    yield from _format_lines([header])
    for leading_cells, rows in groups:
        prefix = _format_lines([[*leading_cells, ""]])[0][:-2] if leading_cells else ""  # no CRLF
        yield prefix.join(["", *_format_lines(rows)])


def write_csv(file: Path, header: Sequence[str], rows: Iterable[Cells]) -> None:
    write_grouped_csv(file, header, [((), rows)])


def write_grouped_csv(file: Path, header: Sequence[str], groups: Iterable[RowGroup]) -> None:
    """Only one group is in memory at a time."""
    with atomic_write(file) as temporary_path, temporary_path.open("wb") as handle:
        handle.writelines(map(str.encode, generate_csv_chunks(header, groups)))


def _format_lines(rows: Iterable[Cells]) -> list[str]:
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append)).writerows(
        [_escape_text(x) if isinstance(x, str) else x if x == x else None for x in row]
        for row in rows
    )
    return lines


@lru_cache(maxsize=1024)
def _escape_text(text: str) -> str:
    text = escape_undecodable(text)
    is_formula = text.lstrip().startswith(FORMULA_PREFIXES) and not PLAIN_NUMBER.fullmatch(text)
    return "'" + text if is_formula else text
