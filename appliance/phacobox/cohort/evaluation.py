"""Sensitivity and specificity of each flag stage, against a hospital's own labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from phacobox.cohort.loader import CohortCase
from phacobox.errors import InputError
from phacobox.surgery.complications.kinds import KINDS, PROLAPSE, RUPTURE, VITREOUS
from phacobox.surgery.complications.verdicts import (
    DISMISSED,
    NOT_MEASURED,
    PARTLY_MEASURED,
    decide_verdicts,
    passes_sam,
)
from phacobox.surgery.complications.verification_result import VlmAnswer
from phacobox.surgery.statistics import ConfusionMatrix
from phacobox.tables import CASE_ALIASES, CaseLookup, Row, read_table

ALIASES = {
    "case": ["case id", *CASE_ALIASES],
    PROLAPSE: ["prolapse"],
    RUPTURE: ["pcr", "posterior_capsule_rupture", "rupture", "posterior_capsular_rupture"],
    VITREOUS: ["vitreous"],
}
LABEL_VALUES = dict.fromkeys(("yes", "y", "true", "1", "1.0", "1,0"), True)
LABEL_VALUES |= dict.fromkeys(("no", "n", "false", "0", "0.0", "0,0"), False)
RISK, SAM, VLM, UNQUALIFIED_VLM = "risk scores", "SAM 2", "VLM", "VLM, had it a vote"

ComplicationLabels = dict[str, dict[str, bool]]  # by case, then by kind; empty cells are omitted


@dataclass(frozen=True)
class StageEvaluation:
    technique: str
    kind: str
    stage: str
    cases: int
    not_measured: int
    stage_ran: int  # the number of cases on which the stage ran
    confusion: ConfusionMatrix


def read_labels(file: Path, cases: Sequence[CohortCase]) -> ComplicationLabels:
    table = read_table(file, required=["case"], aliases=ALIASES)
    if not (kinds := [kind for kind in KINDS if table.has_column(kind)]):
        raise InputError(f"{file}: needs a column for at least one of {', '.join(KINDS)}")
    lookup = CaseLookup([case.name for case in cases])
    labels: ComplicationLabels = {}
    for row in table.rows:
        if (name := lookup.require_name(row, "case")) in labels:
            raise row.error("case", f"{name!r} is listed twice")
        labels[name] = {kind: _parse_label(row, kind) for kind in kinds if row.text(kind)}
    if not any(labels.values()):
        raise InputError(f"{file}: no case is labelled yes or no")
    table.log_unused_columns()
    return labels


def evaluate_flags(
    cases: Sequence[CohortCase], labels: ComplicationLabels
) -> Iterator[StageEvaluation]:
    """Techniques are never pooled.

    An unmeasured case is a false negative if it had the complication, and is otherwise
    excluded from specificity.
    """
    for technique in sorted({case.result["technique"] for case in cases}):
        for kind in KINDS:
            known = [
                (labels[case.name][kind], _get_stage_outcomes(case, kind))
                for case in cases
                if case.result["technique"] == technique and kind in labels.get(case.name, {})
            ]
            searched = [(label, stages) for label, stages in known if stages]
            unsearched = [(True, False) for label, stages in known if label and not stages]
            for stage in (RISK, SAM, VLM, UNQUALIFIED_VLM) if known else ():
                ran = sum(stages[stage][1] for _, stages in searched)
                pairs = [(label, stages[stage][0]) for label, stages in searched]
                if ran or stage != UNQUALIFIED_VLM:
                    counts = len(known), len(known) - len(searched), ran
                    confusion = ConfusionMatrix.from_cases(pairs + unsearched)
                    yield StageEvaluation(technique, kind, stage, *counts, confusion)


def _get_stage_outcomes(case: CohortCase, kind: str) -> dict[str, tuple[bool, bool]]:
    """For each stage: whether the case is still flagged after it, and whether it ran."""
    outcomes = {search["kind"]: search["outcome"] for search in case.result.get("searches", [])}
    verification = case.result.get("second_look")
    if not verification or outcomes.get(kind, NOT_MEASURED) in (NOT_MEASURED, PARTLY_MEASURED):
        return {}
    flags = [flag for flag in case.result["flags"] if flag["kind"] == kind]
    scores = [flag["sam_score"] for flag in flags]
    evidence = [(x["sam_score"], VlmAnswer(**x["vlm"]) if x["vlm"] else None) for x in flags]
    has_answer = any(flag["vlm"] for flag in flags)
    is_qualified = verification["vlm_passed_check"] or kind in verification.get("vlm_qualified", ())
    is_tracked = verification["whole_case"] or any(score is not None for score in scores)
    sam_qualified = kind in verification.get("sam_qualified", KINDS)
    verdicts = decide_verdicts(kind, evidence, sam_qualified, vlm_qualified=True)
    return {
        RISK: (bool(flags), True),
        SAM: (any(map(passes_sam, scores)), is_tracked),
        VLM: (any(flag["verdict"] != DISMISSED for flag in flags), has_answer and is_qualified),
        UNQUALIFIED_VLM: (any(x != DISMISSED for x in verdicts), has_answer and not is_qualified),
    }


def _parse_label(row: Row, kind: str) -> bool:
    if (text := row.text(kind).casefold()) not in LABEL_VALUES:
        raise row.error(kind, f"{row.text(kind)!r} is not yes or no; leave it empty if unknown")
    return LABEL_VALUES[text]
