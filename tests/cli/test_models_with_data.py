"""`models check --data`: a unit's models are read-only, and its settings name the server."""

import os
import subprocess
import sys

import pytest
from tests.cli.test_models import answer_correctly
from tests.flag_fixtures import (
    add_colour_vision,
    make_answer_json,
    mark_qualified,
    run_vlm_server,
    write_complicated_case,
    write_reviewed_cases,
)

from phacobox.analysis.verification.qualification import load_qualified_kinds
from phacobox.cases.importer import import_recording
from phacobox.cases.job_handlers import JobRunner
from phacobox.config.loader import CONFIG_FILE, load_config, save_config
from phacobox.storage.store import Store
from phacobox.surgery.complications.kinds import RUPTURE
from phacobox.vision.vlm_client import VlmClient


@pytest.fixture
def server():
    with run_vlm_server(add_colour_vision(answer_correctly)) as server:
        yield server


@pytest.fixture
def store(tmp_path, server):
    store = Store(tmp_path / "unit")
    settings = {"models": tmp_path / "models", "vlm_url": server.url, "vlm_api_key": "the unit's"}
    save_config(store.data_directory, {"second_look": settings})
    return store


def run_models_check(store):
    """Use a subprocess, because the command lowers its priority permanently."""
    command = [sys.executable, "-m", "phacobox", "models", "check", "--data", store.data_directory]
    return subprocess.run(command, capture_output=True, text=True)


def test_qualification_is_stored_in_the_data_directory(store, server, tmp_path):
    for present in (True, False):
        write_reviewed_cases(store.cases_directory, RUPTURE, present)
    process = run_models_check(store)
    assert process.returncode == 0, process
    assert {headers["Authorization"] for headers, _ in server.requests} == {"Bearer the unit's"}
    assert not (tmp_path / "models").exists()

    case_id = import_recording(store, [write_complicated_case(tmp_path / "case.mp4")])
    JobRunner(store, load_config(store.data_directory).config).run_pending_jobs(case_id)
    result = store.get_case_directory(case_id).load_result()
    assert [flag["verdict"] for flag in result["flags"]] == [
        "unverified",
        "confirmed",
        "unverified",
    ]


def test_local_failure_overrides_an_imported_qualification(store, server, tmp_path):
    models = tmp_path / "models"
    write_reviewed_cases(store.cases_directory, RUPTURE, present=True)
    server.answer = add_colour_vision(
        lambda prompt, jpeg: (
            answer_correctly(prompt, jpeg) if len(jpeg) > 2000 else make_answer_json("no")
        )
    )
    mark_qualified(models, server)
    with VlmClient.from_server(server.url, "", "", 120) as vlm:
        assert RUPTURE in load_qualified_kinds(vlm.identity, models, store.site_directory)
        process = run_models_check(store)
        assert process.returncode == 1 and "reviewed  found 0 of 10" in process.stdout
        assert RUPTURE not in load_qualified_kinds(vlm.identity, models, store.site_directory)


def test_model_options_bad_settings_and_a_running_case_are_rejected(
    store, server, run_cli, monkeypatch
):
    def run_rejected(*options):
        status, _, err = run_cli("models", "check", "--data", *options)
        assert status == 2 and not server.paths
        return err

    assert "give no others" in run_rejected(store.data_directory, "--vlm-url", server.url)
    assert "not a Phacobox data directory" in run_rejected(store.data_directory / "absent")
    monkeypatch.setattr("phacobox.cli.models.may_have_active_case", lambda _: True)
    assert "between cases" in run_rejected(store.data_directory)
    (store.data_directory / CONFIG_FILE).write_text("[second_look]\nsam = 'huge'\n")
    assert "second_look.sam" in run_rejected(store.data_directory)


def test_read_only_models_are_rejected_before_any_query(server, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, _: path != tmp_path)  # root may write anywhere
    status, _, err = run_cli("models", "check", "--models", tmp_path, "--vlm-url", server.url)
    assert status == 2 and "use --data" in err and not server.requests
