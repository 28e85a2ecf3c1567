"""Work is counted, not timed."""

from collections import Counter

from phacobox.cases.footage import collect_footage
from phacobox.cases.retention import apply_retention
from phacobox.cases.step_learning import update_unit_priors
from phacobox.config.schema import RetentionSettings
from phacobox.storage import index
from phacobox.storage.case import CASE_FILE, BufferSpan, Case
from phacobox.storage.job_queue import JOB_NAMES
from phacobox.storage.retention_clock import DAY_S
from phacobox.storage.store import Store

RUN = "a" * 12


def create_store(data_directory, case_count):
    """Old cases without video, and recent footage, all of one run."""
    store = Store(data_directory)
    store.segment_buffer.begin_run(RUN)
    common = {"started_at": "2026-03-02T12:00Z", "span": BufferSpan(run=RUN, start_s=0, end_s=1)}
    for _ in range(case_count):
        for fields in ({"video_removed": True}, {"kind": "footage", "stored_at_s": 999 * DAY_S}):
            case = Case(**common, **fields)
            (store.cases_directory / case.id).mkdir()
            (store.cases_directory / case.id / CASE_FILE).write_text(case.model_dump_json())
    return store


def run_idle_maintenance(store):
    store.recover_transactions()
    store.count_cases(), store.list_undated_case_ids(RUN), store.get_elapsed_s()
    list(store.find_ready_jobs(JOB_NAMES))
    collect_footage(store, RUN, 0)
    update_unit_priors(store)
    for rule in ("by_age", "by_space"):
        apply_retention(store, RetentionSettings(rule=rule), 1000 * DAY_S, 10**18)


def test_idle_work_does_not_depend_on_the_case_count(tmp_path, monkeypatch):
    stores, counts = [create_store(tmp_path / str(count), count) for count in (2, 100)], Counter()
    connect, compute_stamp = index._connect, index.compute_change_stamp

    def connect_and_count(file):
        database = connect(file)
        database.conn.set_progress_handler(lambda: counts.update(["instructions"]), 1)
        return database

    for store in stores:
        run_idle_maintenance(store)
    monkeypatch.setattr(index, "_connect", connect_and_count)
    monkeypatch.setattr(
        index, "compute_change_stamp", lambda path: counts.update(["stat"]) or compute_stamp(path)
    )
    totals = []
    for store in stores:
        counts.clear()
        run_idle_maintenance(store)
        totals.append(dict(counts))
    assert totals[0] == totals[1] and totals[0].keys() == {"instructions"}
