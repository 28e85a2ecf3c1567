import io
import re
from dataclasses import replace

import cv2
import limits
import numpy as np
import pytest
from tests.flag_fixtures import add_colour_vision, mark_qualified, run_vlm_server

from phacobox.admin.audit_log import AuditLog
from phacobox.cases.vlm_monitor import VlmMonitor
from phacobox.config.loader import save_config
from phacobox.iol.model_file import serialise_model
from phacobox.iol.published_model import PUBLISHED_MODEL
from phacobox.storage.case import Case
from phacobox.storage.retention_clock import CLOCK_FILE, RetentionClock
from phacobox.web.auth import rate_limit

PREVIEW = "/settings/input/preview"
SERVER = "/settings/models/server"


def get_request_id(client):
    return re.search(r'name="request" value="(\w+)"', client.get_text("/settings/models"))[1]


def test_engineer_preview_is_blurred_and_masked(site, service):
    region = {"left": "0", "top": "0", "width": "50", "height": "20"}
    site["Engineer"].post_form("/settings/input/regions", **region)
    assert site.context.config.privacy.blank_regions == [(0, 0, 0.5, 0.2)]
    grey = cv2.imdecode(np.frombuffer(site["Engineer"].get(PREVIEW).data, np.uint8), 0)
    assert grey.shape == (54, 96) and grey[:8, :40].max() < 24 < grey[:8, 60:].mean()
    assert site["Teacher"].get(PREVIEW).data == service.jpeg
    for bad in ("nan", "101", "0", "x"):
        site["Engineer"].post_rejected("/settings/input/regions", **region | {"width": bad})


@pytest.mark.parametrize(
    "state",
    [{"case_id": "abcdefabcdef"}, {"eye_in_view": True}, {"skip": "armed"}, {"ready": False}],
)
def test_engineer_preview_pauses_when_patient_may_be_present(site, service, state):
    service.status.live = service.status.live.model_copy(update=state)
    assert site["Engineer"].get(PREVIEW).status_code == 409


def test_vlm_server_requires_teacher_approval_of_same_request(site):
    engineer, teacher = site["Engineer"], site["Teacher"]
    for bad in ("", "file:///x", "https://vlm.invalid@other.invalid/", "https://vlм.invalid/"):
        engineer.post_rejected(SERVER, address=bad)
    assert "ASCII" in engineer.post_rejected(SERVER, address="https://vlm.invalid/v1", key="clé")
    engineer.post_form(SERVER, address="https://vlm.invalid/v1", model="m", key="SECRET-KEY")
    read = get_request_id(teacher)
    engineer.post_rejected(f"{SERVER}/approve", 403, request=read)
    engineer.post_form("/settings/models", sam="off", vlm_url="https://other.invalid/")
    engineer.post_form(SERVER, address="https://other.invalid/v1", key="SECRET-KEY")
    assert "changed" in teacher.post_rejected(f"{SERVER}/approve", request=read)
    assert site.context.config.second_look.vlm_url == ""

    teacher.post_form(f"{SERVER}/approve", request=get_request_id(teacher))
    look = site.context.config.second_look
    assert (look.vlm_url, look.vlm_api_key, look.sam) == (
        "https://other.invalid/v1",
        "SECRET-KEY",
        "off",
    )
    assert "SECRET-KEY" not in engineer.get_text("/settings/models") + teacher.get_text(
        "/settings/audit"
    )
    engineer.post_form(f"{SERVER}/disconnect")
    assert site.context.config.second_look.vlm_url == ""


def test_models_page_shows_the_last_probe(site):
    store, engineer = site.context.store, site["Engineer"]
    with run_vlm_server(add_colour_vision(None)) as server:
        save_config(store.data_directory, {"second_look": {"vlm_url": server.url}})
        assert "Not tested yet" in engineer.get_text("/settings/models")
        mark_qualified(store.site_directory, server)
        for server.status, expected in ((401, "check the key"), (200, "In use")):
            VlmMonitor(store).probe_if_due()
            assert expected in engineer.get_text("/settings/models")
    save_config(store.data_directory, {"second_look": {"vlm": "off"}})
    assert "Not used" in engineer.get_text("/settings/models")


def test_settings_are_checked_saved_and_logged(site, service):
    engineer = site["Engineer"]
    assert "choose how long" in engineer.get_text("/settings")
    rule = {"rule": "by_age", "video_days": "90", "footage_days": "7"}
    assert "video days" in engineer.post_rejected("/settings/storage", **rule | {"video_days": "0"})
    engineer.post_form("/settings/storage", **rule)
    assert site.list_events()[-1].detail == "retention.rule = by_age; retention.video_days = 90"
    capture = {"device": "auto", "layout": "side_by_side", "scan": "auto", "levels": "auto"}
    engineer.post_rejected("/settings/input", **capture | {"device": "/dev/null"})
    engineer.post_form("/settings/input", **capture)
    assert site.context.config.capture.layout == "side_by_side"
    service.status.live.case_id = "abcdefabcdef"
    assert "being recorded" in engineer.post_rejected("/settings/input", **capture)


def test_teacher_selects_fitted_lens_model(site):
    def file(text):
        return io.BytesIO(text.encode()), "model.json"

    fitted, url = serialise_model(replace(PUBLISHED_MODEL, name="Our eyes")), "/settings/lens-model"
    site["Engineer"].post_rejected(url, 403, model=file(fitted))
    assert "model.json: not a model" in site["Teacher"].post_rejected(url, model=file("{}"))
    site["Teacher"].post_form(url, model=file(fitted))
    assert "Our eyes" in site["Trainee"].get_text("/lens")
    site["Teacher"].post_form(f"{url}/remove")
    assert "Our eyes" not in site["Trainee"].get_text("/lens")


def test_trainee_watches_only_assigned_case(site, service):
    trainee, other, teacher = site["Trainee"], site["Fellow"], site["Teacher"]
    service.status.live.landmarks = {"pupil": (0.5, 0.5)}
    assert trainee.get("/live/picture").status_code == 403
    trainee.post_form("/live/command", command="start")
    assert trainee.get("/live/picture").status_code == 403
    assert trainee.get("/live/status").json["commands"] == ["stop", "skip"]
    teacher.post_form("/cases/assign", case=service.status.live.case_id, new_surgeon="Trainee")
    assert trainee.get("/live/picture").data == teacher.get("/live/picture").data == service.jpeg
    assert "landmarks" not in other.get("/live/status").json
    case_id = service.status.live.case_id
    for command in ("stop", "discard", "start"):
        other.post_rejected("/live/command", 409, command=command, case_id=case_id)
    trainee.post_form("/live/command", command="stop", case_id=case_id)

    teacher.post_form("/live/command", command="skip")
    service.status.live.skip = "skipping"
    for command in ("unskip", "start"):
        trainee.post_rejected("/live/command", 409, command=command)
    assert service.commands == ["start", "stop", "skip"]


def test_audit_log_pagination_search_and_partial_line(site):
    log = AuditLog(site.store)
    for number in range(25):
        log.record_event("Ünal" if number % 2 else "Trainee", "viewed", detail=f"line\n{number}")
        if number == 10:
            log.file.write_bytes(log.file.read_bytes() + b'\n{"at": "20')
    numbers, before = [], None
    while before != 0:
        events, before = log.find_events(10, before=before)
        numbers += [int(event.detail.split()[1]) for event in events]
    assert numbers == list(range(24, -1, -1))
    assert len(log.find_events(99, "Ünal")[0]) == 12


def test_destructive_retention_change_requires_count(site):
    site.add_case(), site.add_case(), site.add_case(starred=True)
    RetentionClock(elapsed_s=40 * 86400).save(site.store.data_directory / CLOCK_FILE)
    engineer, form = site["Engineer"], {"rule": "by_age", "video_days": 36, "footage_days": 7}
    assert "deletes 2 videos" in engineer.post_rejected("/settings/storage", **form)
    assert site.context.config.retention.rule == "unset"
    engineer.post_form("/settings/storage", **form | {"video_days": 365})
    engineer.post_form("/settings/storage", **form, cases_to_lose=2)
    assert site.context.config.retention.video_days == 36


@pytest.mark.parametrize("rule", ["by_age", "by_space"])
def test_deleting_unassigned_video_requires_count(site, rule):
    site.store.add_case(Case(kind="footage"))
    RetentionClock(elapsed_s=5 * 86400).save(site.store.data_directory / CLOCK_FILE)
    engineer, form = site["Engineer"], {"rule": rule, "video_days": 365, "footage_days": 3}
    assert "deletes 1 video " in engineer.post_rejected("/settings/storage", **form)
    engineer.post_form("/settings/storage", **form | {"rule": "keep_all"})
    engineer.post_form("/settings/storage", **form, cases_to_lose=1)


def test_token_requests_are_rate_limited(site, monkeypatch):
    monkeypatch.setattr(rate_limit, "BY_TOKEN", limits.parse("2 per hour"))
    teacher = site["Teacher"]
    bearer = teacher.create_token("cases")
    answers = [teacher.get("/api/v1/cases", headers=bearer) for _ in range(3)]
    assert [answer.status_code for answer in answers] == [200, 200, 429]
    assert answers[2].headers["Retry-After"]
