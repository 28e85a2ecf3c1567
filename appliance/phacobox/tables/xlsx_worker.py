"""The child process that parses an XLSX file into the text that it displays.

The parser allocates a sheet's whole rectangle and a copy of each shared string, and aborts if it
cannot. A few kilobytes can require any amount of memory, so it runs under a limit.
"""

import html
import io
import os
import re
import resource
import zipfile
from datetime import timedelta
from typing import NamedTuple

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from phacobox.util.child_process import Channel

Worksheets = list[tuple[str, list[list[str]]]]  # The name and the rows of each.

# The two number formats that change what a value means: 7 as 0007, and 00:05:00 as 0:05.
PADDED_FORMAT = re.compile(r'(?:0|"[^"]*"|\\.|[-/ ])+')
HOURS_MINUTES_FORMAT = re.compile(r"(\[\$[^]]*\])?(hh?|\[hh?\]):mm(;@)?", re.I)
BUILT_IN_HOURS_MINUTES = b'numFmtId="20"'


class XlsxRequest(NamedTuple):
    content: bytes
    max_cells: int
    max_bytes: int


def read_worksheets(content: bytes, max_cells: int) -> Worksheets:
    """Skip hidden sheets, and repeat a merged cell's text in each cell of its range."""
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
    sheets, merged_ranges = {}, {}
    for metadata in workbook.sheets_metadata:
        if metadata.typ == SheetTypeEnum.WorkSheet and metadata.visible == SheetVisibleEnum.Visible:
            sheet = workbook.get_sheet_by_name(metadata.name)
            last_row, last_column = sheet.end or (0, 0)
            # An empty row costs as much as several cells.
            if (max_cells := max_cells - (last_row + 1) * max(last_column + 1, 10)) < 0:
                raise MemoryError
            rows = sheet.to_python(skip_empty_area=False)[::-1]
            sheets[metadata.name] = [list(map(_format_value, rows.pop())) for _ in range(len(rows))]
            merged_ranges[metadata.name] = sheet.merged_cell_ranges or []
    if _has_significant_formats(content):
        _apply_number_formats(content, sheets)
    for name, texts in sheets.items():
        for (top, left), (bottom, right) in merged_ranges[name]:
            for row in texts[top : bottom + 1]:
                row[left : right + 1] = texts[top][left : left + 1] * len(row[left : right + 1])
    return list(sheets.items())


def _format_value(value: object) -> str:
    if isinstance(value, timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
    return f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel shows 15 digits


def _has_significant_formats(content: bytes) -> bool:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        styles = archive.read("xl/styles.xml") if "xl/styles.xml" in archive.namelist() else b""
    codes = (html.unescape(x.decode()) for x in re.findall(rb'formatCode="([^"]*)"', styles))
    return BUILT_IN_HOURS_MINUTES in styles or any(
        (PADDED_FORMAT.fullmatch(x) and x != "0") or HOURS_MINUTES_FORMAT.fullmatch(x)
        for x in codes
    )


def _apply_number_formats(content: bytes, sheets: dict[str, list[list[str]]]) -> None:
    """Calamine does not expose formats. openpyxl does, but is too slow to use on every file."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # It imports NumPy, which reserves memory per thread.
    import openpyxl

    workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    for name, texts in sheets.items():
        workbook[name].reset_dimensions()
        for row_texts, cells in zip(texts, workbook[name].iter_rows(), strict=False):
            for index, cell in enumerate(cells[: len(row_texts)]):
                text, number_format = row_texts[index], cell.number_format or ""
                if isinstance(cell.value, str):
                    continue
                if text.isdigit() and PADDED_FORMAT.fullmatch(number_format):
                    row_texts[index] = _pad_digits(text, number_format)
                elif HOURS_MINUTES_FORMAT.fullmatch(number_format):
                    row_texts[index] = re.sub(r"^(\d+:\d\d):00$", r"\1", text)


def _pad_digits(digits: str, number_format: str) -> str:
    """Apply a format of zeros and literals, such as 000-0000. Excess digits go in front."""
    tokens = re.findall(r'"[^"]*"|\\.|.', number_format)
    zero_indices = [index for index, token in enumerate(tokens) if token == "0"]
    pieces = [token.strip('"').removeprefix("\\") for token in tokens]
    for index in reversed(zero_indices):
        pieces[index] = (digits if index == zero_indices[0] else digits[-1:]) or "0"
        digits = digits[:-1]
    return "".join(pieces)


def serve_request(channel: Channel[Worksheets | str, XlsxRequest]) -> None:
    """Send the worksheets or the parser's error message. Exceeding a limit ends the process."""
    request = channel.receive()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (request.max_bytes, request.max_bytes))
    try:
        channel.send(read_worksheets(request.content, request.max_cells))
    except (CalamineError, ValueError, OverflowError, TypeError, LookupError) as error:
        if "limit" in str(error):  # Later versions of calamine have their own size limit.
            raise
        channel.send(str(error))
