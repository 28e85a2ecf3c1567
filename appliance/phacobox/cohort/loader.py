"""Loads and orders the results of many cases, and flattens them into tidy rows."""

import json
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from os.path import commonpath
from pathlib import Path

from phacobox.errors import InputError
from phacobox.surgery.metrics.definitions import LANDMARK_METRICS, METRICS, STEP_METRICS
from phacobox.surgery.result_schema import RESULT_FILE, CaseResult, list_doubtful_steps, read_result
from phacobox.surgery.steps.timeline import is_whole_operation
from phacobox.tables import normalise_name
from phacobox.util.paths import escape_undecodable, natural_sort_key

MAX_CASES = 20_000
RECEIPT_FILE = "receipt.json"  # beside each result of a batch
UNNAMED_SURGEON = "Unnamed surgeon"
TIDY_HEADER = ("step", "landmark", "metric", "unit", "value", "seen_pct")
# These depend on instrument visibility; the other step metrics depend on eye visibility.
INSTRUMENT_METRICS = ("instrument_insertions", "tip_path_mm", "tip_smoothness", "near_iris_s")
VISIBILITY_METRICS = ("seen_pct", "eye_seen_pct", "instrument_seen_pct")


@dataclass(frozen=True)
class CohortCase:
    name: str
    surgeon: str
    result: CaseResult
    fingerprint: str = ""  # of the video; known only for batch results

    def get_metric(self, step: str, metric: str, landmark: str | None = None) -> float | None:
        """Return None if `metric` was not measured, or if `step` is doubtful."""
        if step in self.doubtful_steps:
            return None
        rows = self.result["metrics" if landmark else "step_metrics"]
        found = (row for row in rows if row["step"] == step and row.get("landmark") == landmark)
        return next((row.get(metric) for row in found), None)

    @cached_property
    def doubtful_steps(self) -> list[str]:
        return list_doubtful_steps(self.result["steps"])

    @property
    def known_surgeon(self) -> str:
        return "" if self.surgeon == UNNAMED_SURGEON else self.surgeon

    @property
    def is_complete(self) -> bool:
        return is_whole_operation(row["step"] for row in self.result["step_metrics"][1:])


def load_cohort(paths: Sequence[Path]) -> list[CohortCase]:
    """Load result files, and directories of them at any depth. Sort by date, undated last."""
    found = (file.resolve() for path in paths for file in _find_result_files(path))
    files = list(dict.fromkeys(found))
    if len(files) > MAX_CASES:
        raise InputError(f"{len(files)} results are more than the limit of {MAX_CASES}")
    # A case's name is its path below the common parent of all cases.
    case_paths = [x.parent if x.name == RESULT_FILE else x.with_suffix("") for x in files]
    root = commonpath([case_path.parent for case_path in case_paths])
    spellings: dict[str, str] = {}
    cases = []
    for file, case_path in zip(files, case_paths, strict=True):
        result = read_result(file)
        surgeon = " ".join((result["surgeon"] or "").split()) or UNNAMED_SURGEON
        surgeon = spellings.setdefault(normalise_name(surgeon), surgeon)
        name = escape_undecodable(case_path.relative_to(root).as_posix())
        cases.append(CohortCase(name, surgeon, result, _read_fingerprint(file)))
    return sorted(cases, key=lambda case: (not case.result["date"], case.result["date"] or ""))


def remove_duplicates(cases: list[CohortCase], preferred: Container[str]) -> list[CohortCase]:
    """Keep one case per fingerprint: a `preferred` one, or else one with a surgeon."""
    kept: dict[str, CohortCase] = {}
    ranked = sorted(cases, key=lambda x: (x.name not in preferred, not x.known_surgeon))
    for case in ranked:
        kept.setdefault(case.fingerprint, case)
    return [case for case in cases if not case.fingerprint or kept[case.fingerprint] is case]


def generate_tidy_rows(result: CaseResult) -> Iterator[tuple[object, ...]]:
    """Yield a row with the columns of TIDY_HEADER for each measured value."""
    for row in (*result["step_metrics"], *result["metrics"]):
        landmark = row.get("landmark")
        for metric in LANDMARK_METRICS if landmark else STEP_METRICS:
            if row.get(metric) is not None and metric not in VISIBILITY_METRICS:
                subject = "instrument" if metric in INSTRUMENT_METRICS else "eye"
                seen_pct = row.get("seen_pct", row.get(f"{subject}_seen_pct"))
                yield row["step"], landmark, metric, METRICS[metric].unit, row[metric], seen_pct


def _read_fingerprint(result_file: Path) -> str:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads(result_file.with_name(RECEIPT_FILE).read_bytes())["fingerprint"])
    return ""


def _find_result_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := sorted(path.rglob(RESULT_FILE), key=natural_sort_key)):
        raise InputError(f"{path}: no {RESULT_FILE} in this directory or below it")
    return files
