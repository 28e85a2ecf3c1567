import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from phacobox.errors import InputError
from phacobox.storage.annotations import CaseComment
from phacobox.storage.case import CASE_FILE, BufferSpan, Case
from phacobox.storage.index import INDEX_FILE
from phacobox.storage.job_queue import JOB_NAMES
from phacobox.storage.store import CaseCounts, CaseNotFoundError, Store


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "data")
    for number in range(3):
        store.add_case(Case(id=f"{number:012}", stored_at_s=number))
    with store.edit_annotations("000000000001") as annotations:
        annotations.patient = "Ada Patient"
    return store


def list_patients(store):
    return [row["patient"] for row in store.list_cases()]


@pytest.mark.parametrize("damage", ["deleted", "emptied", "overwritten", "pages", "newer"])
def test_corrupt_index_is_rebuilt_by_the_next_query(store, damage):
    file = store.data_directory / INDEX_FILE
    content = file.read_bytes()
    if damage == "deleted":
        file.unlink()
    elif damage == "newer":
        sqlite3.connect(file).execute("PRAGMA user_version = 999").connection.close()
    else:
        pages = content[:4096] + b"\xff" * (len(content) - 4096)
        file.write_bytes({"emptied": b"", "overwritten": b"x" * 9000, "pages": pages}[damage])
    assert list_patients(store) == ["", "Ada Patient", ""]
    assert store.query("PRAGMA integrity_check") == [{"integrity_check": "ok"}]


def test_index_uses_durable_pragmas(store):
    assert store.query("PRAGMA journal_mode") == [{"journal_mode": "wal"}]
    assert store.query("PRAGMA synchronous") == [{"synchronous": 2}]
    assert store.query("PRAGMA wal_autocheckpoint") == [{"wal_autocheckpoint": 0}]


def test_unindexed_change_is_indexed_at_the_next_start(store):
    Case(id="000000000002", duration_s=9).save(store.cases_directory / "000000000002" / CASE_FILE)
    assert 9 in [row["duration_s"] for row in Store(store.data_directory).list_cases()]


def test_index_of_an_earlier_schema_is_rebuilt(store):
    expected = store.list_cases()
    with closing(sqlite3.connect(store.data_directory / INDEX_FILE)) as connection:
        connection.executescript("DROP TABLE case_counts; PRAGMA user_version = 3")
    assert store.list_cases() == expected and store.count_cases().cases == 3


def test_ready_jobs_follow_priority_and_dependencies(store):
    cases = {
        "reanalysis": Case(todo=["reanalyse"]),
        "import": Case(origin="import", todo=["video", "analyse"]),
        "capture": Case(stored_at_s=9, todo=["analyse", "second_look"]),
        "ended": Case(stored_at_s=10, todo=["gather", "video", "erase"]),
        "failed": Case(stored_at_s=11, todo=["gather", "video", "erase"], failures={"gather": 3}),
    }
    names = {case.id: name for name, case in cases.items()}
    for case in cases.values():
        store.add_case(case)
    assert [(names[case.id], job) for case, job in store.find_ready_jobs(JOB_NAMES)] == [
        ("ended", "gather"),
        ("failed", "video"),
        ("capture", "analyse"),
        ("import", "video"),
        ("reanalysis", "reanalyse"),
    ]
    assert store.count_cases() == CaseCounts(cases=8, damaged_cases=0, failed_cases=1, queued=3)
    store.reset_failed_jobs()
    assert store.count_cases().failed_cases == 0


def test_damaged_directory_is_reported_and_left_unchanged(store, run_cli):
    file = store.cases_directory / "000000000000" / CASE_FILE
    file.write_text("{")
    status, out, error = run_cli("store", "rebuild", "--data", store.data_directory)
    assert status == 2 and "2 cases" in out and "000000000000" in error and file.read_text() == "{"


def test_copied_directory_or_invalid_result_affects_no_other_row(store):
    with store.edit_annotations("000000000001") as annotations:
        annotations.surgeon = "Trainee"
    shutil.copytree(store.cases_directory / "000000000001", store.cases_directory / "00000000000c")
    (store.cases_directory / "000000000001" / "result.json").write_text('{"format": 1, "flags": 3}')
    store.index.rebuild()
    assert (
        list_patients(store) == ["", "Ada Patient", ""] and not store.list_cases()[1]["has_report"]
    )
    assert store.query("SELECT id FROM cases WHERE kind = 'damaged'") == [{"id": "00000000000c"}]


def test_fields_of_a_later_release_are_kept_and_a_later_format_is_refused(store):
    file = store.cases_directory / "000000000000" / CASE_FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | {"theatre": 4}))
    with store.edit_case("000000000000") as case:
        case.duration_s = 1
    assert json.loads(file.read_text())["theatre"] == 4
    file.write_text('{"format": 2}')
    with pytest.raises(InputError, match="newer"):
        store.get_case_directory("000000000000").load_case()


def test_deleting_leaves_no_trace_in_any_file(store, run_cli):
    assert run_cli("store", "delete", "000000000001", "--data", store.data_directory)[0] == 0
    assert list_patients(store) == ["", ""]
    assert not [
        f for f in store.data_directory.rglob("*") if f.is_file() and b"Ada" in f.read_bytes()
    ]


def test_one_wrong_id_deletes_nothing(store, run_cli):
    assert (
        run_cli("store", "delete", "000000000001", "nonsense", "--data", store.data_directory)[0]
        == 2
    )
    assert len(store.list_cases()) == 3


def test_a_running_case_cannot_be_deleted(store):
    store.add_case(case := Case(span=BufferSpan(run="a" * 12, start_s=0)))
    with pytest.raises(InputError, match="still being recorded"):
        store.delete_case(case.id)


@pytest.mark.parametrize("case_id", ["..", "", "000000000001/", "00000000000f", "000000000001\n"])
def test_an_id_is_never_a_path(store, case_id):
    with pytest.raises(CaseNotFoundError):
        store.get_case_directory(case_id)


def test_concurrent_edits_are_all_kept(store):
    def add_comment(number):
        with Store(store.data_directory).edit_annotations("000000000000") as annotations:
            annotations.comments.append(CaseComment(start_s=number, end_s=number, text="x"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_comment, range(12)))
    assert len(store.get_case_directory("000000000000").load_annotations().comments) == 12


def test_cases_rejects_a_directory_that_is_not_a_store(tmp_path, run_cli):
    assert run_cli("cases", "--data", tmp_path, "--json")[:2] == (0, "[]\n")
    status, _, error = run_cli("cases", "--data", tmp_path / "typo")
    assert status == 2 and "typo" in error and not (tmp_path / "typo").exists()
