"""The output of `phacobox iol predict`: every input row, with its prediction."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from phacobox.iol.model import IolModel
from phacobox.iol.prediction import predict_batch
from phacobox.iol.quantities import EXCLUSIONS
from phacobox.iol.table_reader import BiometryTable
from phacobox.tables import normalise_name

# Each added column's target and figure.
OUTPUT_COLUMNS = {
    "iol_decentration_x_mm": ("decentration", "x"),
    "iol_decentration_y_mm": ("decentration", "y"),
    "iol_tilt_x_deg": ("tilt", "x"),
    "iol_tilt_y_deg": ("tilt", "y"),
    "iol_equator_mm": ("equator", "depth"),
    "iol_decentration_mm": ("decentration", "magnitude"),
    "iol_decentration_axis_deg": ("decentration", "axis_deg"),
    "iol_tilt_deg": ("tilt", "magnitude"),
    "iol_tilt_axis_deg": ("tilt", "axis_deg"),
    "p_decentration_over_0_4_mm": ("decentration", "chance"),
    "p_decentration_average_eye": ("decentration", "average_chance"),
    "p_tilt_over_7_deg": ("tilt", "chance"),
    "p_tilt_average_eye": ("tilt", "average_chance"),
    "decentration_95_major_mm": ("decentration", "region_major"),
    "decentration_95_minor_mm": ("decentration", "region_minor"),
    "decentration_95_axis_deg": ("decentration", "region_axis_deg"),
    "tilt_95_major_deg": ("tilt", "region_major"),
    "tilt_95_minor_deg": ("tilt", "region_minor"),
    "tilt_95_axis_deg": ("tilt", "region_axis_deg"),
    "equator_95_low_mm": ("equator", "low"),
    "equator_95_high_mm": ("equator", "high"),
}
DECIMALS = 4


def build_prediction_table(
    data: BiometryTable, model: IolModel
) -> tuple[list[str], Iterator[Sequence[Any]], int]:
    """Return the header, the rows, and the number of rows with a caution."""
    usable = data.usable
    prediction = predict_batch(data.eyes.take(usable), model)
    added = {
        heading: _scatter(prediction.figures[target][figure].round(DECIMALS) + 0.0, usable)
        for heading, (target, figure) in OUTPUT_COLUMNS.items()
    }
    label = model.name + (" (fitted to simulated eyes)" if model.simulated else "")
    added["iol_model"] = _scatter([label] * len(prediction.cautions), usable)
    added["iol_cautions"] = _scatter(list(map(" ".join, prediction.cautions)), usable)
    added["iol_problem"] = [None] * len(usable)
    for index, errors in data.row_errors.items():
        added["iol_problem"][index] = " | ".join(map(str, errors))
    columns = [*_get_input_columns(data, set(map(normalise_name, added))), *added.items()]
    rows = zip(*(cells for _, cells in columns), strict=True)
    return [heading for heading, _ in columns], rows, sum(map(bool, prediction.cautions))


def _scatter(values: Sequence[Any] | np.ndarray, usable: np.ndarray) -> list[Any]:
    cells = np.full(len(usable), None, object)
    cells[usable] = np.array(values, object)
    return list(cells)


def _get_input_columns(data: BiometryTable, replaced: set[str]) -> Iterator[tuple[str, list[Any]]]:
    """Yield the main table's columns, then the joined ones. Model inputs are renamed."""
    table = data.table
    name_by_index = {
        table.find_column(column.heading): name
        for name, column in data.columns.items()
        if column.table is table and column.name == name
    }
    standard = set(map(normalise_name, data.columns))
    for index, heading in enumerate(table.header):
        if index in name_by_index:
            cells = _get_input_cells(data, name_by_index[index])
            for row in data.row_errors:  # show the rejected text
                if cells[row] is None:
                    cells[row] = table.rows[row].cells[index]
            yield name_by_index[index], cells
        elif normalise_name(heading) not in replaced:
            suffix = " (not used)" if normalise_name(heading) in standard else ""
            yield heading + suffix, table.get_cells_with_decimal_points(index)
    for name in data.columns:
        if name not in name_by_index.values():
            yield name, _get_input_cells(data, name)


def _get_input_cells(data: BiometryTable, name: str) -> list[Any]:
    if name == "eye":
        return list(data.sides)
    values = data.eyes.values[name]
    known = ~np.isnan(values)
    is_answer = name in EXCLUSIONS
    return _scatter(np.where(values[known], "yes", "no") if is_answer else values[known], known)
