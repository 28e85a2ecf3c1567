"""Opens data that earlier releases wrote with tools/site/compatibility_fixture.py."""

import json
import re
import shutil
from pathlib import Path

import av
import pytest
from pydantic import BaseModel
from tools.site.compatibility_fixture import PASSWORD

from phacobox.admin.accounts import AccountStore
from phacobox.admin.audit_log import AuditLog
from phacobox.admin.lens_model import load_site_lens_model
from phacobox.admin.model_registry import ModelHistory
from phacobox.admin.rubrics import load_hospital_rubric
from phacobox.analysis.verification.qualification_examples import load_reviewed_examples
from phacobox.backup.restore import restore_backup
from phacobox.batch.worker_process import AnalysisProcess
from phacobox.cases.job_handlers import JobRunner
from phacobox.cases.reports import refresh_report
from phacobox.config.loader import load_config
from phacobox.labelling.frame_store import FrameStore
from phacobox.storage.store import Store
from phacobox.surgery.complications.verification_result import VerificationResult
from phacobox.surgery.observations import Observations
from phacobox.web.app import create_app


@pytest.fixture(
    params=sorted(Path(__file__).with_name("released_formats").iterdir()), ids=lambda x: x.name
)
def home(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path


@pytest.fixture
def store(home):
    return Store(home / "unit", create=False)


def get_analysed_case(store):
    (row,) = store.query("SELECT id FROM cases WHERE patient = 'SIM-1'")
    return store.get_case_directory(row["id"])


def count_frames(video):
    with av.open(str(video)) as opened:
        return len(list(opened.decode(video=0)))


def test_released_settings_and_accounts_load(store):
    loaded = load_config(store.data_directory)
    config = loaded.config
    assert not loaded.error and (config.site.name, config.site.idle_minutes) == ("Theatre 2", 20)
    assert (config.retention.rule, config.retention.video_days) == ("by_age", 400)
    assert config.privacy.blank_regions == [(0, 0, 0.3, 0.1)] and store.get_elapsed_s() == 86400
    accounts = AccountStore(store).load_accounts().accounts
    assert [(one.name, one.role, bool(one.invitation)) for one in accounts] == [
        ("Trainee", "trainee", False),
        ("Teacher", "teacher", False),
        ("Engineer", "engineer", False),
        ("Fellow", "trainee", True),
    ]
    rubric = load_hospital_rubric(store)
    assert (rubric.name, rubric.lowest, rubric.highest) == ("Local", 0, 3)
    assert [(item.title, item.step) for item in rubric.items] == [
        ("Flow", "all"),
        ("Sculpting", "phaco"),
    ]
    assert load_site_lens_model(store.site_directory).name == "Own"
    assert ModelHistory.load(store.site_directory / "model-history.json").earlier == [
        Path("site/models/Removed")
    ]
    assert AuditLog(store).find_events(1, "rated")[0][0].by == "Teacher"
    assert len(list(store.deleted_directory.iterdir())) == 1


def test_released_case_and_annotations_load(store, tmp_path):
    directory = get_analysed_case(store)
    case, annotations = directory.load_case(), directory.load_annotations()
    assert case.started_at.isoformat() == "2026-03-02T12:00:00+00:00" and case.state == "ready"
    assert (case.alerts[0].kind, case.doubtful_end) == ("near_iris", "The eye was in view.")
    assert (annotations.surgeon, annotations.eye, annotations.operators) == (
        "Trainee",
        "OD",
        {"wounds": "Teacher"},
    )
    assert annotations.starred and annotations.example and annotations.limbus_mm == 12
    assert (
        annotations.comments[0].text == "Steady here, 5 µm"
        and annotations.reviews[0].verdict == "confirmed"
    )
    assert [one.score for one in annotations.ratings[0].scores] == [3, 2]
    assert (
        annotations.lens["tilt"]["x"] == -4.8275 and annotations.biometry["values"]["al_mm"] == 23.5
    )
    observations = Observations.load(directory.path / "observations.npz")
    assert (
        len(observations.frames) == count_frames(directory.find_video()) == 40
        and observations.stills
        and len(observations.outlines)
    )
    assert (
        VerificationResult.load(directory.path / "second-look.npz")
        .looks[0]
        .picture.startswith(b"\xff\xd8")
    )
    # A simulated case qualifies no model, so its image is loaded from a copy outside the case.
    examples_directory = shutil.copytree(directory.path / "reviewed", tmp_path / "examples")
    assert [one.present for one in load_reviewed_examples(examples_directory)] == [True]
    labelled = FrameStore(store).list_frames()
    assert [one.label.state for one in labelled] == ["done", "proposed", "done"]
    assert all(
        one.decode_masks()["pupil"].shape == one.read_rgb().shape[:2] == (180, 320)
        for one in labelled
    )

    stored = directory.load_result()
    refresh_report(store, case.id)
    again = directory.load_result()
    assert [tuple(step.values()) for step in again["steps"]] == [
        ("wounds", 0, 1.5, None),
        ("phaco", 2, 7, None),
    ]
    assert again["step_metrics"][0]["pupil_mm"] == pytest.approx(
        stored["step_metrics"][0]["pupil_mm"], rel=0.05
    )


def test_pages_open_with_released_password_and_token(home, store):
    app, case = create_app(store.data_directory), f"/cases/{get_analysed_case(store).path.name}"
    app.config["WTF_CSRF_ENABLED"] = False
    browser = app.test_client()
    assert (
        browser.post("/login", data={"username": "Teacher", "password": PASSWORD}).status_code
        == 303
    )
    shown = {
        "/cases": "SIM-1",
        case: "Confirmed by Teacher",
        f"{case}/report": "Local: Flow",
        f"{case}/marks?window=0": "limbus",
        "/progress?surgeon=Trainee&step=phaco": "1 clip, 1 with a confirmed complication",
        "/labels": "2 frames from 2 cases",
        "/settings/models": "http://127.0.0.1:9/v1",
        "/settings/tracking-model": "The shipped model",
    }
    for url, text in shown.items():
        assert text in browser.get(url).text, url
    picture = re.search(r'"(/cases/\w+/pictures/.+?)"', browser.get(case).text)[1]
    assert browser.get(picture).data.startswith(b"\xff\xd8")
    bearer = {"Authorization": f"Bearer {(home / 'token').read_text()}"}
    assert app.test_client().get("/api/v1/cases", headers=bearer).json["total"] == 3


def test_released_pending_jobs_complete(store):
    waiting = [row["id"] for row in store.list_cases() if row["busy"]]
    assert len(waiting) == 2
    for case_id in waiting:
        JobRunner(store, load_config(store.data_directory).config).run_pending_jobs(case_id)
        directory = store.get_case_directory(case_id)
        assert (
            count_frames(directory.find_video()) == directory.load_result()["frames_analysed"] == 5
        )


def test_released_backup_is_restored(home):
    new = Store(home / "new")
    assert restore_backup(new, home / "backup", PASSWORD).case_count == 1
    assert new.list_cases()[0]["started_at"] == "2026-01-05T12:00:00+00:00"
    assert load_config(new.data_directory).config.site.name == "Theatre 1"


def test_released_batch_is_resumed_and_compared(home, run_cli, monkeypatch):
    monkeypatch.setattr(AnalysisProcess, "run_task", lambda *_: pytest.fail("analysed again"))
    status, out, _ = run_cli(
        "batch", home / "archive", "--out", home / "results", "--into", home / "unit"
    )
    assert status == 0 and "Imported: 0. Imported earlier: 1." in out
    assert run_cli("compare", home / "results", "--out", home / "curves")[0] == 0
    assert "case.mp4,Trainee,2026-03-02" in (home / "curves" / "metrics.csv").read_text()
    listed = json.loads(run_cli("cases", "--data", home / "unit", "--json")[1])
    assert Path(listed[0]["recording"]).is_relative_to(home) and len(listed) == 3


def test_every_stored_field_is_still_a_model_field(store):
    """A renamed field would load as an extra, and its default would replace the stored value."""

    def list_unknown_fields(value):
        if isinstance(value, BaseModel):
            known_values = [getattr(value, name) for name in type(value).model_fields]
            return [*(value.model_extra or ()), *list_unknown_fields(known_values)]
        if isinstance(value, list):
            return [name for item in value for name in list_unknown_fields(item)]
        return []

    directories = [store.get_case_directory(row["id"]) for row in store.list_cases()]
    documents = [
        *(directory.load_case() for directory in directories),
        *(directory.load_annotations() for directory in directories),
        *(frame.label for frame in FrameStore(store).list_frames()),
        AccountStore(store).load_accounts(),
        load_hospital_rubric(store),
    ]
    assert len(documents) == 11 and list_unknown_fields(documents) == []
