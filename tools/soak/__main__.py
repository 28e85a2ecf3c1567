"""Prints one scenario's figures as JSON, and exits with 1 if it missed a target."""

import argparse
import json
import tempfile
from pathlib import Path

from tools.soak import faults, kill_test, load_test, recovery


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.soak", description=__doc__)
    parser.add_argument(
        "scenario", choices=["real-time", "kills", "faults", "marathon", "recovery"]
    )
    parser.add_argument("--count", type=int, help="default: 100 kills, 40 cases")
    parser.add_argument("--seed", type=int, default=0, help="for kills")
    parser.add_argument("--video", type=Path, help="for real-time; default: a simulated minute")
    parser.add_argument("--speed", type=float, default=12, help="for marathon")
    parser.add_argument("--work", type=Path, help="keeps the data directories and logs here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = (arguments.work or Path(temporary)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        figures = {
            "real-time": lambda: load_test.run_real_time(work, arguments.video),
            "kills": lambda: kill_test.run_kills(work, arguments.count or 100, arguments.seed),
            "recovery": lambda: recovery.measure_recovery(work),
            "faults": lambda: faults.run_faults(work),
            "marathon": lambda: load_test.run_long_list(
                work, arguments.count or 40, arguments.speed
            ),
        }[arguments.scenario]()
    print(json.dumps(figures, indent=1))
    return 0 if figures["passed"] else 1


raise SystemExit(main())
