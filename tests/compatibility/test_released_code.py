"""Runs the released commit beside this one, as happens during an upgrade or after a rollback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tests.storage.fixtures import PASSPHRASE, analysed_fixture, run_jobs  # noqa: F401
from tools.soak.service_process import ServiceProcess
from tools.soak.videos import SimulatedPatient, write_scenes

from phacobox.admin.accounts import AccountStore, hash_password
from phacobox.admin.audit_log import AuditLog
from phacobox.backup.create import create_backup
from phacobox.box.health_probes import may_have_active_case
from phacobox.cases.editing import split_case
from phacobox.storage.annotations import StepAnnotation

RELEASED_COMMIT = "88942aa"
PROJECT_DIRECTORY = Path(__file__).parents[2]

LIST_OPTIONS = """
import json
from phacobox.cli.arguments import build_parser

def list_options(parser, prefix):
    for action in parser._actions:
        yield from (f"{prefix} {option}" for option in action.option_strings)
        for choice in action.choices or ():
            yield f"{prefix} {action.option_strings} {choice}"
            if isinstance(action.choices, dict) and hasattr(action.choices[choice], "_actions"):
                yield from list_options(action.choices[choice], f"{prefix} {choice}")

print(json.dumps(list(list_options(build_parser(), "phacobox"))))
"""
DOCUMENTED_NAMES = """
from phacobox.analysis.results import write_results
from phacobox.iol import Biometry, load_model, predict_eye
from phacobox.service.link import Link
from phacobox.surgery.findings import find
from phacobox.surgery.observations import Observations
from phacobox.tables import read_table

Link.status, Link.preview, Link.command, Observations.load
"""
OPEN_STORE_AND_BACKUP = r"""
import re, sys
from pathlib import Path
from phacobox.store.restoring import restore
from phacobox.store.store import Store
from phacobox.web.app import create_app

data, backup, restored, password, *case_ids = sys.argv[1:]
client = create_app(Path(data)).test_client()
token = re.search(r'name="csrf_token" value="(.+?)"', client.get("/login").text)[1]
client.post("/login", data={"username": "Teacher", "password": password, "csrf_token": token})
urls = [f"/cases/{id}{suffix}" for id in case_ids for suffix in ("", "/report")]
for url in ["/cases", "/progress", "/settings/audit", *urls]:
    assert client.get(url).status_code == 200, url
restore(store := Store(Path(restored)), Path(backup), password)
print(*sorted(row["id"] for row in store.query("SELECT id FROM cases WHERE kind = 'case'")))
"""


@pytest.fixture(scope="module")
def released_environment(tmp_path_factory):
    """Environment variables under which Python imports the released commit."""
    directory = tmp_path_factory.mktemp("released")
    command = ["git", "archive", "-o", directory / "code.tar", RELEASED_COMMIT]
    if subprocess.run([*command, "appliance", "models"], cwd=PROJECT_DIRECTORY).returncode:
        pytest.skip(f"commit {RELEASED_COMMIT} is not in this clone")
    shutil.unpack_archive(directory / "code.tar", directory)
    return {"PYTHONPATH": f"{directory / 'appliance'}:{directory / 'models'}"}


def run_python(*arguments, environment=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | (environment or {}), text=True)


def list_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if isinstance(value, dict):
        return {prefix}.union(*(list_key_paths(value[key], f"{prefix}/{key}") for key in value))
    return {prefix}


def test_released_commands_and_options_exist(released_environment):
    released = json.loads(run_python("-c", LIST_OPTIONS, environment=released_environment))
    assert len(released) > 150
    assert set(released) <= set(json.loads(run_python("-c", LIST_OPTIONS)))


def test_documented_python_names_exist():
    assert run_python("-c", DOCUMENTED_NAMES) == ""


def test_installer_steps_exist():
    usage = run_python("-m", "phacobox.box", "--help")
    assert all(step in usage for step in ("wait-for-no-case", "wait-for-health", "status"))


@pytest.mark.parametrize("service_release", ["released", "current"])
def test_status_during_a_case_is_read_across_releases(
    tmp_path, released_environment, service_release
):
    video = write_scenes(tmp_path / "case.mp4", [SimulatedPatient(1, 150)], fps=1)
    data_directory = tmp_path / "data"
    environment = released_environment if service_release == "released" else {}
    with ServiceProcess(data_directory, video, environment=environment) as service:
        service.wait_until(lambda: service.get_status().live.eye_in_view)
        service.link.command("start")
        case_id = service.wait_until(lambda: service.get_status().live.case_id)
        assert service.get_status().patient_present and may_have_active_case(data_directory)
        command = "-m", "phacobox", "live", "--data", data_directory, "--json"
        released_status = json.loads(run_python(*command, environment=released_environment))
        assert released_status["live"]["case_id"] == case_id
        assert set(released_status["restarts"]) <= set(
            service.link.send_request("status")["restarts"]
        )
        for section in ("capture", "live", "storage"):
            assert set(released_status[section]) <= set(
                service.link.send_request("status")[section]
            )
    assert not may_have_active_case(data_directory)


def test_results_keep_released_fields_and_open_after_a_rollback(
    tmp_path, released_environment, run_cli
):
    video = write_scenes(tmp_path / "case.mp4", [SimulatedPatient(1, 12)], fps=5)
    options = "--surgeon", "Trainee", "--date", "2026-03-02", "--sam=off", "--vlm=off"
    released, current = tmp_path / "released" / "case", tmp_path / "current" / "case"
    command = "-m", "phacobox", "analyze", video, "--out", released, *options
    run_python(*command, environment=released_environment)
    assert run_cli("analyze", video, "--out", current, *options)[0] == 0

    assert all((current / file.name).exists() for file in released.iterdir())
    released_paths, current_paths = (
        list_key_paths(json.loads((directory / "result.json").read_text()))
        for directory in (released, current)
    )
    assert {path for path in released_paths if path.count("/") <= 2} <= current_paths
    released_header, current_header = (
        (directory / "tracks.csv").read_text().splitlines()[0] for directory in (released, current)
    )
    assert current_header.startswith(released_header)

    assert run_cli("compare", released.parent, "--out", tmp_path / "upgraded")[0] == 0
    command = "-m", "phacobox", "compare", current.parent, "--out", tmp_path / "rolled-back"
    run_python(*command, environment=released_environment)
    load = "import sys, pathlib, phacobox.surgery.observations as o; "
    load += "print(len(o.Observations.load(pathlib.Path(sys.argv[1])).frames))"
    observations = current / "observations.npz"
    assert run_python("-c", load, observations, environment=released_environment) == "60\n"


def test_store_and_backup_open_after_a_rollback(analysed, tmp_path, released_environment):
    store, case_id, _ = analysed
    with AccountStore(store).edit_accounts() as account_list:
        account_list.add_account("Teacher", "teacher").password = hash_password(PASSPHRASE)
    case_ids = sorted(split_case(store, case_id, 5.0))
    with store.edit_annotations(case_ids[0]) as annotations:
        annotations.steps = [StepAnnotation(step="phaco", start_s=1, end_s=3)]
    run_jobs(store, *case_ids)
    AuditLog(store).record_event("Teacher", "split", case_id)
    create_backup(store, tmp_path / "backup", PASSPHRASE)
    arguments = store.data_directory, tmp_path / "backup", tmp_path / "restored", PASSPHRASE
    command = "-c", OPEN_STORE_AND_BACKUP, *arguments, *case_ids
    assert run_python(*command, environment=released_environment).split() == case_ids
