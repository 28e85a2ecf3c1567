"""A parsed table: access to cells by column name, and errors that name the row and column."""

import logging
import math
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import cached_property, lru_cache
from typing import TypeVar

from phacobox.errors import InputError
from phacobox.tables import cell_parsers
from phacobox.tables.cell_parsers import PLAIN_NUMBER, clean_cell, quote_cell

Aliases = Mapping[str, Sequence[str]]  # alternative headings, by column name
Value = TypeVar("Value")
MAX_LISTED_HEADINGS = 50

log = logging.getLogger(__name__)


@lru_cache(maxsize=1024)
def normalise_name(name: str) -> str:
    """Remove case, spacing and punctuation, so that `AL (mm)` equals `al_mm`.

    Combining marks are kept: they are the vowels of Indic scripts.
    """
    name = unicodedata.normalize("NFKC", name).casefold()
    return "".join(x for x in name if unicodedata.category(x)[0] in "LMN")


class CellError(InputError):
    def __init__(self, table: str, row: int, column: str, cause: str) -> None:
        location = f"row {row}, column {column}" if column else f"row {row}"
        super().__init__(f"{table}, {location}: {cause}")


class Table:
    def __init__(self, name: str, header: list[str], aliases: Aliases, separator: str) -> None:
        self.name = name
        self.header = header  # as written
        self.separator = separator  # empty for a workbook
        self.rows: list[Row] = []
        self._aliases = aliases
        self._keys = [normalise_name(heading) for heading in header]
        self._indices: dict[str, int | None] = {}
        self._decimal_marks: dict[int, str] = {}
        self._day_first: dict[str, bool | None] = {}

    def has_column(self, column: str) -> bool:
        return self.find_column(column) is not None

    def find_column(self, column: str) -> int | None:
        """Return the index. The column's name takes precedence, then its aliases in order."""
        if column not in self._indices:
            keys = map(normalise_name, (column, *self._aliases.get(column, ())))
            key = next((key for key in keys if key and key in self._keys), None)
            indices = [index for index, other in enumerate(self._keys) if other == key]
            if len(indices) > 1:  # A merged heading repeats, above empty or equal columns.
                columns = {self._get_cells(index): index for index in reversed(indices)}
                indices = [index for cells, index in columns.items() if any(cells)] or indices[:1]
            if len(indices) > 1:
                heading = self.header[min(indices)]
                raise InputError(f"{self.name}: more than one column is headed {heading!r}")
            self._indices[column] = indices[0] if indices else None
        return self._indices[column]

    def get_unused_headings(self) -> list[str]:
        """Return the headings of the non-empty columns that have not been looked up."""
        used = {self._keys[index] for index in self._indices.values() if index is not None}
        return [
            heading or f"column {index + 1}"
            for index, heading in enumerate(self.header)
            if self._keys[index] not in used and any(row.cells[index] for row in self.rows)
        ]

    def describe_unused_columns(self) -> str:
        """Return "" if every column was used. A misspelt heading must not go unnoticed."""
        headings = self.get_unused_headings()
        listed = ", ".join(map(quote_cell, headings[:MAX_LISTED_HEADINGS]))
        ellipsis = ", …" * (len(headings) > MAX_LISTED_HEADINGS)
        return listed and f"{self.name}: columns not used: {listed}{ellipsis}"

    def log_unused_columns(self) -> None:
        if description := self.describe_unused_columns():
            log.warning("%s", description)

    def _get_cells(self, index: int) -> tuple[str, ...]:
        return tuple(row.cells[index] for row in self.rows)

    def get_heading(self, column: str) -> str:
        index = self.find_column(column)
        return column if index is None else self.header[index]

    def get_texts(self, column: str) -> list[str]:
        index = self.find_column(column)
        if index is None:
            return [""] * len(self.rows)
        return list(map(clean_cell, self._get_cells(index)))

    def parse_numbers(self, column: str) -> list[float]:
        """Parse a whole column quickly, with NaN wherever `Row.number` would raise."""
        numbers = cell_parsers.parse_numbers(self.get_texts(column), self.get_decimal_marks(column))
        return [math.nan if row.overflows else n for row, n in zip(self.rows, numbers, strict=True)]

    def get_cells_with_decimal_points(self, index: int) -> list[str]:
        cells = list(self._get_cells(index))
        if "," not in self._get_decimal_marks_at(index):
            return cells
        return [cell.replace(",", ".") if PLAIN_NUMBER.fullmatch(cell) else cell for cell in cells]

    def get_decimal_marks(self, column: str) -> str:
        """Inferred from the column's numbers, else the table's, else the separator."""
        index = self.find_column(column)
        return "." if index is None else self._get_decimal_marks_at(index)

    def _get_decimal_marks_at(self, index: int) -> str:
        if index not in self._decimal_marks:
            marks = cell_parsers.detect_decimal_marks(self._get_cells(index))
            marks = marks or self._table_decimal_marks or ("," if self.separator == ";" else ".")
            self._decimal_marks[index] = marks if self.separator else marks + "."
        return self._decimal_marks[index]

    @cached_property
    def _table_decimal_marks(self) -> str:
        return cell_parsers.detect_decimal_marks(cell for row in self.rows for cell in row.cells)

    def is_day_first(self, column: str) -> bool | None:
        if column not in self._day_first:
            self._day_first[column] = cell_parsers.detect_day_first(self.get_texts(column))
        return self._day_first[column]


class Row:
    """`line` is the row's number as a spreadsheet shows it. Cells are trimmed text."""

    __slots__ = ("cells", "line", "overflows", "table")

    def __init__(self, table: Table, line: int, cells: list[str], overflows: bool) -> None:
        self.table, self.line, self.cells, self.overflows = table, line, cells, overflows

    def error(self, column: str, cause: str) -> CellError:
        """Return an error to raise. An empty `column` refers to the whole row."""
        return CellError(self.table.name, self.line, self.table.get_heading(column), cause)

    def text(self, column: str) -> str:
        """Return an empty string for a placeholder such as n/a, or if there is no such column."""
        if self.overflows:
            raise self.error("", "more cells than headings; is a separator in a value unquoted?")
        index = self.table.find_column(column)
        return "" if index is None else clean_cell(self.cells[index])

    def parse(self, column: str, parser: Callable[[str], Value]) -> Value:
        """Return `parser(text)`, converting its ValueError to a CellError."""
        try:
            return parser(self.text(column))
        except ValueError as error:
            cause = str(error)
        raise self.error(column, cause)  # outside the handler, so that it retains no traceback

    def number(self, column: str) -> float:
        marks = self.table.get_decimal_marks(column)
        return self.parse(column, lambda text: cell_parsers.parse_number(text, marks))

    def date(self, column: str) -> date:
        day_first = self.table.is_day_first(column)
        return self.parse(column, lambda text: cell_parsers.parse_date(text, day_first))
