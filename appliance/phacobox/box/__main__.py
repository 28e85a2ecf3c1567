"""Steps run by the installer and the system image. Other releases call them, so names are fixed."""

import argparse
import sys
from pkgutil import resolve_name

from phacobox.errors import InputError

# Imported on demand, so that the console and the updater work even if an inference runtime fails.
STEPS = {
    "console": "phacobox.box.console:run_console",
    "first-boot": "phacobox.box.first_boot:run_first_boot",
    "load-model": "phacobox.box.doctor.model_checks:require_working_model",
    "save-capture-baseline": "phacobox.box.health_probes:save_capture_baseline",
    "status": "phacobox.box.console_status:print_address",
    "update": "phacobox.box.updates:run_updater",
    "wait-for-health": "phacobox.box.health_probes:wait_for_health",
    "wait-for-no-case": "phacobox.box.health_probes:wait_for_no_case",
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m phacobox.box", description=__doc__)
    parser.add_argument("step", choices=STEPS)
    parser.add_argument("--timeout", type=float, dest="timeout_s", default=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    try:
        resolve_name(STEPS[options.pop("step")])(**options)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
