"""The --details table: the surgeon, date, patient, eye and technique of each recording."""

import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from phacobox.batch.discovery import BatchRecording
from phacobox.errors import InputError
from phacobox.iol.quantities import parse_side
from phacobox.storage.case import validate_date
from phacobox.storage.json_document import StoredRecord
from phacobox.storage.person_names import clean_name, clean_reference
from phacobox.tables import (
    CASE_ALIASES,
    CaseLookup,
    Row,
    normalise_name,
    parse_identifier,
    read_table,
)

ALIASES = {
    "file": CASE_ALIASES,
    "surgeon": ["surgeon name", "primary surgeon", "operating surgeon", "operator", "trainee"],
    "date": [
        *(f"{event} date" for event in ("surgery", "operation", "op", "procedure")),
        *(f"date of {event}" for event in ("surgery", "operation", "procedure")),
    ],
    "patient": [
        *(f"patient {noun}" for noun in ("id", "reference", "ref", "number", "no")),
        *("mrn", "medical record number", "hospital number", "hospital no", "pat id"),
    ],
    "eye": ["side", "laterality", "operated eye", "eye side"],
    "technique": [],
}
TECHNIQUES = {"phaco": "phaco", "phacoemulsification": "phaco", "msics": "msics", "sics": "msics"}


class RecordingMetadata(StoredRecord):
    surgeon: str = ""
    date: datetime.date | None = None
    patient: str = ""
    eye: Literal["", "OD", "OS"] = ""
    technique: Literal["phaco", "msics"] | None = None

    def merge_with(self, other: "RecordingMetadata") -> "RecordingMetadata":
        """Fields that `other` has no column for keep their values."""
        return self.model_copy(update=other.model_dump(exclude_unset=True))


def read_metadata(
    file: Path, recordings: Sequence[BatchRecording]
) -> tuple[dict[str, RecordingMetadata], list[int]]:
    """Return the metadata by recording name, and the numbers of the unmatched rows."""
    table = read_table(file, ["file"], ALIASES)
    fields = RecordingMetadata.model_fields
    if not (columns := list(filter(table.has_column, fields))):
        raise InputError(f"{file}: it needs one of the columns {', '.join(fields)}")
    names = CaseLookup([recording.name for recording in recordings])
    metadata: dict[str, RecordingMetadata] = {}
    unmatched = []
    for row in table.rows:
        if not (name := names.find_name(row, "file")):
            unmatched.append(row.line)
            continue
        row_metadata = RecordingMetadata(**{column: _parse_cell(row, column) for column in columns})
        if metadata.setdefault(name, row_metadata) != row_metadata:
            raise row.error("file", f"an earlier row has other values for {name}")
    if not metadata:
        raise InputError(f"{file}: no row names a recording, such as {recordings[0].name}")
    table.log_unused_columns()
    return metadata, unmatched


def _parse_cell(row: Row, column: str) -> Any:
    if not (text := row.text(column)):
        return RecordingMetadata.model_fields[column].default
    value = row.date(column) if column == "date" else text
    try:
        return PARSERS[column](value)
    except (InputError, ValueError) as error:
        raise row.error(column, str(error)) from error


def _parse_technique(text: str) -> str:
    if normalise_name(text) not in TECHNIQUES:
        raise InputError("write phaco or msics, or leave it empty")
    return TECHNIQUES[normalise_name(text)]


PARSERS: dict[str, Any] = {
    "surgeon": clean_name,
    "date": validate_date,
    "patient": lambda text: clean_reference(parse_identifier(text)),
    "eye": parse_side,
    "technique": _parse_technique,
}
