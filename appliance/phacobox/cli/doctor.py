"""`phacobox doctor`: runs the acceptance checks, and exits with 1 if any fails."""

import argparse
import json
import time

from phacobox.box.doctor import reports
from phacobox.box.doctor.runner import CHECKS, load_context, run_checks


def run(arguments: argparse.Namespace) -> int:
    data_directory, output_directory = arguments.data.absolute(), arguments.out
    output_directory.mkdir(parents=True, exist_ok=True)
    results = {}
    for name, result in run_checks(data_directory, arguments.only or list(CHECKS)):
        results[name] = result
        if not arguments.json:
            print(reports.format_result(name, result), flush=True)
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    record = output_directory / f"acceptance-{timestamp}.txt"
    bundle = output_directory / f"support-{timestamp}.zip"
    reports.write_acceptance_record(record, results)
    reports.write_support_bundle(bundle, load_context(data_directory), results)
    if arguments.json:
        files = {"record": str(record), "support_bundle": str(bundle)}
        print(json.dumps(reports.build_summary(results) | files, indent=1))
    else:
        print(f"\nOutcome: {reports.get_outcome(results)}\nWrote {record}\nWrote {bundle}")
    return int(any(result.verdict == "FAIL" for result in results.values()))
