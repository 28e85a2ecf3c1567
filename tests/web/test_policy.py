"""Iterates over the route table, so that new routes are covered."""

import pytest
from flask import Flask

from phacobox.report.figure_archive import FigureArchive
from phacobox.web.auth import policy
from phacobox.web.auth.case_access import Permission

PATIENT = "MRN-778899"
# An allowlist: a new route for engineers must be reviewed and added here.
ENGINEER_PATHS = (
    "/login",
    "/logout",
    "/health",
    "/metrics",
    "/still-here",
    "/static/",
    "/styles/",
)
ENGINEER_PATHS += ("/account", "/settings")


def list_routes(site, case_id):
    picture = next(
        iter(FigureArchive.load(site.store.get_case_directory(case_id).path / "figures.zip").images)
    )
    values = {"case_id": case_id, "name": picture, "filename": "site.js"}
    for route in site.app.url_map.iter_rules():
        url = route.build({name: values[name] for name in route.arguments})[1]
        for method in sorted(route.methods - {"HEAD", "OPTIONS"}):
            yield method, url, policy.get_access_rule(site.app, route.endpoint)


def request_route(client, method, url, rule, bearer):
    if rule.token:
        return client.get(url, headers=bearer)
    if method == "POST":
        return client.post_form(url, None)
    return client.get(url, query_string={"window": 0})


def test_only_login_and_health_are_public(site):
    answered, anonymous = set(), site.app.test_client()
    for method, url, _ in [*list_routes(site, site.add_case()), ("GET", "/no/such/page", None)]:
        for verb in {method, "HEAD", "OPTIONS"}:
            response = anonymous.open(url, method=verb)
            if response.status_code != 401 and not (response.location or "").startswith("/login?"):
                answered.add(url)
    assert answered == {"/login", "/health"}
    assert anonymous.get("/health").text == "not ok\n"


def test_every_post_requires_csrf_token(site):
    posts = [url for method, url, _ in list_routes(site, site.add_case()) if method == "POST"]
    assert len(posts) > 30
    for url in posts:
        response = site["Teacher"].post(url)
        assert response.status_code == 400 and "out of date" in response.text, url


def test_engineer_cannot_access_patient_data(site, service):
    case_id = site.add_case(patient=PATIENT, surgeon="Engineer", example=True)
    service.status.live.case_id = case_id
    engineer = site["Engineer"]
    bearer = engineer.create_token("metrics")
    for method, url, rule in list_routes(site, case_id):
        if url in ("/logout", "/login"):
            continue
        response = request_route(engineer, method, url, rule, bearer)
        if url != "/" and not url.startswith(ENGINEER_PATHS):
            assert response.status_code in (401, 403), url
        assert not response.mimetype.startswith(("image", "video")), url
        assert PATIENT not in response.text, url
    for url in ("/settings/audit", "/settings/audit/log.jsonl", "/settings/rubric"):
        assert engineer.get(url).status_code == 403


def test_inaccessible_case_is_indistinguishable_from_missing(site):
    case_id, trainee = site.add_case(surgeon="Fellow"), site["Trainee"]
    bearer = trainee.create_token("cases")
    of_a_case = [route for route in list_routes(site, case_id) if route[2].case]
    assert len(of_a_case) > 20
    for method, url, rule in of_a_case:
        hidden = request_route(trainee, method, url, rule, bearer)
        absent = request_route(trainee, method, url.replace(case_id, "0" * 12), rule, bearer)
        assert hidden.status_code == (404 if "trainee" in rule.roles else 403), url
        assert hidden.json == absent.json, url
    own = site.add_case(surgeon="Trainee")
    assert trainee.get(f"/cases/{own}/compare?with={case_id}").status_code == 404
    assert case_id not in trainee.get_text("/cases") + trainee.get_text(f"/cases/{own}/compare")
    assert case_id not in trainee.post_form("/cases/metrics.csv").text
    assert case_id not in trainee.get_text("/progress?surgeon=Fellow")
    assert [case["id"] for case in trainee.get("/api/v1/cases", headers=bearer).json["cases"]] == [
        own
    ]


@pytest.mark.parametrize(
    ("surgeon", "permission"), [("Fellow", Permission.VIEW), (" trainee", Permission.EDIT)]
)
def test_trainee_access_matches_permission(site, surgeon, permission):
    case_id, trainee = (
        site.add_case(surgeon=surgeon, patient=PATIENT, example=True),
        site["Trainee"],
    )
    site[surgeon].post_form(f"/cases/{case_id}/comments", comment=f"My best: {PATIENT}", at="1")
    bearer = trainee.create_token("cases")
    for method, url, rule in list_routes(site, case_id):
        if rule.case:
            response = request_route(trainee, method, url, rule, bearer)
            assert (response.status_code == 403) == (rule.case > permission), url
            if permission is Permission.VIEW:
                for private in (PATIENT, "Fellow", "Mar 2026", "2026-03"):
                    assert private.encode() not in response.data, url
            response.close()


def test_filters_do_not_reveal_example_details(site):
    case_id = site.add_case(surgeon="Fellow", patient=PATIENT, example=True)
    listed = site["Trainee"].get_text("/cases")
    assert case_id in listed and PATIENT not in listed and "Mar 2026" not in listed
    for search in (f"patient={PATIENT}", "from=2026-01-01", "to=2030-01-01", "surgeon=Fellow"):
        assert case_id in site["Teacher"].get_text(f"/cases?{search}")
        assert case_id not in site["Trainee"].get_text(f"/cases?{search}")


@pytest.mark.parametrize("declared", [False, True])
def test_route_without_access_rule_fails_at_startup(declared):
    app = Flask(__name__, static_folder=None)

    def view(case_id):
        return case_id

    app.add_url_rule(
        "/<case_id>", view_func=policy.allow_roles(policy.CLINICIANS)(view) if declared else view
    )
    with pytest.raises(RuntimeError, match="must declare"):
        policy.validate_access_rules(app)


def test_pages_have_strict_csp_and_no_store(site):
    case_id = site.add_case()
    for url in ("/login", "/cases", f"/cases/{case_id}", f"/cases/{case_id}/video"):
        with site["Teacher"].get(url) as response:
            policy = response.headers["Content-Security-Policy"]
            assert "default-src 'none'" in policy and "unsafe" not in policy
            assert response.headers["Cache-Control"] == "no-store"


def test_tokens_are_scoped_and_revocable(site, service):
    cases, metrics = site["Trainee"].create_token("cases"), site["Engineer"].create_token("metrics")
    api_client = site.app.test_client()
    assert api_client.get("/api/v1/cases", headers=cases).status_code == 200
    assert api_client.get("/metrics", headers=cases).status_code == 401
    assert api_client.get("/api/v1/cases", headers=metrics).status_code == 401
    assert api_client.get("/cases", headers=cases).status_code == 302
    assert site["Trainee"].get("/api/v1/cases").status_code == 401
    assert "scope" in site["Engineer"].post_rejected("/account/tokens", scope="cases")

    service.status.capture.frames_dropped, service.status.live.case_id = 3, "abcdefabcdef"
    text = api_client.get_text("/metrics", headers=metrics)
    assert 'phacobox_frames_total{outcome="dropped"} 3.0' in text and "abcdef" not in text
    assert api_client.get_text("/health") == "ok\n"

    token = site.context.accounts.load_accounts().get_account("Engineer").tokens[0]
    site["Engineer"].post_form("/account/tokens/revoke", token=token.id)
    site["Teacher"].post_form("/settings/users/access", name="Trainee", disabled="yes")
    assert api_client.get("/metrics", headers=metrics).status_code == 401
    assert api_client.get("/api/v1/cases", headers=cases).status_code == 401
