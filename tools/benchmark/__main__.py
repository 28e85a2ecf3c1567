"""Times the commands and pages on two cores, one after the other, and prints a Markdown table."""

import argparse
import os
from pathlib import Path

from tools.benchmark.rows import GROUPS, Benchmark


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    add = parser.add_argument
    add("images", type=Path, help="a directory of real 16:9 frames")
    add("--only", nargs="+", choices=GROUPS, default=GROUPS, help="these groups of rows")
    add("--work", type=Path, default=Path("runs/benchmark"), help="inputs are kept here")
    add("--peer-python", type=Path, help="one with ultralytics and openvino")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed copy is compiled already
    peer = arguments.peer_python and arguments.peer_python.absolute()
    benchmark = Benchmark(arguments.images.resolve(), arguments.work.resolve(), peer)
    print("| What | Input | Time | Notes |\n|---|---|---|---|")
    for group in arguments.only:
        for row in GROUPS[group](benchmark):
            print(f"| {' | '.join(row)} |", flush=True)


main()
