"""Takes the manual's screenshots of the web interface.

python -m tools.site.screenshots DATA_DIR

DATA_DIR is the `demo-unit` directory that `phacobox demo --site` leaves. Its password is changed.
"""

import argparse
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

from phacobox.cli.demo_site import add_accounts
from phacobox.storage.store import Store
from tools.site.web_client import run_server

DOCS = Path(__file__).parents[2] / "docs"


def save_screenshot(page: Page, name: str) -> None:
    page.mouse.move(0, 0)
    page.screenshot(path=DOCS / name)
    small = Image.open(DOCS / name).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, 2)
    small.save(DOCS / name, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    store = Store(parser.parse_args().data, create=False)
    if not all(row["simulated"] for row in store.list_cases()):
        raise SystemExit("only simulated cases may be shown in the docs")
    case = max(store.list_cases(), key=lambda row: (row["surgeon"] == "Trainee", row["started_at"]))
    password = add_accounts(store)
    with run_server(store.data_directory) as url, sync_playwright() as playwright:
        options = ["--disable-background-networking", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options)
        page = browser.new_page(base_url=url, viewport={"width": 1200, "height": 1130})
        page.set_default_timeout(120_000)
        page.goto(f"/cases/{case['id']}")
        page.get_by_label("Name").fill("Trainee")
        page.get_by_label("Password").fill(password)
        page.keyboard.press("Enter")
        page.locator("#time rect.step.phaco").first.click()
        page.keyboard.press("ArrowRight")
        page.evaluate("() => document.activeElement.blur()")
        page.wait_for_timeout(8000)
        save_screenshot(page, "site-case.png")
        page.goto("/progress?step=phaco")
        page.set_viewport_size({"width": 1200, "height": 1090})
        save_screenshot(page, "site-progress.png")


if __name__ == "__main__":
    main()
