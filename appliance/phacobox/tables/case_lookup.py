"""Resolves the case name in a table row to a recording or result."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from phacobox.tables.cell_parsers import quote_cell
from phacobox.tables.table import Row
from phacobox.util.paths import escape_undecodable

EXTENSION = re.compile(r"\.(?=\d?[a-z])[a-z0-9]{2,4}$")
MAX_PATH_DEPTH = 64
CASE_ALIASES = [
    f"{noun} {suffix}"
    for noun in ("file", "video", "recording", "case")
    for suffix in ("", "name", "id", "file", "path")
] + ["path"]


class CaseLookup:
    """Matches a suffix of a name or a path that ends in it, ignoring case and file extension."""

    def __init__(self, names: Sequence[str]) -> None:
        self._example, self._names = names[0], set(names)
        self._names_by_suffix: dict[str, set[str]] = defaultdict(set)
        self._names_by_path: dict[str, set[str]] = defaultdict(set)
        for name in names:
            suffixes = _list_suffixes(name)
            for key in _add_stems(suffixes):
                self._names_by_suffix[key].add(name)
            for key in _add_stems(suffixes[:1]):
                self._names_by_path[key].add(name)

    def find_name(self, row: Row, column: str) -> str | None:
        if (text := row.text(column)) in self._names:
            return text
        suffixes = _list_suffixes(text)
        candidates = [self._names_by_suffix.get(suffixes[0])]
        candidates += map(self._names_by_path.get, suffixes)
        # A result directory can be named after the video's stem.
        for stem in (EXTENSION.sub("", suffix) for suffix in suffixes):
            names = self._names_by_path.get(stem, ())
            candidates.append({name for name in names if not EXTENSION.search(name.lower())})
        matches = sorted(next(filter(None, candidates), ()))
        if len(matches) > 1:
            raise row.error(column, f"could be {matches[0]} or {matches[1]}; write it in full")
        return matches[0] if matches else None

    def require_name(self, row: Row, column: str) -> str:
        if name := self.find_name(row, column):
            return name
        text = quote_cell(row.text(column))
        raise row.error(column, f"{text} is not among the results, such as {self._example!r}")


def _list_suffixes(path: str) -> list[str]:
    """Return the normalised `path`, then each shorter suffix of it."""
    path = unicodedata.normalize("NFKC", escape_undecodable(path)).casefold()
    components = PurePosixPath(path.strip('"').replace("\\", "/")).parts[-MAX_PATH_DEPTH:]
    return ["/".join(components[first:]) for first in range(len(components))] or [""]


def _add_stems(paths: list[str]) -> list[str]:
    return [*paths, *(EXTENSION.sub("", path) for path in paths)]
