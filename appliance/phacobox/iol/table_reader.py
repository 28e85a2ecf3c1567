"""Reads biometry from a clinic's tables. Invalid rows are kept, with their errors."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from phacobox.errors import InputError
from phacobox.iol.biometry import Biometry
from phacobox.iol.columns import BiometrySources, ColumnResolver, SourceColumn
from phacobox.iol.eye_batch import EyeBatch
from phacobox.iol.model import IolModel
from phacobox.iol.quantities import (
    CASIA_QUANTITIES,
    EXCLUSIONS,
    QUANTITIES,
    parse_side,
    parse_yes_no,
)
from phacobox.tables import CellError, Table, parse_identifier

MIN_AXES_FOR_RADIANS_CHECK = 5

Value = TypeVar("Value")
ErrorsByRow = dict[int, CellError]


class BiometryTable:
    """One entry for each row of the main table. Columns not requested are not validated."""

    def __init__(
        self, sources: BiometrySources, required: Sequence[str], optional: Sequence[str] = ()
    ) -> None:
        self._resolver = resolver = ColumnResolver(sources)
        self.table = main = resolver.main
        self.notices: list[str] = []
        self.sides, self.patients, errors = self._read_keys(main)
        self.row_errors = {index: [error] for index, error in errors.items()}
        self.eyes = EyeBatch(np.array([side == "OS" for side in self.sides]), {})
        self.columns = {"eye": SourceColumn(main, resolver.find_key_heading(main, "eye"), "eye")}
        # For each table, the index of the row that matches each main row, or -1.
        self._matches = {table: self._match_rows(table) for table in resolver.joined}
        self._matches[main] = np.arange(len(main.rows))
        resolver.require_columns(required)
        for name in (*required, *optional, *EXCLUSIONS):
            self._read_quantity(name, name in required)

    @property
    def usable(self) -> np.ndarray:
        return np.isin(np.arange(len(self.eyes)), list(self.row_errors), invert=True)

    def get_patient_labels(self) -> list[str]:
        """Return the patient IDs as written; `patients` is case-folded."""
        return self.table.get_texts(self._resolver.find_key_heading(self.table, "patient_id"))

    def describe_unused_columns(self) -> list[str]:
        tables = (self.table, *self._resolver.joined)
        return [description for table in tables if (description := table.describe_unused_columns())]

    def format_errors(self) -> list[str]:
        return [str(error) for index in sorted(self.row_errors) for error in self.row_errors[index]]

    def get_biometry(self, index: int) -> Biometry:
        if index in self.row_errors:
            raise self.row_errors[index][0]
        values = {name: column[index].item() for name, column in self.eyes.values.items()}
        exclusions = tuple(name for name in EXCLUSIONS if values.pop(name, 0))
        measured = {name: value for name, value in values.items() if not math.isnan(value)}
        return Biometry(self.sides[index] or "", measured, exclusions)

    def _read_quantity(self, name: str, required: bool) -> None:
        if name in self.columns or not (column := self._resolver.find_column(name)):
            return
        self.columns[name] = column
        if name in EXCLUSIONS:
            answers, errors = _parse_cells(column.table, column.heading, parse_yes_no)
            values = np.array(answers, float)
        else:
            values, errors = _parse_measurements(column, required)
        match = self._matches[column.table]
        for index in np.flatnonzero(np.isin(match, list(errors))).tolist():
            self._add_error(index, errors[match[index]])
        values = np.where(match < 0, np.nan, values[match])
        if column.name == "cct_um":
            values = (values / 1000).round(6)
        elif column.name != name:
            values = self._add_corneal_thickness(values, required)
        self.eyes.values[name] = values
        if name == "lt_mm" and column.table is self.table and self._resolver.has_casia:
            notice = f"Lens thickness was taken from {self.table.name}: the CASIA2 table has none."
            self.notices.append(notice)

    def _add_corneal_thickness(self, depths_mm: np.ndarray, required: bool) -> np.ndarray:
        """Convert depths from the endothelium to depths from the epithelium."""
        if required:
            self._resolver.require_columns(["cct_mm"])
        self._read_quantity("cct_mm", required)
        cornea_mm = self.eyes.values.get("cct_mm", np.array(np.nan))
        depths_mm = np.asarray(depths_mm + cornea_mm).round(6)
        for index in np.flatnonzero(np.isnan(depths_mm) & self.usable & required).tolist():
            self._add_error(index, self.table.rows[index].error("", "no corneal thickness"))
        return depths_mm

    def _add_error(self, index: int, error: CellError) -> None:
        if str(error) not in map(str, self.row_errors.setdefault(index, [])):
            self.row_errors[index].append(error)

    def _read_keys(self, table: Table) -> tuple[list[str | None], list[str], ErrorsByRow]:
        """Return the sides, the patient IDs (no items without that column) and the errors."""
        eye, patient = (self._resolver.find_key_heading(table, x) for x in ("eye", "patient_id"))
        sides, errors = _parse_cells(table, eye, parse_side)
        if not patient:
            return sides, [], errors
        patients, id_errors = _parse_cells(table, patient, parse_identifier)
        return sides, [(text or "").casefold() for text in patients], id_errors | errors

    def _match_rows(self, table: Table) -> np.ndarray:
        sides, patients, errors = self._read_keys(table)
        main_keys = list(zip(self.patients, self.sides, strict=True))
        scans: dict[object, dict[tuple[str, ...], int]] = {key: {} for key in main_keys}
        for index, row in enumerate(table.rows):
            key = patients[index], sides[index]
            if all(key) and key in scans:
                scans[key].setdefault(tuple(row.cells), index)  # identical rows are one scan
            else:
                cause = f"no row of {self.table.name} has this patient and eye"
                self.notices.append(f"Not used: {errors.get(index) or row.error('', cause)}")
        match = np.full(len(main_keys), -1)
        for index, key in enumerate(main_keys):
            indices = list(islice(scans[key].values(), 2))
            if len(indices) == 1:
                match[index] = indices[0]
            elif self.sides[index]:
                cause = f"no row of {table.name} has this patient and eye"
                if lines := " and ".join(str(table.rows[scan].line) for scan in indices):
                    cause = f"rows {lines} of {table.name} are both this eye; keep one"
                self._add_error(index, self.table.rows[index].error("", cause))
        return match


def read_eye_biometry(
    file: Path, model: IolModel, patient: str | None, eye: str | None, *, for_case: bool = False
) -> Biometry:
    """A row without CASIA2 values gives only white-to-white.

    With `for_case`, `patient` and `eye` are a stored case's, and `patient_id` is optional.
    """
    try:
        side = parse_side(eye) if eye else None
    except ValueError as error:
        raise InputError(f"--eye: {error}") from None
    sources = BiometrySources(file)
    data = BiometryTable(sources, (), CASIA_QUANTITIES)
    if for_case and not data.patients:
        patient = None
    if patient and not data.patients:
        raise InputError(f"{file}: no column patient_id to find the patient in")
    # A row with an invalid side could be this eye, so it counts as a match.
    matches = [index for index, x in enumerate(data.sides) if not side or x in (side, None)]
    if patient:
        matches = [index for index in matches if data.patients[index] == patient.strip().casefold()]
    if not matches:
        raise InputError(f"{file}: no row has this patient and eye")
    if len(matches) > 1:
        lines = " and ".join(str(data.table.rows[index].line) for index in matches[:2])
        keys = "the case’s patient reference and eye" if for_case else "--patient and --eye"
        advice = f"give {keys}, or keep one"
        raise InputError(f"{file}: rows {lines} could each be this eye; {advice}")
    has_casia_values = bool(data.get_biometry(matches[0]).values)
    required = model.required_quantities if has_casia_values else ("w2w_mm",)
    data = BiometryTable(sources, required, ["w2w_mm"])
    biometry = data.get_biometry(matches[0])
    data.table.log_unused_columns()
    return biometry


def _parse_cells(
    table: Table, heading: str, parser: Callable[[str], Value], indices: Iterable[int] | None = None
) -> tuple[list[Value | None], ErrorsByRow]:
    """Parse the rows at `indices`, by default all. An invalid cell gives None and an error."""
    values: list[Value | None] = []
    errors, cached_parser = {}, cache(parser)
    for index in range(len(table.rows)) if indices is None else indices:
        try:
            values.append(table.rows[index].parse(heading, cached_parser))
        except CellError as error:
            values.append(None)
            errors[index] = error.with_traceback(None)
    return values, errors


def _parse_measurements(column: SourceColumn, required: bool) -> tuple[np.ndarray, ErrorsByRow]:
    table, heading, quantity = column.table, column.heading, QUANTITIES[column.name]

    def parse_measurement(text: str) -> float:
        if text:
            return quantity.parse(text, table.get_decimal_marks(heading))
        if required:
            raise ValueError("no value")
        return math.nan

    values = np.array(table.parse_numbers(heading))
    in_range = (values >= quantity.minimum) & (values <= quantity.maximum)
    invalid = np.flatnonzero(~in_range).tolist()
    reparsed, errors = _parse_cells(table, heading, parse_measurement, invalid)
    values[invalid] = np.array(reparsed, float)
    # An axis in radians is also valid in degrees, so only the whole column reveals the unit.
    known = values[~np.isnan(values)]
    is_small_axis = column.name.endswith("axis_deg") and (known <= 6.3).all()
    if is_small_axis and len(set(known[known % 1 > 0])) >= MIN_AXES_FOR_RADIANS_CHECK:
        cause = "every axis is under 6.3, so they seem to be in radians; give degrees"
        raise InputError(f"{table.name}, column {heading}: {cause}")
    return values, errors
