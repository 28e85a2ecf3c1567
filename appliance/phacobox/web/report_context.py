"""The context for rendering a stored case with the report's templates."""

from typing import Any

from phacobox.report.figure_archive import FigureArchive
from phacobox.storage.annotations import CaseAnnotations
from phacobox.storage.reviews import ReviewedFlag, get_reviewed_flags
from phacobox.surgery.result_schema import FIGURES_FILE, CaseResult, SearchJson
from phacobox.util.files import lock_directory
from phacobox.web.auth.case_access import AuthorisedCase

OUTCOME_PRIORITY = (
    "reviewer_confirmed",
    "confirmed",
    "unverified",
    "dismissed",
    "reviewer_dismissed",
)


def load_report(case: AuthorisedCase) -> tuple[CaseResult | None, FigureArchive]:
    """Read under the case's lock, so that the result and figures are from the same analysis."""
    with lock_directory(case.directory.path, shared=True):
        result = case.result
        path = case.directory.path / FIGURES_FILE
        figures = FigureArchive.load(path) if result else FigureArchive()
    if not case.is_editable:  # The stored images are not masked.
        figures.data.pop("flags", None)
        for card in figures.data.get("cards", []):
            card["key_frame"] = None
    return result, figures


def build_report_context(
    result: CaseResult | None, figures: FigureArchive, annotations: CaseAnnotations
) -> dict[str, Any]:
    """`reviewed` is `result` with the reviewers' verdicts in place of the automatic ones."""
    reviewed_flags = get_reviewed_flags(result, annotations)
    flags = result["flags"] if result else []
    images = (figures.data.get("flags") or {}).get("pictures") or [None] * len(flags)
    if result and "searches" in result:
        searches = [_apply_reviews(search, reviewed_flags) for search in result["searches"]]
        result = {**result, "searches": searches}
    marked = [flag.to_json() | {"verdict": flag.status} for flag in reviewed_flags]
    return {
        "result": result,
        "reviewed": result and result | {"flags": marked},
        "figures": figures.data,
        "annotations": annotations,
        "moments": [
            (item, item.flag and images[flags.index(item.flag)]) for item in reviewed_flags
        ],
    }


def _apply_reviews(search: SearchJson, reviewed_flags: list[ReviewedFlag]) -> SearchJson:
    """Return `search` with the most serious outcome among its flags, counting people's reviews."""
    outcomes = {
        item.flag["verdict"] if item.flag and not item.review else f"reviewer_{item.status}"
        for item in reviewed_flags
        if item.kind == search["kind"]
    }
    outcome = next((name for name in OUTCOME_PRIORITY if name in outcomes), search["outcome"])
    return {**search, "outcome": outcome}
