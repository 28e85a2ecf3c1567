"""python -m tools.qemu WORK: builds the image and its updates, and runs every scenario."""

import argparse
import shutil
import sys
from pathlib import Path

from tools.qemu.artifacts import BuildArtifacts
from tools.qemu.guest import Guest, ScenarioError
from tools.qemu.scenarios import STEPS, Scenarios


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the build.")
    add = parser.add_argument
    add("work", type=Path, help="with 20 GB free; a later run resumes after the last pass")
    add("--kvm", action="store_true", help="default: emulation")
    add("--cache", type=Path, default=Path("build"), metavar="DIR")
    arguments, build_options = parser.parse_known_args()
    work = arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    artifacts = BuildArtifacts(work, arguments.cache.resolve(), build_options, not arguments.kvm)
    guest = Guest(work, arguments.kvm)
    scenarios, steps = Scenarios(guest, artifacts), list(STEPS)
    if passed := [step for step in STEPS if (work / f"after-{step}").exists()]:
        print(f"Resuming after {passed[-1]}", flush=True)
        guest.restore_state(work / f"after-{passed[-1]}")
        del steps[: steps.index(passed[-1]) + 1]
    try:
        for step in steps:
            getattr(scenarios, step)()
            _save_checkpoint(guest, work, step)
    except ScenarioError as failure:
        print(f"{step}: {failure}\nSee console.log and journal.log in {work}", file=sys.stderr)
        return 1
    finally:
        guest.cut_power()
    return 0


def _save_checkpoint(guest: Guest, work: Path, step: str) -> None:
    earlier, temporary_path = list(work.glob("after-*")), work / "saving"
    shutil.rmtree(temporary_path, ignore_errors=True)
    guest.save_state(temporary_path)
    temporary_path.rename(work / f"after-{step}")
    for directory in earlier:
        shutil.rmtree(directory)


if __name__ == "__main__":
    sys.exit(main())
