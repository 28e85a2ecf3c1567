"""Stale forms are rejected. `test_forms_in_browser.py` covers what the user sees."""

import html
import re
from urllib.parse import urlsplit

import pytest

from phacobox.config.loader import CONFIG_FILE
from phacobox.errors import InputError
from phacobox.web import revisions

# These append, read, or name their target by an id that changes with it, so nothing is overwritten.
UNCONDITIONAL_ENDPOINTS = {
    "account": {"change_password", "create_token", "revoke_token"},
    "adaptation": {"cancel_adaptation", "start_adaptation"},
    "auth": {"sign_in", "sign_out"},
    "case_edit": {"convert_to_case", "reanalyse_case"},
    "cases": {"upload_recording"},
    "capture": {"delete_former_region"},
    "export": {"export_clip", "export_metrics", "export_report"},
    "label_editor": {"apply_click", "prepare_sam", "propagate_frame"},  # It calls finish_frame.
    "labelling": {"export_labels", "propose_frames", "select_frame", "upload_labels"},
    "lens": {"predict_position"},
    "live": {"send_command"},
    "models": {"approve_server", "withdraw_request"},
    "review": {"add_comment", "remove_comment"},
    "segmentation_model": {"add_model", "remove_model", "stop_reanalysis"},
    "users": {"invite_user"},
}
STEPS = {"step": "phaco", "start": "10", "end": "30"}
CAPTURE = {"device": "auto", "layout": "flat", "scan": "auto", "levels": "auto"}
RETENTION = {"rule": "keep_all", "video_days": 400, "footage_days": 9}
VERDICT = {"kind": "iris_prolapse", "start": "21", "verdict": "confirmed"}


def read_forms(client, page_url):
    """Yield the target paths and the hidden fields of each POST form on a page."""
    for form in re.findall(r'<form method="post".*?</form>', client.get_text(page_url), re.S):
        fields = {}
        for name, value in re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', form):
            fields.setdefault(name, []).append(html.unescape(value))
        yield [urlsplit(url).path for url in re.findall(r'action="(.+?)"', form)], fields


def read_revision(client, page_url, action):
    forms = read_forms(client, page_url)
    return next(fields["revision"] for actions, fields in forms if action in actions)


def test_every_post_route_checks_its_revision_or_is_exempt(site):
    unchecked = {
        route.endpoint
        for route in site.app.url_map.iter_rules()
        if "POST" in route.methods
        and "checks_revision" not in vars(site.app.view_functions[route.endpoint])
    }
    exempt = UNCONDITIONAL_ENDPOINTS.items()
    assert unchecked == {f"{blueprint}.{name}" for blueprint, names in exempt for name in names}


def test_every_fresh_form_has_a_matching_revision(site, monkeypatch):
    site.add_case()
    case_id = site.add_case([("iris_prolapse", 20.0, 24.0)], surgeon="Trainee", patient="P-1")
    teacher, case_url = site["Teacher"], f"/cases/{case_id}"
    teacher.post_form(f"{case_url}/flags", **VERDICT)
    frame_url = teacher.post_form(f"{case_url}/label", at="20").json["location"]
    teacher.post_form("/settings/models/server", address="https://vlm.invalid/v1")
    (site.store.data_directory / CONFIG_FILE).write_text("[site]\nidle_minutes = 1\n")
    settings = "", "/input", "/storage", "/models", "/tracking-model", "/rubric", "/users", "/site"
    accepted = []

    def check_only(state, digests):
        require_unchanged(state, digests)
        accepted.append(state)
        raise InputError("the revision matches")

    require_unchanged = revisions._require_unchanged
    monkeypatch.setattr(revisions, "_require_unchanged", check_only)
    routes = site.app.url_map.bind("")
    for page_url in ("/cases", case_url, frame_url, *(f"/settings{path}" for path in settings)):
        for actions, fields in read_forms(teacher, page_url):
            for action in actions:
                view = site.app.view_functions[routes.match(action, "POST")[0]]
                if "checks_revision" in vars(view):
                    form = {"start": "0", "case": case_id} | fields
                    assert "matches" in teacher.post_rejected(action, **form), action
    assert len(accepted) > 25


@pytest.mark.parametrize(
    ("page", "action", "form", "expected"),
    [
        ("{case}", "{case}/details", {"patient": "P-2"}, "Patient reference: P-2"),
        ("{case}", "{case}/star", {"starred": "yes"}, "Starred: yes"),
        ("{case}", "{case}/steps", STEPS, "Steps: Phaco 0:10.0 to 0:30.0"),
        ("{case}", "{case}/operators", {"phaco": "Fellow"}, "Phaco by Fellow"),
        ("{case}", "{case}/biometry", {"eye": "OD", "w2w_mm": "12"}, "w2w_mm 12"),
        ("{case}", "{case}/flags", VERDICT, "confirmed by Teacher"),
        ("/cases", "/cases/assign", {"new_surgeon": "Fellow"}, "surgeon Fellow"),
        ("/settings/input", "/settings/input", CAPTURE, "layout: flat"),
        ("/settings/storage", "/settings/storage", RETENTION, "video days: 400"),
        ("/settings/site", "/settings/site", {"idle_minutes": 9}, "idle minutes: 9"),
        ("/settings/models", "/settings/models", {"sam": "off"}, "sam: off"),
    ],
)
def test_stale_form_is_rejected_with_the_current_values(site, page, action, form, expected):
    case_id, teacher = site.add_case([("iris_prolapse", 20.0, 24.0)]), site["Teacher"]
    page, action = (url.format(case=f"/cases/{case_id}") for url in (page, action))
    form = form | {"case": case_id}
    stale = read_revision(teacher, page, action)
    teacher.post_form(action, **form, revision=stale)
    conflict = teacher.post_form(action, 409, **form, revision=stale).json
    assert expected in conflict["error"]
    teacher.post_form(action, **form, revision=[*stale, conflict["revision"]])


def test_stale_page_cannot_delete_or_merge_a_changed_case(site):
    teacher = site["Teacher"]
    first, second = site.add_case(), site.add_case()
    url = f"/cases/{first}"
    teacher.post_form(f"/cases/{second}/details", started_at="2026-03-02T13:00")
    stale = {name: read_revision(teacher, url, f"{url}/{name}") for name in ("delete", "merge")}
    teacher.post_form(f"{url}/comments", comment="Keep this", at="1")
    teacher.post_form(f"/cases/{second}/details", patient="P-2")
    for name, expected in (("delete", "Comments: 1"), ("merge", "patient P-2")):
        form = {"other": second, "revision": stale[name]}
        assert expected in teacher.post_rejected(f"{url}/{name}", 409, **form)
    assert "invalid" in teacher.post_rejected(f"{url}/delete", revision="[")
    assert len(site.store.list_cases()) == 2
