import shutil

from playwright.sync_api import sync_playwright
from tests.flag_fixtures import write_complicated_case
from tests.web.browser import NO_GPU, OFFLINE

FIND_OVERFLOW_SCRIPT = """[...document.querySelectorAll('html, .tile, figure')]
    .filter(box => box.scrollWidth > box.clientWidth).map(box => box.className || 'page')"""


def test_a_report_with_flags_fits_a_phone_and_two_sheets(tmp_path, run_cli):
    video = write_complicated_case(tmp_path / "case.mp4")
    run_cli("analyze", video, "--out", tmp_path, "--sam=off", "--vlm=off")
    with sync_playwright() as playwright:
        executable = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = playwright.chromium.launch(executable_path=executable, args=OFFLINE + NO_GPU)
        page = browser.new_page(viewport={"width": 360, "height": 740})
        page.set_content((tmp_path / "report.html").read_text(encoding="utf-8"))
        assert page.locator(".flag img").count() and page.evaluate(FIND_OVERFLOW_SCRIPT) == []
        assert page.pdf(format="Letter").count(b"/Type /Page\n") in (1, 2)
