"""Which stored cases are queued for flag verification."""

import pytest
from tests.flag_fixtures import (
    add_colour_vision,
    make_answer_json,
    run_vlm_server,
    write_complicated_case,
)

from phacobox.cases import vlm_monitor
from phacobox.cases.importer import import_recording
from phacobox.cases.job_handlers import JobRunner
from phacobox.cases.reports import refresh_report
from phacobox.config.loader import load_config, save_config
from phacobox.config.schema import Config
from phacobox.service.diagnostics import find_problems
from phacobox.service.ipc.messages import Status, StorageStatus
from phacobox.storage.store import Store


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "unit")
    save_config(store.data_directory, {"second_look": {"models": tmp_path / "models"}})
    return store


@pytest.fixture
def case(store, tmp_path):
    video = write_complicated_case(tmp_path / "case.mp4")
    return store.get_case_directory(import_recording(store, [video]))


def run_jobs(store, case):
    JobRunner(store, load_config(store.data_directory).config).run_pending_jobs(case.id)


def test_missed_flags_are_verified_when_the_server_recovers(store, case, monkeypatch):
    monitor = vlm_monitor.VlmMonitor(store)
    with run_vlm_server(add_colour_vision(lambda *_: make_answer_json("yes"))) as server:
        server.status = 500
        save_config(store.data_directory, {"second_look": {"vlm_url": server.url}})
        run_jobs(store, case)
        assert [monitor.probe_if_due(), monitor.probe_if_due()] == [True, False]
        assert "status 500" in monitor.error and not case.load_case().todo
        status = Status(storage=StorageStatus(vlm_error=monitor.error))
        assert "vlm" in [problem.code for problem in find_problems(status, Config(), [])]

        server.status = 200
        monkeypatch.setattr(vlm_monitor, "RETRY_INTERVAL_S", 0)
        assert monitor.probe_if_due() and not monitor.error
        run_jobs(store, case)
        assert [flag["vlm"]["verdict"] for flag in case.load_result()["flags"]] == ["yes"] * 3
        assert vlm_monitor.VlmMonitor(store).probe_if_due() and not case.load_case().todo


def test_whole_case_queues_a_case_without_pending_flags_once(store, case):
    run_jobs(store, case)
    save_config(store.data_directory, {"second_look": {"whole_case": True}})
    for expected in (["second_look"], []):
        refresh_report(store, case.id)
        assert case.load_case().todo == expected
        run_jobs(store, case)
