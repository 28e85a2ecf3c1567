"""`analyze` never loses earlier results, and writes patient data for its owner only."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.simulator.video import write_simulation
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import RESULT_FILES
from phacobox.util import files
from phacobox.video.reader import VideoReader


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Two recordings with the same name and duration."""
    paths = [tmp_path_factory.mktemp("clip") / "case.mp4" for _ in range(2)]
    for seed, path in enumerate(paths):
        write_simulation(path, Scenario(seed, duration_s=2), EyeRenderer(seed, (320, 180)), fps=4)
    return paths


@pytest.fixture
def output(clips, tmp_path, run_cli):
    assert run_cli("analyze", clips[0], "--out", tmp_path / "out", "--overlay")[0] == 0
    return tmp_path / "out"


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_results_of_another_recording_are_not_replaced(clips, output, run_cli, tmp_path):
    before = read_files(output)
    status, _, error = run_cli("analyze", clips[1], "--out", output)
    assert status == 2 and "another recording" in error and read_files(output) == before
    copy = shutil.copy(clips[0], tmp_path / "renamed.mp4")
    assert run_cli("analyze", copy, "--out", output)[0] == 0


@pytest.mark.parametrize(("duration_s", "expected_status"), [(2.0, 0), (3.0, 2)])
def test_results_without_a_fingerprint_are_matched_by_duration(
    clips, output, run_cli, duration_s, expected_status
):
    result = json.loads((output / "result.json").read_text()) | {"duration_s": duration_s}
    del result["fingerprint"]
    (output / "result.json").write_text(json.dumps(result))
    assert run_cli("analyze", clips[0], "--out", output)[0] == expected_status


def test_a_failed_write_keeps_all_earlier_files(clips, output, run_cli, monkeypatch):
    before, fsync_path = read_files(output), files.fsync_path
    for name in RESULT_FILES:

        def fail_on_one_file(path, name=name):
            if path.name.endswith(name):
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync_path(path)

        monkeypatch.setattr(files, "fsync_path", fail_on_one_file)
        status, _, error = run_cli("analyze", clips[0], "--out", output, "--surgeon", "B")
        assert status == 2 and f"{output / name}: No space left" in error
        assert read_files(output) == before


@pytest.mark.parametrize("options", [[], ["--overlay"]])
def test_a_file_size_limit_names_the_file(clips, output, options):
    before = read_files(output)
    command = [sys.executable, "-m", "phacobox", "analyze", clips[0], "--out", output, *options]
    process = subprocess.run(["prlimit", "--fsize=2000", *command], capture_output=True, text=True)
    name = "overlay.mp4" if options else "observations.npz"
    assert process.returncode == 2 and f"{output / name}: File too large" in process.stderr
    assert read_files(output) == before


def test_a_rerun_removes_only_its_own_temporary_files(clips, output, run_cli):
    for name in (".0123abcd.overlay.mp4", ".0123abcd..89abcdef.tracks.csv", ".0123abcd.notes"):
        (output / name).touch()
    with files.lock_directory(output):
        assert "another analysis" in run_cli("analyze", clips[0], "--out", output)[2]
    assert run_cli("analyze", clips[0], "--out", output)[0] == 0
    assert [file.name for file in output.glob(".*")] == [".0123abcd.notes"]


def test_run_script_picks_an_unused_directory(tmp_path):
    shutil.copy(Path(__file__).parents[2] / "run", tmp_path)
    for name, script in (("tools/setup", ""), (".venv/bin/phacobox", 'mkdir -p "$3"')):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    for video in ("a/case.mp4", "b/case.mp4", "c/case.mov"):
        subprocess.run(["./run", video], cwd=tmp_path, check=True)
    assert {x.name for x in tmp_path.glob("results/*")} == {"case", "case-2", "case-3"}


def test_patient_data_is_private_whatever_the_umask(clips, tmp_path, run_cli):
    previous = os.umask(0)
    try:
        run_cli("analyze", clips[0], "--out", tmp_path / "new/case", "--overlay")
        run_cli("compare", tmp_path / "new/case", "--out", tmp_path / "new/curves")
        run_cli("iol", "simulate", "--eyes=1", "--out", tmp_path / "new/eyes.csv")
    finally:
        assert os.umask(previous) == 0
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_stills_and_overlay_are_black_outside_the_eye_region(output):
    stills = Observations.load(output / "observations.npz").stills.values()
    images = [cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR) for jpeg in stills]
    images += [frame.to_rgb() for frame in VideoReader([output / "overlay.mp4"]).read_frames()]
    assert len(images) == 2 + 8
    for image in images:
        height, width, _ = image.shape
        assert np.percentile(image[height // 3 :, : width // 16], 90) < 8  # Outlines cross it.
        assert image[height // 3 : -height // 3, width // 3 : -width // 3].mean() > 40
