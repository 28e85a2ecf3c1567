import csv
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.simulator.video import write_simulation
from phacobox.video.reader import VideoReader
from phacobox.vision import backends

SCENARIO, RENDERER = Scenario(seed=5, duration_s=3), EyeRenderer(seed=5)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    file = tmp_path_factory.mktemp("clip") / "clip.mp4"
    write_simulation(file, SCENARIO, RENDERER, fps=10)
    return file


def read_outputs(directory):
    with (directory / "tracks.csv").open() as table:
        return json.loads((directory / "result.json").read_bytes()), list(csv.DictReader(table))


def compute_errors_px(rows, scenario, renderer, landmark, transform=lambda point: point):
    rows = [row for row in rows if row["landmark"] == landmark]
    truths = [renderer.render(scenario.get_scene(float(row["time_s"]))).points for row in rows]
    return [
        np.linalg.norm(transform(truth[landmark]) - (float(row["x_px"]), float(row["y_px"])))
        for row, truth in zip(rows, truths, strict=True)
        if landmark in truth
    ]


def test_a_simulated_case_gives_its_known_tips(simulated_video, tmp_path, run_cli):
    status, out, _ = run_cli("analyze", simulated_video.file, "--out", tmp_path, "--overlay")
    result, rows = read_outputs(tmp_path)
    assert status == 0
    assert "report.html" in out
    assert (result["frames_analysed"], result["simulated"]) == (450, True)
    assert result["duration_s"] == pytest.approx(45, abs=0.11)
    assert result["model"].startswith("yolact-int8")
    assert result["backend"].startswith(backends.list_backends()[0])
    for landmark, frames, max_error_px in (("pupil", 445, 1.5), ("phaco", 85, 4)):
        errors_px = compute_errors_px(
            rows, simulated_video.script, simulated_video.painter, landmark
        )
        assert len(errors_px) > frames
        assert np.mean(errors_px) < max_error_px
    assert "simulated" in (tmp_path / "report.html").read_text().lower()
    overlay = VideoReader([tmp_path / "overlay.mp4"])
    assert overlay.simulated
    assert [f.time_s for f in overlay.read_frames()] == pytest.approx(
        np.arange(450) / 10, abs=0.001
    )


@pytest.mark.parametrize(
    ("filters", "transform"),
    [
        ("scale=3840:2160", lambda point: point * 6 + 2.5),
        ("crop=480:360,pad=854:480:187:60", lambda point: point + np.array([106, 60])),
        ("transpose=clock", lambda point: np.array([359 - point[1], point[0]])),
        ("split,hstack,scale=640:360,setsar=1", lambda point: point),
    ],
    ids=["4K", "4:3 in bars", "upright", "3D"],
)
def test_tracks_use_source_coordinates(clip, tmp_path, run_cli, filters, transform):
    encoded = tmp_path / "shown.mp4"
    encode = ["-vf", filters, "-frames:v", "8", "-preset", "ultrafast", encoded]
    subprocess.run(["ffmpeg", "-v", "error", "-i", clip, *encode], check=True)
    run_cli("analyze", encoded, "--out", tmp_path)
    errors_px = compute_errors_px(read_outputs(tmp_path)[1], SCENARIO, RENDERER, "pupil", transform)
    assert len(errors_px) == 8
    assert np.mean(errors_px) < next(VideoReader([encoded]).read_frames()).size[0] / 130


def test_parts_are_joined_and_truncation_is_reported(clip, tmp_path, run_cli):
    cut = tmp_path / "cut.mp4"
    cut.write_bytes(clip.read_bytes()[: clip.stat().st_size * 6 // 10])
    status, _, error = run_cli("analyze", clip, cut, "--out", tmp_path)
    result, rows = read_outputs(tmp_path)
    assert status == 0
    assert 3.5 < float(rows[-1]["time_s"]) < result["duration_s"] < 5.5
    assert "Part 2 of the video is cut short" in error
    assert "Part 2 of the video is cut short" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("source", ["smptehdbars", "color=black", "mandelbrot", "testsrc2"])
def test_a_video_without_an_eye_has_a_notice(tmp_path, run_cli, source):
    make = ["-f", "lavfi", "-i", source, "-t", "1", "-r", "10", tmp_path / "a.mp4"]
    subprocess.run(["ffmpeg", "-v", "error", *make], check=True)
    status, _, error = run_cli("analyze", tmp_path / "a.mp4", "--out", tmp_path)
    result, rows = read_outputs(tmp_path)
    assert (status, result["metrics"], result["steps"], rows) == (0, [], [], [])
    assert "no eye" in error.lower()
    assert "no eye" in (tmp_path / "report.html").read_text().lower()


def test_stale_overlay_is_removed(clip, tmp_path, run_cli):
    (tmp_path / "overlay.mp4").write_bytes(b"another patient")
    assert run_cli("analyze", clip, "--out", tmp_path)[0] == 0
    assert not (tmp_path / "overlay.mp4").exists()


def test_bad_input_exits_with_2_and_writes_nothing(clip, tmp_path, run_cli):
    (tmp_path / "empty.mp4").touch()
    status, _, error = run_cli("analyze", clip, tmp_path / "empty.mp4", "--out", tmp_path / "out")
    assert (status, (tmp_path / "out").exists()) == (2, False)
    assert "empty.mp4: the file is empty" in error
    status, _, error = run_cli("analyze", clip, "--out", tmp_path / "empty.mp4")
    assert status == 2
    assert "empty.mp4: cannot write results here" in error


@pytest.mark.parametrize("backend", backends.list_backends())
def test_analysis_makes_no_network_attempt(clip, tmp_path, backend):
    """Traces system calls, so native code and child processes are seen too."""
    home, log = tmp_path / "home", tmp_path / "calls.txt"
    home.mkdir()
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=%network,execve", "-o", log]
    analyze = ["-m", "phacobox", "analyze", clip, "--out", tmp_path / "out", "--backend", backend]
    # Only PATH is kept: CI=true or an opt-out variable would silence the libraries' telemetry.
    environment = {"PATH": os.environ["PATH"], "HOME": str(home)}
    subprocess.run([*trace, sys.executable, *analyze], env=environment, check=True)
    calls = log.read_text()
    assert "execve" in calls
    assert "AF_INET" not in calls
    assert "connect(" not in calls
    assert list(home.iterdir()) == []
