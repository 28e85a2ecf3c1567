import json
import subprocess
import zipfile
from pathlib import Path

import pytest
from tests.flag_fixtures import mark_qualified, run_vlm_server

from phacobox.admin import certificates
from phacobox.admin.accounts import AccountStore
from phacobox.analysis.verification.model_loader import write_manifest
from phacobox.box import host
from phacobox.box.doctor import reports, system_checks
from phacobox.box.doctor.result import CheckResult
from phacobox.box.doctor.runner import CHECKS, load_context
from phacobox.config.loader import save_config
from phacobox.service.ipc.messages import CaptureStatus
from phacobox.storage.case import Case


@pytest.fixture
def doctor(run_cli, tmp_path):
    def run(data, *only):
        options = ["--only", *only] if only else []
        status, out, _ = run_cli("doctor", "--data", data, "--out", tmp_path, "--json", *options)
        report = json.loads(out)
        verdicts = {name: check["verdict"] for name, check in report["checks"].items()}
        assert status == ("FAIL" in verdicts.values())
        assert all(c["fix"] for c in report["checks"].values() if c["verdict"] in "FAIL warning")
        return verdicts, report

    return run


def test_all_checks_run_without_changing_the_store(doctor, unit):
    unit.status.capture = CaptureStatus(signal="live", source="Dongle", size=(1920, 1080))
    verdicts, report = doctor(unit.data_directory)
    for name in ("service", "capture", "back-end", "simulated-case"):
        assert verdicts[name] == "pass", report["checks"][name]
    assert "A 1080p frame takes" in report["checks"]["speed"]["found"]
    assert "GB are free" in report["checks"]["disk"]["found"]
    assert unit.store.list_cases() == []
    record = Path(report["record"]).read_text()
    assert all(name in record for name in CHECKS)
    assert f"Outcome  {report['outcome']}" in record


def test_missing_data_directory_fails_and_is_not_created(doctor, tmp_path):
    verdicts, report = doctor(tmp_path / "absent", "service", "disk", "certificate", "encryption")
    assert [verdicts[name] for name in ("service", "disk", "certificate")] == ["FAIL"] * 3
    assert report["outcome"] == "not accepted"
    assert not (tmp_path / "absent").exists()


def test_nothing_heavy_runs_during_a_case(doctor, unit):
    unit.status.live.case_id = "a-case"
    verdicts, report = doctor(unit.data_directory, "service", "speed", "disk", "simulated-case")
    assert {verdicts[name] for name in ("speed", "disk", "simulated-case")} == {"not run"}
    assert report["outcome"] == "incomplete"


def test_colour_bars_are_a_failure_with_advice(doctor, unit):
    unit.status.capture = CaptureStatus(signal="colour_bars")
    verdicts, report = doctor(unit.data_directory, "capture")
    assert verdicts["capture"] == "FAIL"
    assert "HDMI cable" in report["checks"]["capture"]["fix"]


def test_damaged_models_are_named(doctor, unit, tmp_path):
    sam = tmp_path / "models/sam2.1-tiny"
    sam.mkdir(parents=True)
    (sam / "encoder.onnx").write_text("weights")
    write_manifest(sam, "somewhere")
    save_config(unit.data_directory, {"second_look": {"models": sam.parent, "vlm": "off"}})
    assert doctor(unit.data_directory, "models")[0]["models"] == "pass"
    (sam / "encoder.onnx").write_text("damaged")
    (sam / "model.int8.onnx").write_text("damaged")
    save_config(unit.data_directory, {"segmentation": {"model": sam}})
    verdicts, report = doctor(unit.data_directory, "models", "back-end")
    assert (verdicts["models"], verdicts["back-end"]) == ("FAIL", "FAIL")
    assert "encoder.onnx" in report["checks"]["models"]["found"]


def test_a_vlm_server_must_answer_and_have_passed_its_check(doctor, unit, tmp_path):
    def run_check():
        return doctor(unit.data_directory, "models")[1]["checks"]["models"]

    with run_vlm_server(None) as server:
        settings = {"models": tmp_path / "models", "sam": "off", "vlm_url": server.url}
        save_config(unit.data_directory, {"second_look": settings})
        assert f"models check --data {unit.data_directory}" in run_check()["fix"]
        mark_qualified(unit.store.site_directory, server)
        assert run_check()["verdict"] == "pass"
        server.status = 401
        refused = run_check()
    assert refused["verdict"] == "FAIL" and "check the key" in refused["found"]
    assert not server.requests


def test_a_vlm_whose_files_do_not_load_is_a_failure(doctor, unit, tmp_path):
    (directory := tmp_path / "models/own").mkdir(parents=True)
    for name in ("model.gguf", "mmproj.gguf"):
        (directory / name).write_text("not weights")
    save_config(unit.data_directory, {"second_look": {"models": directory.parent, "sam": "off"}})
    assert doctor(unit.data_directory, "models")[0]["models"] == "FAIL"


def test_a_service_that_cannot_reach_its_vlm_server_is_a_warning(monkeypatch, unit):
    monkeypatch.setattr(host, "DATA_DIRECTORY", unit.data_directory)
    properties = {"LoadState": "loaded", "PrivateNetwork": "yes"}
    monkeypatch.setattr(system_checks, "get_unit_property", properties.get)
    assert system_checks.check_isolation(load_context(unit.data_directory)).verdict == "pass"
    save_config(unit.data_directory, {"second_look": {"vlm_url": "http://127.0.0.1:1/v1"}})
    assert system_checks.check_isolation(load_context(unit.data_directory)).verdict == "warning"


@pytest.mark.parametrize(("days", "verdict"), [(365, "pass"), (5, "warning")])
def test_certificate_near_expiry_is_a_warning(doctor, unit, days, verdict):
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=unit -keyout - -days"
    pem = subprocess.run([*request.split(), str(days)], capture_output=True, check=True).stdout
    certificates.install_certificate(unit.store, pem)
    assert doctor(unit.data_directory, "certificate")[0]["certificate"] == verdict


@pytest.mark.parametrize(
    ("layers", "verdict"),
    [("lvm\ncrypt\npart\ndisk", "pass"), ("part\ndisk", "FAIL"), ("", "FAIL")],
)
def test_encryption_is_detected_in_any_block_layer(monkeypatch, unit, layers, verdict):
    monkeypatch.setattr(host, "read_command_output", lambda *_: layers)
    assert system_checks.check_encryption(load_context(unit.data_directory)).verdict == verdict


def test_a_clock_in_1970_fails(monkeypatch, unit):
    monkeypatch.setattr(system_checks.time, "time", lambda: 1000.0)
    assert system_checks.check_clock(load_context(unit.data_directory)).verdict == "FAIL"


def test_the_support_bundle_holds_no_patient_and_no_secret(monkeypatch, unit, tmp_path):
    unit.store.add_case(case := Case(origin="import", stored_at_s=0))
    with unit.store.edit_annotations(case.id) as annotations:
        annotations.patient, annotations.surgeon = "PATIENT-7", "SURGEON-7"
    save_config(unit.data_directory, {"second_look": {"vlm_api_key": "API-KEY-7"}})
    unit.status.live.case_id, unit.status.live.landmarks = case.id, {"pupil": (0.123456, 0.5)}
    code = AccountStore(unit.store).get_setup_code()
    monkeypatch.setattr(host, "read_command_output", lambda *_: f"The setup code is {code}")
    file = tmp_path / "support.zip"
    reports.write_support_bundle(
        file, load_context(unit.data_directory), {"service": CheckResult("pass", "Fine.")}
    )
    with zipfile.ZipFile(file) as bundle:
        text = "".join(bundle.read(name).decode() for name in bundle.namelist())
        assert json.loads(bundle.read("status.json"))["healthy"]
    assert "The setup code is [code]" in text
    for private in ("PATIENT-7", "SURGEON-7", "API-KEY-7", "0.123456", case.id, code):
        assert private not in text
