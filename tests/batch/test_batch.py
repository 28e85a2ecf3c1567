import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from tests.flag_fixtures import write_complicated_case

from phacobox.batch import state, worker_process
from phacobox.batch.result_store import BatchResultStore
from phacobox.cases import job_handlers
from phacobox.cases.reports import refresh_report
from phacobox.config.loader import save_config
from phacobox.config.schema import Config
from phacobox.storage.disk_space import compute_min_free_bytes
from phacobox.storage.store import Store
from phacobox.vision.segmenter import compute_model_name


@pytest.fixture
def forbid_analysis(monkeypatch):
    def forbid():
        monkeypatch.setattr(
            worker_process.AnalysisProcess, "run_task", lambda *_: pytest.fail("analysed again")
        )

    return forbid


def test_bad_files_fail_alone_and_each_has_a_row(archive, run_cli):
    archive.add_clip("2019/case 10.MP4")
    archive.add_clip("2019/case 2.mp4", clip=1)
    archive.add_clip("=copy.mov")
    archive.add_clip(os.fsdecode(b"M\xfcller.mp4"), clip=1)
    for ignored in ("2019/._case 2.mp4", "@eaDir/preview.mp4", ".trash/old.mp4", "notes.txt"):
        archive.add_clip(ignored)
    (archive.root / "empty.avi").touch()
    (archive.root / "cut.mp4").write_bytes(archive.clips[0].read_bytes()[:100])
    (archive.root / "lost.mp4").symlink_to(archive.root / "nowhere")
    (archive.root / "2019" / "loop").symlink_to(archive.root)

    status, out, err = run_cli(*archive.build_command(jobs=()))

    rows = archive.read_summary()
    assert status == 1 and "Done: 4. Failed: 3." in out and "empty.avi: the file is empty" in err
    assert [name for name, row in rows.items() if row["status"] == "done"] == [
        *("'=copy.mov", "M\\xfcller.mp4", "2019/case 2.mp4", "2019/case 10.MP4")
    ]
    assert rows["empty.avi"]["problem"] == "the file is empty"
    assert rows["empty.avi"]["iris_prolapse"] == ""  # Not "no_flag".
    assert rows["2019/case 10.MP4"]["copy_of"] == "'=copy.mov"
    row, result = rows["2019/case 2.mp4"], archive.out / "2019/case 2.mp4/result.json"
    assert (row["frames_analysed"], row["simulated"], row["date"]) == ("20", "yes", "")
    assert row["model"] == json.loads(result.read_text())["model"] == compute_model_name(None)
    assert not (archive.out / ".scratch").exists()


def test_results_equal_those_of_analyze(archive, run_cli, tmp_path):
    parts = [archive.add_clip("one/part 2.mp4"), archive.add_clip("one/part 10.mp4", clip=1)]
    assert run_cli(*archive.build_command("--by-folder"))[0] == 0
    assert (
        run_cli("analyze", *parts, "--out", tmp_path / "alone", "--sam", "off", "--vlm", "off")[0]
        == 0
    )
    for name in ("result.json", "tracks.csv"):
        assert (archive.out / "one" / name).read_text() == (tmp_path / "alone" / name).read_text()
    assert "To analyse: 0" in run_cli(*archive.build_command())[2]  # it remembers --by-folder


def test_flags_are_verified_and_imported(archive, run_cli, tmp_path, monkeypatch):
    archive.root.mkdir()
    write_complicated_case(archive.root / "1.mp4")
    store = Store(tmp_path / "unit")
    monkeypatch.setattr(Store, "get_free_bytes", lambda self: 10**12)
    assert run_cli(*archive.build_command("--into", store.data_directory))[0] == 0
    result = json.loads((archive.out / "1.mp4/result.json").read_text())
    assert result["flags"] and not result["second_look"]["flags_waiting"]
    assert archive.read_summary()["1.mp4"][result["flags"][0]["kind"]] == "unverified"
    refresh_report(store, case_id := store.list_cases()[0]["id"])
    assert store.get_case_directory(case_id).load_result()["flags"] == result["flags"]
    assert not {"analyse", "second_look"} & {*store.get_case_directory(case_id).load_case().todo}


def test_only_what_changed_is_analysed_again(archive, run_cli, forbid_analysis, monkeypatch):
    for name in ("same", "copied", "replaced", "damaged", "removed"):
        archive.add_clip(f"{name}.mp4")
    (table := archive.root / "list.csv").write_text("file,surgeon\nreplaced,A\ndamaged,B\n")
    run_cli(*archive.build_command("--details", table))
    before = archive.read_result_mtimes()
    archive.add_clip("copied.mp4")
    archive.add_clip("replaced.mp4", clip=1)
    (archive.out / "damaged.mp4/result.json").write_text("{")
    (archive.root / "removed.mp4").unlink()

    assert run_cli(*archive.build_command())[0] == 0

    after = archive.read_result_mtimes()
    assert after.pop("replaced.mp4~1") == before["replaced.mp4"]
    moved = archive.read_summary()["replaced.mp4~1"]
    assert (moved["status"], moved["surgeon"]) == ("recording_gone", "A")
    reanalysed = {name for name, mtime in after.items() if mtime != before[name]}
    assert reanalysed == {"replaced.mp4", "damaged.mp4"}
    assert [archive.read_summary()[name]["surgeon"] for name in sorted(reanalysed)] == ["B", ""]
    assert archive.read_statuses()["removed.mp4"] == "recording_gone"
    assert "made without --by-folder" in run_cli(*archive.build_command("--by-folder"))[2]

    forbid_analysis()
    monkeypatch.setattr("phacobox.cli.batch.compute_model_name", lambda model: "a newer model")
    assert "Kept from another model: 4" in run_cli(*archive.build_command())[2]
    with pytest.raises(pytest.fail.Exception):
        run_cli(*archive.build_command("--reanalyse"))
    assert (
        archive.read_statuses()["same.mp4"] == "waiting" and len(archive.read_result_mtimes()) == 6
    )


def test_a_killed_batch_resumes(archive, run_cli, wait_until):
    names = [archive.add_clip(f"{number}.mp4").name for number in range(4)]
    with subprocess.Popen(
        [sys.executable, "-m", "phacobox", *map(str, archive.build_command())]
    ) as batch:
        wait_until(lambda: any(archive.out.glob("*/receipt.json")))
        children = psutil.Process(batch.pid).children()
        batch.kill()
    finished = {
        x.parent.name: archive.read_result_mtimes()[x.parent.name]
        for x in archive.out.glob("*/receipt.json")
    }
    assert children and len(finished) < len(names)
    wait_until(lambda: not any(map(is_alive, children)))

    assert run_cli(*archive.build_command())[0] == 0

    assert archive.read_statuses() == dict.fromkeys(names, "done")
    assert finished.items() <= archive.read_result_mtimes().items()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("signal_number", "message"), [(signal.SIGKILL, "crashed"), (signal.SIGSTOP, "stalled")]
)
def test_a_crash_or_a_hang_fails_one_recording(
    archive, run_cli, monkeypatch, signal_number, message
):
    archive.add_clip("1.mp4"), archive.add_clip("2.mp4")
    start_child, first = worker_process.ChildProcess, threading.Lock()

    def start_and_signal_first(target):
        child, is_first = start_child(target), first.acquire(blocking=False)
        monkeypatch.setattr(worker_process, "STALL_TIMEOUT_S", 1 if is_first else 600)
        if is_first:
            child.process.send_signal(signal_number)
        return child

    monkeypatch.setattr(worker_process, "ChildProcess", start_and_signal_first)
    assert run_cli(*archive.build_command())[0] == 1
    assert archive.read_statuses() == {"1.mp4": "failed", "2.mp4": "done"}
    assert message in archive.read_summary()["1.mp4"]["problem"]


def test_a_file_that_is_still_being_copied_gets_no_result(archive, run_cli, monkeypatch):
    file, record_outcome = archive.add_clip("1.mp4"), state.BatchState.record_outcome

    def append_then_record(self, outcome):
        file.write_bytes(file.read_bytes() + b"more")
        record_outcome(self, outcome)

    monkeypatch.setattr(state.BatchState, "record_outcome", append_then_record)
    assert "still being copied" in run_cli(*archive.build_command())[2]
    assert not archive.read_result_mtimes()


def test_details_and_import_need_no_new_analysis(
    archive, run_cli, tmp_path, forbid_analysis, monkeypatch
):
    archive.add_clip("a/1.mp4"), archive.add_clip("a/2.mp4", clip=1), archive.add_clip("b/copy.mp4")
    run_cli(*archive.build_command())
    forbid_analysis()
    monkeypatch.setattr(
        job_handlers.JobRunner, "_load_segmenter", lambda *_: pytest.fail("analysed again")
    )
    (table := tmp_path / "list.csv").write_text(
        "File;Surgeon;Date;Patient\nA\\1;Trainee;31.03.2021;007\n"
    )
    assert "without a row: 2" in run_cli(*archive.build_command("--details", table))[2]
    store = Store(tmp_path / "unit")

    monkeypatch.setattr(Store, "get_free_bytes", lambda self: 1000)
    status, _, err = run_cli(*archive.build_command("--into", store.data_directory))
    assert status == 2 and "reserved for new cases" in err and not store.list_cases()
    monkeypatch.setattr(Store, "get_free_bytes", lambda self: 10**12)
    status, out, _ = run_cli(*archive.build_command("--into", store.data_directory))

    assert status == 0 and "Imported: 2. Imported earlier: 1." in out
    assert archive.read_summary()["a/1.mp4"]["surgeon"] == "Trainee"  # kept without --details
    dated, undated = store.list_cases()
    assert (dated["surgeon"], dated["patient"], undated["started_at"]) == ("Trainee", "007", None)
    job_handlers.JobRunner(store, Config()).run_pending_jobs(dated["id"])
    stored, kept = (
        store.get_case_directory(dated["id"]),
        json.loads((archive.out / "a/1.mp4/result.json").read_text()),
    )
    assert stored.find_video() and kept["date"] == "2021-03-31"
    for key in ("date", "surgeon", "metrics", "steps", "frames_analysed"):
        assert stored.load_result()[key] == kept[key]

    table.write_text("file,patient\na/1.mp4,008\n")
    err = run_cli(*archive.build_command("--details", table, "--into", store.data_directory))[2]
    assert (
        "a/1.mp4: the unit has another patient" in err
        and stored.load_annotations().patient == "007"
    )
    row = archive.read_summary()["a/1.mp4"]
    assert (row["surgeon"], row["imported_as"]) == ("Trainee", dated["id"])

    table.write_text("file,surgeon,date,eye\n2,Fellow,2022-05-04,Left\n")
    _, _, err = run_cli(*archive.build_command("--details", table, "--into", store.data_directory))
    assert "2.mp4: the unit" not in err
    row = store.list_cases()[1]
    assert (row["surgeon"], row["eye"], row["started_at"][:10]) == ("Fellow", "OS", "2022-05-04")

    status, out, err = run_cli("compare", archive.out, "--out", tmp_path / "curves")
    assert "Compared 2 cases" in out and "copies of another recording: 1" in err

    store.delete_case(dated["id"])
    assert "Imported: 0." in run_cli(*archive.build_command("--into", store.data_directory))[1]
    assert [row["id"] for row in store.list_cases()] == [undated["id"]]


def test_import_keeps_order_and_never_triggers_retention(archive, run_cli, tmp_path, monkeypatch):
    archive.add_clip("case 10.mp4"), archive.add_clip("case 2.mp4", clip=1)
    assert run_cli(*archive.build_command("--into", tmp_path / "new"))[0] == 0
    ids = [row["imported_as"] for row in archive.read_summary().values()]
    rows = Store(tmp_path / "new").list_cases()
    assert [row["id"] for row in rows] == ids and rows[0]["stored_at_s"] < rows[1]["stored_at_s"]

    store = Store(tmp_path / "full")
    settings = save_config(store.data_directory, {"retention": {"rule": "by_space"}}).recording
    retention_threshold = compute_min_free_bytes(shutil.disk_usage(tmp_path).total, None, settings)
    monkeypatch.setattr(Store, "get_free_bytes", lambda self: retention_threshold)
    assert (
        run_cli(*archive.build_command("--into", store.data_directory))[0] == 2
        and not store.list_cases()
    )


def test_invalid_arguments_are_rejected(archive, run_cli, tmp_path):
    def run_rejected(*arguments):
        status, _, err = run_cli(*arguments)
        assert status == 2
        return err

    assert "No such file" in run_rejected(*archive.build_command())
    archive.root.mkdir()
    assert "no videos here" in run_rejected(*archive.build_command())
    video = archive.add_clip("1.mp4")
    assert "contains the archive" in run_rejected("batch", archive.root, "--out", archive.root)
    assert "neither a Phacobox data directory" in run_rejected(
        *archive.build_command("--into", tmp_path)
    )
    assert "another name" in run_rejected(
        *archive.build_command("--details", archive.out / "summary.csv")
    )
    assert "--jobs must be" in run_rejected(*archive.build_command("--jobs", 0))
    assert "not a model directory" in run_rejected(*archive.build_command("--model", tmp_path))
    shutil.copy(video, tmp_path / "model.int8.onnx")
    assert "cannot load this model" in run_rejected(*archive.build_command("--model", tmp_path))
    with BatchResultStore(archive.out).lock_output(by_folder=False):
        assert "another batch" in run_rejected(*archive.build_command())
