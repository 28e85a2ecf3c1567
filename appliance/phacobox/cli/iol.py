"""`phacobox iol`: predict IOL position, refit the model, or simulate biometry."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from phacobox.errors import InputError
from phacobox.iol import PUBLISHED_MODEL, load_model, predict_eye
from phacobox.iol.columns import BiometrySources
from phacobox.iol.model import METHODS, TARGETS, IolModel
from phacobox.iol.model_file import MAX_NAME_LENGTH, serialise_model
from phacobox.iol.quantities import CORE_QUANTITIES, OPTIONAL_QUANTITIES, POSTOPERATIVE_QUANTITIES
from phacobox.iol.simulation import TRUTHS, simulate_eyes
from phacobox.iol.table_reader import BiometryTable
from phacobox.iol.table_writer import build_prediction_table
from phacobox.tables import write_csv
from phacobox.util.files import write_file

MODEL_FILE, REPORT_FILE = "model.json", "report.html"
MAX_WARNING_LINES = 20  # of one kind on standard error
MAX_REPORT_EYES = 200


def run(arguments: argparse.Namespace) -> None:
    actions = {"predict": _run_predict, "fit": _run_fit, "simulate": _run_simulate}
    actions[arguments.action](arguments)


def _run_predict(arguments: argparse.Namespace) -> None:
    sources = BiometrySources(arguments.table, arguments.casia, None, arguments.mapping)
    _check_output_paths([*astuple(sources), arguments.model], [arguments.out, arguments.report])
    model = load_model(arguments.model) if arguments.model else PUBLISHED_MODEL
    data = BiometryTable(sources, model.required_quantities)
    eye_count, rejected_count = len(data.eyes), len(data.row_errors)
    _print_warnings(data.notices)
    _print_warnings(data.format_errors())
    if rejected_count == eye_count:
        raise InputError(f"{sources.table}: no row could be used, so nothing was written")
    if arguments.report:
        page = _render_report(data, model)
        arguments.report.parent.mkdir(parents=True, exist_ok=True)
        write_file(arguments.report, page)
    header, rows, caution_count = build_prediction_table(data, model)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    write_csv(arguments.out, header, rows)
    cautions = f", {caution_count} with a caution in iol_cautions" if caution_count else ""
    print(f"Predicted {eye_count - rejected_count} of {eye_count} eyes{cautions}: {arguments.out}")
    for description in data.describe_unused_columns():
        print(description)
    if rejected_count:
        raise InputError(
            f"{sources.table}: {rejected_count} of {eye_count} rows were rejected; "
            f"they are in {arguments.out} with no prediction, and the cause in iol_problem"
        )


def _render_report(data: BiometryTable, model: IolModel) -> str:
    from phacobox.report.rendering import render_file

    if len(data.eyes) > MAX_REPORT_EYES:
        raise InputError(f"{data.table.name}: --report draws at most {MAX_REPORT_EYES} eyes")
    patients, usable = data.get_patient_labels(), data.usable
    eyes = [
        {
            "line": row.line,
            "patient": patients[index],
            "problems": data.row_errors.get(index, []),
            "lens": predict_eye(data.get_biometry(index), model) if usable[index] else None,
        }
        for index, row in enumerate(data.table.rows)
    ]
    return render_file("iol_eyes.html", eyes=eyes, table=Path(data.table.name).name)


def _run_fit(arguments: argparse.Namespace) -> None:
    from phacobox.iol.fitting.training_set import build_training_set

    if len(arguments.name) > MAX_NAME_LENGTH or not arguments.name.isprintable():
        raise InputError(f"--name must be plain text of up to {MAX_NAME_LENGTH} characters")
    sources = BiometrySources(arguments.table, arguments.casia, arguments.after, arguments.mapping)
    model_file, report_file = arguments.out / MODEL_FILE, arguments.out / REPORT_FILE
    data = BiometryTable(
        sources, (*CORE_QUANTITIES, *POSTOPERATIVE_QUANTITIES), OPTIONAL_QUANTITIES
    )
    if data.row_errors and not arguments.skip_bad_rows:
        _print_warnings(data.format_errors())
        raise InputError(
            f"{sources.table}: {len(data.row_errors)} rows were rejected; "
            "correct them, or give --skip-bad-rows"
        )
    training_set = build_training_set(data, one_eye_per_patient=arguments.one_eye_per_patient)
    _print_warnings([*data.describe_unused_columns(), *training_set.notices])
    arguments.out.mkdir(parents=True, exist_ok=True)

    # Imported late: they take 1 to 2 s, which would delay input errors.
    from phacobox.iol.fitting.refit import refit_model
    from phacobox.report.iol_refit import render_refit

    fitted = refit_model(training_set, arguments.seed)
    model = fitted.build_model(arguments.name, arguments.method)
    write_file(report_file, render_refit(fitted, model))
    write_file(model_file, serialise_model(model))
    for name, target in TARGETS.items():
        print(f"{target.title}: recommended: {METHODS[fitted.held_out[name].recommended].lower()}")
    print(f"Fitted to {model.eye_count} eyes: {report_file}, {model_file}")


def _run_simulate(arguments: argparse.Namespace) -> None:
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    simulated = simulate_eyes(arguments.eyes, arguments.truth, arguments.seed)
    write_csv(arguments.out, *simulated.to_table())
    print(f"Simulated {arguments.eyes} eyes from {TRUTHS[arguments.truth]}: {arguments.out}")


def _check_output_paths(inputs: Sequence[Path | None], outputs: Sequence[Path | None]) -> None:
    used_paths = {file.resolve() for file in inputs if file}
    for file in filter(None, outputs):
        if file.is_dir():
            raise InputError(f"{file}: is a directory; give the name of a file to write")
        if file.resolve() in used_paths:
            raise InputError(f"{file}: this command already uses that file; write to another")
        used_paths.add(file.resolve())


def _print_warnings(lines: Sequence[str]) -> None:
    for line in lines[:MAX_WARNING_LINES]:
        print(line, file=sys.stderr)
    if len(lines) > MAX_WARNING_LINES:
        print(f"… and {len(lines) - MAX_WARNING_LINES} more", file=sys.stderr)
