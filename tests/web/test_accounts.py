import re
import time

import pytest

from phacobox.storage.retention_clock import CLOCK_FILE, RetentionClock

NEW_PASSWORD = "another handful of words"


def read_invitation_code(client):
    return re.search(r'class="secret">(.+?)<', client.get_text("/settings/users"))[1]


def submit_setup_form(site, code, role, status, rule="keep_all"):
    client, form = site.app.test_client(), {"code": code, "role": role, "rule": rule}
    client.post_form("/login?form=setup", status, username=role, password=NEW_PASSWORD, **form)
    return client


def test_first_account_requires_a_retention_rule(bare_site):
    assert 'name="rule"' in bare_site.app.test_client().get_text("/login")
    code = bare_site.context.accounts.get_setup_code()
    submit_setup_form(bare_site, code, "teacher", 400, rule="")
    assert not bare_site.context.accounts.load_accounts().accounts
    submit_setup_form(bare_site, code, "teacher", 303, rule="by_space")
    assert bare_site.context.config.retention.rule == "by_space"


def test_first_account_consumes_setup_code(bare_site):
    page = bare_site.app.test_client().get_text("/login")
    file = bare_site.context.accounts.setup_code_file
    code = file.read_text().strip()
    assert "Setup code" in page and code not in page and file.stat().st_mode & 0o077 == 0
    for wrong in ("", "AAAA-AAAA-AAAA"):
        submit_setup_form(bare_site, wrong, "teacher", 400)

    engineer = submit_setup_form(bare_site, code.lower().replace("-", " "), "engineer", 303)
    second_code = file.read_text().strip()
    assert second_code != code and second_code not in engineer.get_text("/settings")
    submit_setup_form(bare_site, code, "teacher", 400)
    assert "No cases yet" in submit_setup_form(bare_site, second_code, "teacher", 303).get_text(
        "/cases"
    )
    assert not file.exists()
    submit_setup_form(bare_site, "", "teacher", 400)
    stored = (bare_site.store.site_directory / "accounts.json").read_text()
    assert NEW_PASSWORD not in stored and stored.count("scrypt:32768") == 2


def test_invitation_is_single_use_and_expires(site):
    teacher, guest = site["Teacher"], site.app.test_client()
    teacher.post_form("/settings/users", name="Third  Trainee", role="trainee")
    code = read_invitation_code(teacher)
    assert code not in teacher.get_text("/settings/users")
    guest.post_form("/login", 400, username="Third Trainee", password="")
    assert (
        "characters" in guest.post_form("/login?form=code", 400, code=code, password="short").text
    )
    assert (
        "differ"
        in guest.post_form(
            "/login?form=code", 400, code=code, password=NEW_PASSWORD, again="x"
        ).text
    )
    guest.post_form("/login?form=code", 303, code=code, password=NEW_PASSWORD, again=NEW_PASSWORD)
    guest.post_form("/login?form=code", 400, code=code, password=site.password)
    site.sign_in("third trainee", NEW_PASSWORD)
    assert "already" in teacher.post_rejected(
        "/settings/users", name="THIRD TRAINEE", role="teacher"
    )

    teacher.post_form("/settings/users/reset", name="Fellow")
    code = read_invitation_code(teacher)
    RetentionClock(elapsed_s=8 * 86400).save(site.store.data_directory / CLOCK_FILE)
    guest.post_form("/login?form=code", 400, code=code, password=NEW_PASSWORD)


def test_engineer_cannot_manage_clinical_accounts(site):
    engineer, before = site["Engineer"], site.context.accounts.load_accounts()
    for role in ("trainee", "teacher"):
        engineer.post_rejected("/settings/users", 403, name="Mine", role=role)
        engineer.post_rejected("/settings/users/role", 403, name="Engineer", role=role)
        engineer.post_rejected("/settings/users/reset", 403, name=role)
        engineer.post_rejected("/settings/users/access", 403, name=role, disabled="yes")
    assert "clinical" in site["Teacher"].post_rejected(
        "/settings/users/role", name="Engineer", role="teacher"
    )
    site["Teacher"].post_rejected("/settings/users/role", name="Trainee", role="engineer")
    site["Teacher"].post_rejected("/settings/users/access", name="Teacher", disabled="yes")
    assert site.context.accounts.load_accounts() == before
    engineer.post_form("/settings/users", name="Colleague", role="engineer")


def test_role_change_applies_immediately(site):
    case_id = site.add_case()
    for role, status in (("teacher", 200), ("trainee", 404)):
        trainee = site["Trainee"]
        site["Teacher"].post_form("/settings/users/role", name="Trainee", role=role)
        assert trainee.get(f"/cases/{case_id}").status_code == status


def test_failed_logins_are_rate_limited_per_name_and_address(site):
    client = site.app.test_client()
    for _ in range(5):
        client.post_form("/login", 400, username="trainee", password="wrong")
    refusal = client.post_form("/login", 429, username="Trainee", password=site.password)
    assert refusal.headers["Retry-After"]
    site.sign_in("Teacher")
    elsewhere = site.app.test_client()
    elsewhere.environ_base["REMOTE_ADDR"] = "192.0.2.9"
    elsewhere.post_form("/login", 303, username="Trainee", password=site.password)
    statuses = [
        client.post_form("/login?form=code", None, code="X", password=NEW_PASSWORD)
        for _ in range(26)
    ]
    assert [response.status_code for response in statuses[-2:]] == [400, 429]


def test_unknown_username_is_not_logged(site):
    site.app.test_client().post_form("/login", 400, username=site.password, password="x")
    assert site.list_events()[-1].action == "failed to sign in"
    assert site.password not in site.context.audit.file.read_text()


def test_session_idle_timeout_and_max_age(site):
    minutes = [0]
    began_s = time.monotonic()
    site.context.sessions.clock = lambda: began_s + 60 * minutes[0]
    idle, busy = site.sign_in("Trainee"), site.sign_in("Trainee")
    for minutes[0] in range(20, 12 * 60 + 1, 20):
        assert idle.get("/live/status").status_code == (200 if minutes[0] < 30 else 302)
        assert busy.get("/still-here").status_code == 204
    minutes[0] += 1
    assert busy.get("/cases").status_code == 302


@pytest.mark.parametrize("ending", ["sign out", "new password", "reset", "disabled"])
def test_copied_cookie_is_invalid_after_session_ends(site, ending):
    trainee, copy = site["Trainee"], site.app.test_client()
    copy.set_cookie("phacobox", trainee.get_cookie("phacobox").value)
    assert copy.get("/cases").status_code == 200
    if ending == "sign out":
        trainee.post_form("/logout", 303)
    elif ending == "new password":
        assert "wrong" in trainee.post_rejected(
            "/account/password", current="x", password=NEW_PASSWORD
        )
        trainee.post_form("/account/password", current=site.password, password=NEW_PASSWORD)
        assert trainee.get("/cases").status_code == 200
    else:
        url = "/settings/users/reset" if ending == "reset" else "/settings/users/access"
        site["Teacher"].post_form(url, name="Trainee", disabled="yes")
    assert copy.get("/cases").status_code == 302


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ("/live", "/live"),
        *((bad, "/cases") for bad in ("//x.invalid", "/%5Cx", "/%09/x", "https:x")),
    ],
)
def test_login_redirects_only_to_local_paths(site, requested, expected):
    form = {"username": "Trainee", "password": site.password}
    assert (
        site.app.test_client().post_form(f"/login?next={requested}", 303, **form).location
        == expected
    )


def test_cli_resets_password(site, run_cli):
    assert "teacher  Teacher" in run_cli("users", "--data", site.store.data_directory)[1]
    assert run_cli("users", "--data", site.store.data_directory, "--reset", "Nobody")[0] == 2
    code = run_cli("users", "--data", site.store.data_directory, "--reset", "teacher")[1].split()[
        -1
    ]
    assert site.list_events()[-1].action == "reset the password of"
    site.app.test_client().post_form("/login?form=code", 303, code=code, password=NEW_PASSWORD)


def test_enabling_an_account_revives_neither_sessions_nor_invitation(site):
    teacher, idle = site["Teacher"], site["Trainee"]
    teacher.post_form("/settings/users/reset", name="Fellow")
    code = read_invitation_code(teacher)
    for name in ("Trainee", "Fellow"):
        teacher.post_form("/settings/users/access", name=name, disabled="yes")
        teacher.post_form("/settings/users/access", name=name)
    assert idle.get("/cases").status_code == 302
    site.app.test_client().post_form("/login?form=code", 400, code=code, password=NEW_PASSWORD)
    assert "Needs a password reset" in teacher.get_text("/settings/users")
    site.sign_in("Trainee")


def test_password_change_revokes_tokens(site):
    trainee = site["Trainee"]
    headers = trainee.create_token("cases")
    trainee.post_form("/account/password", current=site.password, password=NEW_PASSWORD)
    assert site.app.test_client().get("/api/v1/cases", headers=headers).status_code == 401


def test_promotion_does_not_revive_tokens_lost_by_demotion(site):
    teacher = site["Teacher"]
    teacher.post_form("/settings/users/role", name="Fellow", role="teacher")
    headers = site["Fellow"].create_token("metrics")
    for role in ("trainee", "teacher"):
        teacher.post_form("/settings/users/role", name="Fellow", role=role)
    assert teacher.get("/metrics", headers=headers).status_code == 401


def test_password_reset_from_another_process_clears_the_lockout(site, run_cli):
    client = site.app.test_client()
    for status in (*[400] * 5, 429):
        client.post_form("/login", status, username="Trainee", password="wrong")
    output = run_cli("users", "--data", site.store.data_directory, "--reset", "Trainee")[1]
    client.post_form("/login?form=code", 303, code=output.split()[-1], password=NEW_PASSWORD)
    site.sign_in("Trainee", NEW_PASSWORD)
