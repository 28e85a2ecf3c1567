"""The CSV and XLSX reader and the CSV writer for all user-facing tables."""

from phacobox.tables.case_lookup import CASE_ALIASES, CaseLookup
from phacobox.tables.cell_parsers import parse_identifier, parse_number
from phacobox.tables.reader import parse_table, read_table
from phacobox.tables.table import CellError, Row, Table, normalise_name
from phacobox.tables.writer import generate_csv_chunks, write_csv, write_grouped_csv

__all__ = [
    "CASE_ALIASES",
    "CaseLookup",
    "CellError",
    "Row",
    "Table",
    "generate_csv_chunks",
    "normalise_name",
    "parse_identifier",
    "parse_number",
    "parse_table",
    "read_table",
    "write_csv",
    "write_grouped_csv",
]
