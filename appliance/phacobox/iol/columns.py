"""Resolves each quantity to a column of one of the input tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from phacobox.errors import InputError
from phacobox.iol.quantities import EXCLUSIONS, QUANTITIES
from phacobox.tables import Table, normalise_name, read_table
from phacobox.tables.cell_parsers import quote_cell

# Headings recognised without a mapping, besides each name with and without its unit.
HEADING_ALIASES = {
    "patient_id": ("pat_id", "patient"),
    "eye": ("eye_side", "side", "laterality", "od/os"),
    "al_mm": ("axial length", "axial length mm"),
    "lt_mm": ("lens thickness", "lens thickness mm"),
    "w2w_mm": ("wtw", "wtw mm", "white to white", "corneal diameter"),
    "cct_um": ("cct µm",),
    "aqd_mm": ("acd endo", "acd endo mm"),
    "post_aqd_mm": ("post acd endo", "post acd endo mm"),
    "weak_zonules": ("zonular weakness",),
    "previous_surgery": ("prior surgery", "earlier surgery", "previous eye surgery"),
}
# The CASIA2's equivalent of a quantity.
ALTERNATIVES = {"cct_mm": "cct_um", "acd_mm": "aqd_mm", "post_acd_mm": "post_aqd_mm"}
COLUMN_NAMES = ("patient_id", "eye", *QUANTITIES, *EXCLUSIONS)


@dataclass(frozen=True)
class BiometrySources:
    """Rows of `casia` and `after` are joined to `table` by patient and eye."""

    table: Path
    casia: Path | None = None  # preoperative CASIA2
    after: Path | None = None  # postoperative CASIA2
    mapping: Path | None = None


class SourceColumn(NamedTuple):
    table: Table
    heading: str
    name: str  # the requested quantity or its alternative


class ColumnResolver:
    def __init__(self, sources: BiometrySources) -> None:
        self._mapping_file = sources.mapping
        self._mapping = _read_mapping(sources.mapping) if sources.mapping else {}
        keys = ["eye", "patient_id"] if sources.casia or sources.after else ["eye"]
        self.main = self._read_table(sources.table, [*keys, "al_mm"])
        self._casia = self._read_table(sources.casia, keys) if sources.casia else None
        self._after = self._read_table(sources.after, keys) if sources.after else None
        self.has_casia = self._casia is not None
        self.joined = [table for table in (self._casia, self._after) if table]

    def find_key_heading(self, table: Table, name: str) -> str:
        """Return the heading of `eye` or `patient_id` in `table`, or an empty string."""
        headings = filter(table.has_column, self._get_all_headings(name))
        return next(map(table.get_heading, headings), "")

    def find_column(self, name: str) -> SourceColumn | None:
        """Prefer a mapped heading, then a default heading that the mapping does not use."""
        names = [name, ALTERNATIVES[name]] if name in ALTERNATIVES else [name]
        mapped = [candidate for candidate in names if candidate in self._mapping]
        tables = self._get_source_tables(name)
        for table, candidate in product(tables, mapped or names):
            headings = self._mapping.get(candidate) or self._get_unmapped_headings(candidate, table)
            for heading in filter(table.has_column, headings):
                return SourceColumn(table, table.get_heading(heading), candidate)
        if mapped:
            raise InputError(
                f"{self._mapping_file}: {mapped[0]} is mapped to {self._mapping[mapped[0]][0]!r}, "
                f"which is not a column of {' or '.join(table.name for table in tables)}"
            )
        return None

    def require_columns(self, names: Sequence[str]) -> None:
        if missing := [name for name in names if not self.find_column(name)]:
            table = self._get_source_tables(missing[0])[0]
            advice = "use these headings, or give a mapping from yours"
            raise InputError(f"{table.name}: no column for {', '.join(missing)}; {advice}")

    def _get_source_tables(self, name: str) -> list[Table]:
        """The model takes axial length from the biometer, and all else from the CASIA2."""
        if name.startswith("post_") and self._after:
            return [self._after]
        return [self._casia, self.main] if self._casia and name != "al_mm" else [self.main]

    def _get_unmapped_headings(self, name: str, table: Table) -> list[str]:
        headings = _get_default_headings(name)
        if table is self._casia and name.startswith("cct_"):  # its bare CCT is in µm
            headings = [*headings, "cct"] if name == "cct_um" else [name]
        mapped_keys = {
            normalise_name(heading)
            for other, mapped in self._mapping.items()
            if table in self._get_source_tables(other)
            for heading in mapped
        }
        return [heading for heading in headings if normalise_name(heading) not in mapped_keys]

    def _get_all_headings(self, name: str) -> list[str]:
        return [*self._mapping.get(name, ()), *_get_default_headings(name)]

    def _read_table(self, file: Path, required: list[str]) -> Table:
        table = read_table(file, required, {x: self._get_all_headings(x) for x in required})
        if not table.rows:
            raise InputError(f"{file}: no rows below the header")
        return table


def _get_default_headings(name: str) -> list[str]:
    bare = name.removesuffix("_mm").removesuffix("_deg")
    headings = [name, bare, *HEADING_ALIASES.get(name, ())]
    if name.startswith("post_"):
        headings += [heading.replace("post", "postop") for heading in headings]
    return headings


def _read_mapping(file: Path) -> dict[str, list[str]]:
    by_key = {normalise_name(name): name for name in COLUMN_NAMES}
    mapping: dict[str, list[str]] = {}
    name_by_heading: dict[tuple[str, bool], str] = {}
    for row in read_table(file, ["name", "heading"]).rows:
        name = by_key.get(normalise_name(row.text("name")))
        if name is None:
            text = quote_cell(row.text("name"))
            raise row.error("name", f"{text} is not among {', '.join(COLUMN_NAMES)}")
        if name in mapping and name not in ("eye", "patient_id"):
            raise row.error("name", f"{name} is mapped twice")
        if heading := row.text("heading"):
            # The scans before and after surgery share their headings.
            key = normalise_name(heading), name.startswith("post_")
            if (first := name_by_heading.setdefault(key, name)) != name:
                raise row.error("heading", f"{quote_cell(heading)} is already mapped to {first}")
            mapping.setdefault(name, []).append(heading)
    return mapping
