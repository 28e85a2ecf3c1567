"""`phacobox evaluate`: how well the flags match a hospital's own labelled cases."""

import argparse
import sys
from itertools import groupby

from phacobox.cohort.evaluation import RISK, StageEvaluation, evaluate_flags, read_labels
from phacobox.cohort.loader import load_cohort, remove_duplicates
from phacobox.errors import InputError
from phacobox.surgery.complications.kinds import COMPLICATION_TITLES
from phacobox.surgery.statistics import ConfusionMatrix, Rate
from phacobox.tables import write_csv

RATES = ("sensitivity", "specificity", "f1")
COUNTS = ("technique", "kind", "stage", "cases", "not_measured", "stage_ran")
HEADER = [
    *COUNTS,
    "flagged",
    *ConfusionMatrix._fields,
    *(f"{rate}{end}_pct" for rate in RATES for end in ("", "_low", "_high")),
]
ROW_FORMAT = "  {:20} {:>7}  {:18} {:18} {:18} {}"


def run(arguments: argparse.Namespace) -> None:
    if arguments.out and arguments.out.resolve() == arguments.labels.resolve():
        raise InputError(f"{arguments.out}: the table would replace the labels")
    cases = load_cohort(arguments.results)
    labels = read_labels(arguments.labels, cases)
    cases = remove_duplicates(cases, labels)
    evaluations = list(evaluate_flags(cases, labels))
    results = [case.result for case in cases if labels.get(case.name)]
    if unlabelled_count := len(cases) - len(results):
        print(f"Results without a label, left out: {unlabelled_count}.", file=sys.stderr)
    if simulated := sum(result["simulated"] for result in results):
        print(f"Simulated cases, which say nothing of real surgery: {simulated}.", file=sys.stderr)
    for _, group in groupby(evaluations, lambda x: (x.technique, x.kind)):
        _print_table(list(group))
    if arguments.out:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        write_csv(arguments.out, HEADER, map(_to_csv_row, evaluations))


def _print_table(evaluations: list[StageEvaluation]) -> None:
    first = evaluations[0]
    positive = first.confusion.found + first.confusion.missed
    unsearched = f", {first.not_measured} not measured" if first.not_measured else ""
    title = f"{COMPLICATION_TITLES[first.kind]}, {first.technique}"
    print(f"{title}: {first.cases} cases, {positive} positive{unsearched}")
    print(ROW_FORMAT.format("After", "Flagged", "Sensitivity %", "Specificity %", "F1 %", "Ran on"))
    for evaluation in evaluations:
        rates = (_format_rate(getattr(evaluation.confusion, rate)) for rate in RATES)
        flagged = evaluation.confusion.found + evaluation.confusion.false_alarms
        ran = evaluation.stage_ran if evaluation.stage_ran or evaluation.stage == RISK else "none"
        print(ROW_FORMAT.format(evaluation.stage, flagged, *rates, ran))
    print()


def _format_rate(rate: Rate | None) -> str:
    return "{:.1f} ({:.0f} to {:.0f})".format(*(100 * x for x in rate)) if rate else "–"


def _to_csv_row(evaluation: StageEvaluation) -> list[object]:
    cells = [getattr(evaluation, name) for name in COUNTS]
    cells += [evaluation.confusion.found + evaluation.confusion.false_alarms, *evaluation.confusion]
    for name in RATES:
        rate = getattr(evaluation.confusion, name)
        cells += [round(100 * x, 1) for x in rate] if rate else [None] * 3
    return cells
