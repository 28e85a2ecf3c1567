"""Helpers for tests in Chromium."""

import pytest
from playwright.sync_api import expect

TIMEOUT_MS = 90_000
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--no-pings"]
OFFLINE += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
NO_GPU = ["--disable-gpu", "--disable-software-rasterizer"]  # GPU emulation is slow.
CANVAS_IS_DRAWN = """canvas => canvas.getContext("2d")
    .getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)"""


def sign_in(page, site, name):
    page.goto("/")
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(site.password)
    page.keyboard.press("Enter")
    page.wait_for_url(lambda url: "/login" not in url)


def click_button(page, name, expected_toast=None):
    page.get_by_role("button", name=name, exact=True).click()
    if expected_toast:
        expect(page.locator("#toasts")).to_contain_text(expected_toast)
    page.wait_for_load_state()


def click_link(page, name):
    page.get_by_role("link", name=name, exact=True).click()
    page.wait_for_load_state()  # Event handlers are attached on load.


def wait_until(page, selector, condition):
    """`wait_for_function` uses eval, which the content security policy forbids."""
    for _ in range(TIMEOUT_MS // 100):
        if page.eval_on_selector(selector, condition):
            return
        page.wait_for_timeout(100)
    pytest.fail(f"{selector} never met {condition}")


def open_second_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab
