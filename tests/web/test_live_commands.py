"""The live page's commands, in Chromium."""

from playwright.sync_api import expect
from tests.web.browser import click_button, click_link, sign_in


def open_live_page_with_case(page, site):
    sign_in(page, site, "Teacher")
    click_link(page, "Live")
    click_button(page, "Start a case", "Case started")
    expect(page.get_by_role("button", name="Stop the case")).to_be_enabled()


def test_discard_confirmed_after_a_change_of_patient_is_refused(page, site, service):
    open_live_page_with_case(page, site)
    next_case_id = site.add_case()

    def change_patient(route):
        service.status.live.case_id = next_case_id
        route.continue_()

    page.route("**/live/command", change_patient)
    click_button(page, "Discard this case")
    expect(page.get_by_text("the running case has changed")).to_be_visible()
    assert service.commands == ["start"]


def test_second_click_at_the_position_of_stop_starts_no_case(page, site, service):
    open_live_page_with_case(page, site)
    stop_button = page.get_by_role("button", name="Stop the case")
    bounds = stop_button.bounding_box()
    click_button(page, "Stop the case", "Case stopped")
    expect(page.get_by_role("button", name="Start a case")).to_be_enabled()
    assert stop_button.bounding_box() == bounds
    page.mouse.click(bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2)
    assert service.commands == ["start", "stop"]
