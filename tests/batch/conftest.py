import csv
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.video.reader import SIMULATED_TAG
from phacobox.video.writer import open_video_writer

FRAMES = 20


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Two different recordings of 2 s."""
    files = []
    for seed in (1, 2):
        files.append(file := tmp_path_factory.mktemp("clips") / "clip.mp4")
        scenario, renderer = Scenario(seed), EyeRenderer(seed, (320, 180))
        with open_video_writer(file, renderer.size, SIMULATED_TAG) as write:
            for number in range(FRAMES):
                write(renderer.render(scenario.get_scene(20 + number / 10)).rgb, number / 10)
    return files


@dataclass
class ArchiveFixture:
    root: Path
    out: Path
    clips: list

    def add_clip(self, name, clip=0):
        (file := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(self.clips[clip], file)

    def build_command(self, *options, jobs=("--jobs=1",)):
        return "batch", self.root, f"--out={self.out}", "--sam=off", "--vlm=off", *jobs, *options

    def read_summary(self):
        with (self.out / "summary.csv").open(newline="", encoding="utf-8") as opened:
            rows = list(csv.DictReader(opened))
        assert len({row["case"] for row in rows}) == len(rows)
        return {row["case"]: row for row in rows}

    def read_statuses(self):
        return {name: row["status"] for name, row in self.read_summary().items()}

    def read_result_mtimes(self):
        files = self.out.rglob("result.json")
        return {x.parent.relative_to(self.out).as_posix(): x.stat().st_mtime_ns for x in files}


@pytest.fixture
def archive(tmp_path, clips):
    return ArchiveFixture(tmp_path / "archive", tmp_path / "results", clips)


@pytest.fixture
def wait_until():
    def wait(condition, timeout_s=240):
        deadline = time.monotonic() + timeout_s
        while not (answer := condition()):
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.02)
        return answer

    return wait
