"""Reads the sheets of an XLSX file as rows of text, in a child process."""

import io
import zipfile
from contextlib import closing

from phacobox.errors import InputError
from phacobox.tables.xlsx_worker import Worksheets, XlsxRequest, serve_request
from phacobox.util.child_process import ChildProcess

MAX_UNPACKED_BYTES = 300_000_000
BASE_MEMORY_BYTES, MEMORY_PER_BYTE = 200_000_000, 10  # real sheets need under half of this
TIMEOUT_S = 300


def read_sheets(content: bytes, name: str, max_cells: int) -> Worksheets:
    max_bytes = BASE_MEMORY_BYTES + MEMORY_PER_BYTE * _measure_unpacked_bytes(content, name)
    with closing(ChildProcess(serve_request, quiet=True)) as worker:
        try:
            worker.send(XlsxRequest(content, max_cells, max_bytes))
            response = worker.receive(TIMEOUT_S)
        except (ConnectionError, TimeoutError):
            raise InputError(
                f"{name}: damaged, or past the limit of {max_cells:,} cells or "
                f"{max_bytes // 10**6} MB in memory; delete any cells far from the table, "
                "or save it as 'CSV UTF-8'"
            ) from None
    if isinstance(response, str):
        raise InputError(f"{name}: not a readable XLSX workbook ({response})")
    return response


def _measure_unpacked_bytes(content: bytes, name: str) -> int:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            sizes = {part.filename: part.file_size for part in archive.infolist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise InputError(f"{name}: not a readable XLSX workbook ({error})") from None
    if "xl/workbook.xml" not in sizes:
        raise InputError(f"{name}: not an XLSX workbook; save it as XLSX or as 'CSV UTF-8'")
    if sum(sizes.values()) > MAX_UNPACKED_BYTES:
        limit = MAX_UNPACKED_BYTES // 10**6
        raise InputError(f"{name}: unpacks to more than the limit of {limit} MB")
    return sum(sizes.values())
