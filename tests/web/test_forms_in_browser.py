"""Conflicts between two tabs, expired sessions, polling and form defaults, in Chromium."""

from playwright.sync_api import expect
from tests.web.browser import click_button, open_second_tab, sign_in, wait_until


def open_case(page, site, case_id, tab="Review"):
    sign_in(page, site, "Teacher")
    page.goto(f"/cases/{case_id}")
    page.get_by_role("tab", name=tab).click()


def test_conflicting_details_keep_the_input_and_the_other_tabs_changes(page, site):
    case_id = site.add_case(patient="P-1", surgeon="Trainee")
    open_case(page, site, case_id, "Details")
    other = open_second_tab(page)
    other.get_by_role("tab", name="Details").click()
    other.get_by_label("Patient reference").fill("P-2")
    other.get_by_role("combobox", name="Eye").select_option("OS")
    click_button(other, "Save the details", "Details saved")

    page.get_by_role("combobox", name="Surgeon").fill("Fellow")
    for _ in range(2):  # Submitting again does not override the conflict.
        with page.expect_response("**/details") as response:
            click_button(page, "Save the details")
        assert response.value.status == 409
        expect(page.get_by_role("alert")).to_contain_text("Patient reference: P-2; Eye: Left eye")
    expect(page.get_by_role("combobox", name="Surgeon")).to_have_value("Fellow")
    assert site.load_annotations(case_id).surgeon == "Trainee"

    click_button(page, "Apply anyway", "Details saved")
    annotations = site.load_annotations(case_id)
    assert (annotations.surgeon, annotations.patient, annotations.eye) == ("Fellow", "P-2", "OS")


def test_conflicting_regions_show_both_sets(page, site):
    sign_in(page, site, "Engineer")
    page.goto("/settings/input")
    other = open_second_tab(page)
    for tab, left in ((other, "60"), (page, "10")):
        click_button(tab, "Add a region")
        tab.get_by_label("Left").fill(left)
        click_button(tab, "Save the regions", "Regions saved" if tab is other else None)
    expect(page.get_by_role("alert")).to_contain_text("(60%, 0%, 30%, 10%)")
    expect(page.locator("#preview .region")).to_have_count(2)
    assert site.context.config.privacy.blank_regions == [(0.6, 0, 0.3, 0.1)]
    click_button(page, "Apply anyway", "Regions saved")
    assert [region[0] for region in site.context.config.privacy.blank_regions] == [0.1, 0.6]


def test_merge_requires_a_choice_and_names_both_cases(page, site):
    earlier = site.add_case(patient="P-1", eye="OD", surgeon="Fellow")
    case_id = site.add_case(patient="P-2", eye="OS", surgeon="Trainee")
    site["Teacher"].post_form(
        f"/cases/{case_id}/details",
        patient="P-2",
        eye="OS",
        surgeon="Trainee",
        started_at="2026-03-02T15:00",
    )
    open_case(page, site, case_id, "Details")
    choice = page.get_by_label("Merge with")
    expect(choice).to_have_value("")
    expect(choice).to_contain_text("patient P-1, right eye, surgeon Fellow")
    choice.select_option(earlier)
    with page.expect_event("dialog") as confirmation:
        click_button(page, "Merge")
    assert "patient P-1, right eye, surgeon Fellow" in confirmation.value.message
    assert "patient P-2, left eye, surgeon Trainee" in confirmation.value.message
    expect(page.get_by_role("alert")).to_contain_text("differ")


def test_input_survives_signing_in_again(page, site):
    case_id = site.add_case()
    page.clock.install()
    open_case(page, site, case_id)
    comment = page.get_by_label("Comment", exact=True)
    comment.fill("Typed before the timeout")
    other = open_second_tab(page)
    click_button(other, "Sign out")
    other.wait_for_url("**/login")

    click_button(page, "Add comment")
    expect(page.get_by_role("alert")).to_contain_text("Sign in again in another tab")
    page.clock.fast_forward(61_000)
    expect(page.get_by_role("heading", name="You have been signed out")).to_be_visible()
    expect(page.locator("video")).to_be_hidden()

    sign_in(other, site, "Teacher")
    expect(comment).to_be_visible()
    click_button(page, "Add comment", "Comment added")
    assert site.load_annotations(case_id).comments[0].text == "Typed before the timeout"


def test_time_field_follows_the_video_until_it_is_edited(page, site):
    case_id = site.add_case()
    open_case(page, site, case_id)
    page.get_by_text("Add a missed complication").click()
    page.get_by_label("Kind").select_option("vitreous_loss")
    page.get_by_label("Comment", exact=True).fill("Here")
    page.get_by_label("Time of the comment").fill("0:03")
    wait_until(page, "video", "video => video.readyState > 0")
    page.eval_on_selector("video", "video => { video.currentTime = 12 }")
    expect(page.get_by_label("At", exact=True)).to_have_value("0:12.0")
    expect(page.get_by_label("Time of the comment")).to_have_value("0:03")
    click_button(page, "Add", "added")
    assert site.load_annotations(case_id).reviews[0].start_s == 12


def test_export_dialogs_reset_on_every_opening(page, site):
    case_id = site.add_case()
    sign_in(page, site, "Teacher")
    for url, button in (("/cases", "Export metrics"), (f"/cases/{case_id}", "Export")):
        page.goto(url)
        click_button(page, button)
        page.locator("[name=identified]").check()
        page.keyboard.press("Escape")
        click_button(page, button)
        expect(page.locator("[name=identified]")).not_to_be_checked()


def test_case_list_refreshes_and_keeps_the_selection(page, site):
    first = site.add_case()
    with site.store.edit_case(first) as case:
        case.queue_jobs("report")
    page.clock.install()
    sign_in(page, site, "Teacher")
    expect(page.get_by_text("Analysing")).to_be_visible()
    page.locator(f"#case-{first}").check()
    page.get_by_label("Set the surgeon").fill("Fellow")
    with site.store.edit_case(first) as case:
        case.complete_jobs("report")
    second = site.add_case()
    page.clock.fast_forward(5_000)
    expect(page.locator(f"#case-{second}")).not_to_be_checked()
    expect(page.get_by_text("Analysing")).to_have_count(0)
    click_button(page, "Apply", "Updated 1 case")
    assert [site.load_annotations(x).surgeon for x in (first, second)] == ["Fellow", ""]
    expect(page.locator(f"#case-{first}")).not_to_be_checked()


def test_health_page_reports_that_the_unit_is_not_answering(page, site, service):
    page.clock.install()
    sign_in(page, site, "Engineer")
    working = page.get_by_text("Working", exact=True)
    expect(working).to_be_visible()
    page.context.set_offline(True)
    page.clock.fast_forward(5_000)
    expect(page.get_by_role("alert")).to_contain_text("Not answering since")
    expect(working).to_be_hidden()
    page.context.set_offline(False)
    page.clock.fast_forward(5_000)
    expect(working).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
