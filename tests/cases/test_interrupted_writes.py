"""Each write of each operation fails in turn."""

import pytest
from tests.storage.fixtures import (  # noqa: F401
    analysed_fixture,
    interrupt_each_write,
    limit_file_size,
    read_files,
)

from phacobox.cases.editing import split_case
from phacobox.cases.importer import import_recording
from phacobox.cases.job_handlers import JobRunner
from phacobox.config.schema import Config
from phacobox.storage.annotations import CaseAnnotations
from phacobox.storage.store import Store

each_fault = pytest.mark.parametrize("fault", ["kill", "error"])


@each_fault
def test_interrupted_split_happens_entirely_or_not_at_all(analysed, fault):
    store, case_id, _ = analysed
    root = store.data_directory
    for _ in interrupt_each_write(root, lambda: split_case(Store(root), case_id, 5), fault):
        store.recover_transactions()
        assert [round(row["duration_s"]) for row in Store(root).list_cases()] in ([12], [5, 7])
        assert not list((root / "scratch").iterdir())


def test_killed_edit_is_indexed_by_recovery(analysed):
    store, case_id, _ = analysed

    def edit_case():
        with Store(store.data_directory).edit_annotations(case_id) as annotations:
            annotations.patient = "Ada"

    store.list_cases()
    for _ in interrupt_each_write(store.data_directory, edit_case, "kill"):
        store.recover_transactions()
        stored = store.get_case_directory(case_id).load_annotations()
        assert store.list_cases()[0]["patient"] == stored.patient


@each_fault
def test_rerun_finishes_an_interrupted_import(analysed, tmp_path, run_cli, monkeypatch, fault):
    _, case_id, video = analysed
    results, root = analysed[0].get_case_directory(case_id).path, tmp_path / "other"
    # Rendering the report would take most of the time, and has its own test of failed writes.
    monkeypatch.setattr("phacobox.cases.reports.write_case_report", lambda *_, **__: None)

    def import_video():
        store = Store(root)
        id = import_recording(store, [video], CaseAnnotations(patient="Ada"), results=results)
        JobRunner(store, Config()).run_pending_jobs(id)

    Store(root)
    for _ in interrupt_each_write(root, import_video, fault):
        status, _, error = run_cli("store", "import", video, "--data", root, "--results", results)
        (row,) = (store := Store(root)).list_cases()
        assert (status == 0 or "stored already" in error) and not row["busy"]
        directory = store.get_case_directory(row["id"])
        assert directory.find_video() and not list(directory.path.glob("part-*"))
        store.delete_case(row["id"])
        assert not read_files(root / "scratch") and not read_files(root / "cases")


@pytest.mark.parametrize("missing_bytes", [1, 20000])
def test_failed_write_during_import_names_the_destination(analysed, tmp_path, missing_bytes):
    video, store = analysed[2], Store(tmp_path / "other")
    max_bytes = video.stat().st_size - missing_bytes
    with pytest.raises(OSError, match="too large") as raised, limit_file_size(max_bytes):
        import_recording(store, [video])
    assert raised.value.filename.startswith(str(store.data_directory)) and not store.list_cases()


@pytest.mark.parametrize("missing_bytes", [1, 500, 20000])
def test_source_is_kept_if_the_video_cannot_be_written(analysed, tmp_path, missing_bytes):
    store, (_, case_id, video) = Store(tmp_path / "other"), analysed
    max_bytes = analysed[0].get_case_directory(case_id).find_video().stat().st_size - missing_bytes
    directory = store.get_case_directory(import_recording(store, [video]))
    with pytest.raises(OSError, match="too large") as raised, limit_file_size(max_bytes):
        JobRunner(store, Config()).run_job(directory.id, "video")
    assert str(store.data_directory) in raised.value.filename
    assert not directory.find_video() and (directory.path / "part-0").exists()
