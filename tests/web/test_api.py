import pytest


@pytest.fixture
def request_api(site):
    headers, client = site["Teacher"].create_token("cases"), site.app.test_client()
    return lambda url, method="GET": client.open(url, method=method, headers=headers)


def test_invalid_parameter_is_rejected_by_name(site, request_api):
    for url, name in (
        ("?surgon=X", "surgon"),
        ("?identified=true", "identified"),
        ("?surgeon=A&surgeon=B", "surgeon"),
        ("?from=yesterday", "from"),
        ("?flag=tear", "flag"),
        ("?patient=P-1", "identified=yes"),
        (f"/{site.add_case()}?identified=1", "identified"),
        (f"/{site.add_case()}?identifed=yes", "identifed"),
    ):
        response = request_api(f"/api/v1/cases{url}")
        assert response.status_code == 400 and name in response.json["error"], url
    assert "surgon" in site["Teacher"].post_rejected("/cases/metrics.csv?surgon=X")


def test_audit_log_states_what_a_filter_discloses(site, request_api):
    site.add_case(patient="P-1")
    assert request_api("/api/v1/cases?patient=P-1&identified=yes").json["total"] == 1
    assert site.list_events()[-1].detail == "with patient details"
    assert request_api("/api/v1/cases?from=2026-03-02&identified=no").json["total"] == 1
    assert site.list_events()[-1].detail == "pseudonymised, filtered by date"
    url = "/cases/metrics.csv?patient=P-1"
    assert "identified" in site["Teacher"].post_rejected(url)
    assert "P-1" in site["Teacher"].post_form(url, identified="yes").text


def test_routing_errors_are_json(site, request_api):
    for method, url, status in (
        ("GET", "/api/v1/case", 404),
        ("GET", "/api/v1/cases/", 404),
        ("GET", "/api", 404),
        ("POST", "/api/v1/cases", 405),
        ("DELETE", f"/api/v1/cases/{site.add_case()}", 405),
    ):
        response = request_api(url, method)
        assert response.status_code == status and response.json["error"], url
        anonymous = site.app.test_client().open(url, method=method)
        assert anonymous.status_code == 401 and "token" in anonymous.json["error"]
