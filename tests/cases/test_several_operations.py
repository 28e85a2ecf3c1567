"""A file with two operations."""

import io
import json
from contextlib import redirect_stderr

import pytest
from tests.storage.fixtures import interrupt_each_write, run_jobs
from tools.soak.service_process import decode_frame_times
from tools.soak.videos import SimulatedPatient, write_scenes

from phacobox.cases.editing import merge_cases, split_operations
from phacobox.cases.importer import import_recording
from phacobox.cases.job_handlers import JobRunner
from phacobox.cli import main
from phacobox.config.schema import Config
from phacobox.storage.store import Store


@pytest.fixture(scope="module")
def analysed_file(tmp_path_factory):
    """The video, the results of `analyze`, and what that printed."""
    directory = tmp_path_factory.mktemp("two-operations")
    scenes = [SimulatedPatient(1, 8), 4, SimulatedPatient(2, 8)]
    video = write_scenes(directory / "list.mp4", scenes)
    with redirect_stderr(io.StringIO()) as stream:
        assert main(["analyze", str(video), "--out", str(directory / "results")]) == 0
    return video, directory / "results", stream.getvalue()


def test_analyze_says_so_and_gives_no_pooled_figures(analysed_file):
    _, results, printed = analysed_file
    result = json.loads((results / "result.json").read_text())
    assert "Another operation begins at 0:09" in printed
    assert "more than one operation" in (results / "report.html").read_text()
    assert result["eye_seen"] and not (result["metrics"] or result["steps"])
    (row,) = result["step_metrics"]
    assert {name for name, value in row.items() if value is not None} == {"step", "duration_s"}


def test_batch_says_so(analysed_file, tmp_path, run_cli):
    status, _, error = run_cli("batch", analysed_file[0].parent, "--out", tmp_path)
    assert status == 0 and "list.mp4: This recording has more than one operation" in error
    assert "more than one operation" in (tmp_path / "summary.csv").read_text("utf-8-sig")


@pytest.mark.parametrize("has_results", [False, True])
def test_import_is_cut_into_cases(analysed_file, tmp_path, run_cli, has_results):
    video, results, _ = analysed_file
    command = "store", "import", video, "--data", tmp_path, "--surgeon", "S", "--patient", "P"
    status, out, _ = run_cli(*command, *["--results", results] * has_results)
    rows = (store := Store(tmp_path)).list_cases()
    assert status == 0 and out.split() == [row["id"] for row in rows]
    assert [(row["surgeon"], row["patient"]) for row in rows] == [("S", "P"), ("S", "")]
    assert all(row["doubtful"] and row["state"] == "ready" for row in rows)
    cases = [store.get_case_directory(row["id"]) for row in rows]
    assert sum(len(decode_frame_times(case.find_video())) for case in cases) == 100
    assert 8 <= rows[0]["duration_s"] <= 12
    assert all(case.load_result()["step_metrics"] for case in cases)
    assert run_cli(*command)[0] == 2
    if has_results:  # A person's merge is final.
        (merged,) = run_jobs(store, merge_cases(store, *out.split()))
        assert len(store.list_cases()) == 1 and merged.load_result()["step_metrics"]


def test_killed_cut_happens_entirely_or_not_at_all(analysed_file, tmp_path):
    video, results, _ = analysed_file
    store = Store(root := tmp_path / "data")
    case_id = import_recording(store, [video], results=results)
    JobRunner(store, Config()).run_job(case_id, "video")
    for _ in interrupt_each_write(root, lambda: split_operations(Store(root), case_id), "kill"):
        store.recover_transactions()
        rows = Store(root).list_cases()
        assert rows[0]["id"] == case_id and "analyse" in rows[0]["todo"]
        assert sum(row["duration_s"] for row in rows) == pytest.approx(20, abs=0.3)
