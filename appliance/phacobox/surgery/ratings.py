"""OSACSS ratings of the phaco step, and inter-rater agreement."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np

from phacobox.errors import InputError
from phacobox.surgery.statistics import Correlation, compute_icc, compute_spearman
from phacobox.tables import CASE_ALIASES, CaseLookup, Row, normalise_name, read_table

OSACSS_ITEMS = {
    "entry": "Entering the eye with both instruments",
    "use": "Steady, effective use of both instruments",
    "sculpting": "Sculpting or first chop",
    "rotation": "Rotating and handling the nucleus",
    "cracking": "Cracking and safe removal of segments",
    "centring": "Keeping the eye centred in view",
}
MIN_RATING, MAX_RATING = 1, 5
MEAN_SCORE = "score"  # may replace the items
MAX_RATERS = 100
COLUMN_ALIASES = {
    "case": ["case id", *CASE_ALIASES],
    "rater": ["rated by", "rater name", "assessor", "reviewer", "grader", "examiner", "evaluator"],
    MEAN_SCORE: ["osacss", "osacss score", "mean", "mean score", "rating"],
    **{item: [f"item {n}", title] for n, (item, title) in enumerate(OSACSS_ITEMS.items(), start=1)},
}
COLUMN_ALIASES["centring"].append("centering")

Ratings = dict[str, dict[str, float]]  # by case, then by rater: the mean over the items


@dataclass(frozen=True)
class RaterPair:
    first: str
    second: str
    mean_difference: float  # first minus second
    icc: float | None
    correlation: Correlation


def read_ratings(file: Path, cases: list[str]) -> Ratings:
    """Read one row per case and rater. Every case in `file` must be one of `cases`."""
    table = read_table(file, required=["case"], aliases=COLUMN_ALIASES)
    table.find_column("case")  # so that it is not listed as unused
    has_raters = table.has_column("rater")
    columns = [item for item in OSACSS_ITEMS if table.has_column(item)]
    if not columns and table.has_column(MEAN_SCORE):
        columns = [MEAN_SCORE]
    elif missing := ", ".join(item for item in OSACSS_ITEMS if item not in columns):
        unused = ", ".join(map(repr, table.get_unused_headings())) or "none"
        advice = f"give all six items, or only their mean as {MEAN_SCORE}"
        raise InputError(f"{file}: no column for {missing} (unused columns: {unused}); {advice}")
    names = CaseLookup(cases)
    raters: dict[str, str] = {}
    ratings: Ratings = {}
    for row in table.rows:
        case = names.require_name(row, "case")
        rater = raters.setdefault(normalise_name(row.text("rater")), row.text("rater") or "Unnamed")
        if len(raters) > MAX_RATERS:
            raise row.error("rater", f"more than the limit of {MAX_RATERS} raters")
        if rater in ratings.get(case, {}):
            cause = f"by one rater ({rater})" if has_raters else "and there is no column rater"
            raise row.error("case", f"{case!r} is rated twice {cause}")
        given = [column for column in columns if row.text(column)]
        if scores := [_parse_score(row, column) for column in given]:
            ratings.setdefault(case, {})[rater] = fmean(scores)
    if not ratings:
        raise InputError(f"{file}: no ratings in this table")
    table.log_unused_columns()
    return ratings


def compare_raters(ratings: Ratings, surgeon_by_case: Mapping[str, str]) -> list[RaterPair]:
    """Compare each pair of raters who have a case in common."""
    shared_cases = defaultdict(list)
    for case, scores in ratings.items():
        for names in combinations(sorted(scores), 2):
            shared_cases[names].append(case)
    pairs = []
    for (first, second), cases in sorted(shared_cases.items()):
        xs, ys = ([ratings[case][rater] for case in cases] for rater in (first, second))
        correlation = compute_spearman(xs, ys, [surgeon_by_case[case] for case in cases])
        icc = compute_icc(np.column_stack([xs, ys]))
        pairs.append(RaterPair(first, second, fmean(xs) - fmean(ys), icc, correlation))
    return pairs


def _parse_score(row: Row, column: str) -> float:
    score = row.number(column)
    if not MIN_RATING <= score <= MAX_RATING:
        raise row.error(column, f"{score:g} is not a rating from {MIN_RATING} to {MAX_RATING}")
    return score
