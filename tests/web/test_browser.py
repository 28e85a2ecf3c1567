"""Each role's workflow, in Chromium against the real server."""

import re

import av
import pytest
from playwright.sync_api import expect
from tests.web.browser import CANVAS_IS_DRAWN, click_button, click_link, sign_in, wait_until

from phacobox.service.ipc.messages import LiveAlert

NEW_PASSWORD = "another handful of words"
# Elements that are off screen, and selects and file inputs that are narrower than their content.
FIND_CLIPPED = """() => [...document.querySelectorAll("a, button, input, select, .list td, .card")]
    .filter(x => x.checkVisibility() && !x.closest(".scroll, .skip, svg"))
    .filter(x => {
        const { right, width } = x.getBoundingClientRect();
        return right > innerWidth || (x.matches(".field > select, [type=file]") && width < 280);
    }).map(x => x.outerHTML.slice(0, 80))"""


def test_trainee_workflow(page, site, simulated_video):
    site.add_case(surgeon="Teacher", example=True)
    case_id = site.add_case([("iris_prolapse", 30.0, 33.0)], surgeon="Trainee")
    phaco_s = next(start for name, start, _ in simulated_video.script.steps if name == "phaco")
    sign_in(page, site, "Trainee")
    page.get_by_text("1 flag to review").click()
    page.wait_for_url(f"**/cases/{case_id}")

    page.locator("#time rect.step.phaco").press("Enter")
    expect(page.locator("#now-step")).to_have_text("Phaco")
    assert page.eval_on_selector("video", "v => v.currentTime") == pytest.approx(phaco_s, abs=0.01)
    wait_until(page, ".screen canvas", CANVAS_IS_DRAWN)
    page.get_by_label("Masks").uncheck()
    page.get_by_label("Tip trails").uncheck()
    assert not page.eval_on_selector(".screen canvas", CANVAS_IS_DRAWN)

    page.locator("#time rect.flagged").click()
    expect(page.get_by_label("Time of the comment")).to_have_value("0:30.0")
    page.get_by_label("Comment", exact=True).fill("Only a reflection")
    click_button(page, "Dismiss", "dismissed")
    click_button(page, "Add comment", "Comment added")
    assert [(c.start_s, c.text) for c in site.load_annotations(case_id).comments] == [
        (30, "Only a reflection")
    ]

    page.get_by_role("tab", name="Review").press("ArrowRight")
    phaco = page.locator(".steps tbody tr").nth(4)
    phaco.get_by_label("End").fill("0:44")
    click_button(page, "Save the steps")
    expect(page.get_by_role("alert")).to_contain_text("before Phaco ends")
    phaco.get_by_label("Start").fill("0:17")
    phaco.get_by_label("End").fill("0:21")
    click_button(page, "Save the steps", "Steps saved")
    expect(page.locator("#baseline tr", has_text="Phaco").locator("td").first).to_have_text("0:04")
    assert page.eval_on_selector("video", "v => v.currentTime") == 30

    click_button(page, "Export")
    page.get_by_label("Clip of").select_option(label="Incisions")
    with page.expect_download() as download:
        click_button(page, "Download the clip")
    with av.open(str(download.value.path())) as clip:
        assert clip.streams.video[0].width == clip.streams.video[0].height

    click_link(page, "Compare")
    expect(page.get_by_role("link", name="Shared example")).to_be_visible()
    click_button(page, "Play both")
    wait_until(
        page, "[data-spans] video", "v => v.paused && v.currentTime > 20.9 && v.currentTime < 25"
    )
    click_link(page, "Progress")
    page.get_by_role("combobox", name="Step").select_option("phaco")
    expect(page.get_by_role("heading", name="Learning curves: Phaco")).to_be_visible()
    expect(page.get_by_role("link", name="Settings")).to_have_count(0)


def test_teacher_workflow(page, site, service, simulated_video):
    first, _ = site.add_case(), site.add_case()
    sign_in(page, site, "Teacher")
    page.get_by_label("Select all of Mon 2 Mar 2026").check()
    page.get_by_label("Set the surgeon").fill("trainee")
    click_button(page, "Apply", "Updated 1 case")
    page.get_by_role("cell", name="Trainee").click()
    page.wait_for_url(f"**/cases/{first}")

    page.get_by_text("Add a missed complication").click()
    page.get_by_label("Kind").select_option("capsule_rupture")
    click_button(page, "Add", "Posterior capsule rupture: added")
    page.get_by_role("tab", name="Rate").click()
    page.get_by_role("group", name="Sculpting").get_by_label("4").check()
    click_button(page, "Save the rating", "Rating saved")
    page.get_by_role("tab", name="Details").click()
    click_button(page, "Attach biometry")
    page.get_by_label("Right eye (OD)").check()
    for box, value in zip(
        page.locator("#biometry [inputmode]").all(),
        ["24", "4.5", "4.2", "0.2", "180", "5", "193", "12"],
        strict=True,
    ):
        box.fill(value)
    click_button(page, "Attach", "Biometry attached")
    expect(page.get_by_role("heading", name="Predicted lens position")).to_be_visible()
    annotations = site.load_annotations(first)
    assert (annotations.surgeon, annotations.is_retention_exempt, annotations.limbus_mm) == (
        "Trainee",
        True,
        12,
    )
    click_link(page, "Print")
    expect(page.get_by_text("Confirmed by Teacher")).to_be_visible()
    assert 1 <= len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 2

    click_link(page, "Live")
    click_button(page, "Start a case", "Case started")
    live = service.status.live
    live.step, live.landmarks = "capsulorhexis", {"forceps": (0.5, 0.5)}
    live.alerts, live.alerting = [LiveAlert(kind="near_iris", time_s=3)], ["near_iris"]
    expect(page.get_by_role("alert")).to_have_text("Phaco tip near the iris")
    expect(page.get_by_text("Capsulorhexis")).to_be_visible()
    wait_until(page, ".screen canvas", CANVAS_IS_DRAWN)
    click_button(page, "Stop the case", "Case stopped")

    click_link(page, "Cases")
    click_button(page, "Upload a recording")
    page.locator("[name=video]").set_input_files(simulated_video.file)
    click_button(page, "Upload", "Uploaded")
    page.get_by_role("tab", name="Details").click()
    click_button(page, "Delete the case", "deleted")
    click_link(page, "Settings")
    click_link(page, "Audit log")
    expect(page.get_by_role("row").nth(2)).to_contain_text("Deleted")


def test_engineer_workflow(page, site, service):
    case_id = site.add_case()
    page.set_viewport_size({"width": 820, "height": 1180})
    sign_in(page, site, "Engineer")
    click_link(page, "Users")
    page.get_by_label("Name").fill("Colleague")
    click_button(page, "Invite")
    code = page.locator(".secret").inner_text()
    click_button(page, "Sign out")
    click_link(page, "enter your code")
    for label, typed in (
        ("Your code", code),
        ("New password", NEW_PASSWORD),
        ("Repeat the password", NEW_PASSWORD),
    ):
        page.get_by_label(label).fill(typed)
    click_button(page, "Save and sign in")

    click_link(page, "choose how long video is kept")
    page.get_by_label("While there is disk space").check()
    click_button(page, "Save the rule", "saved")
    click_link(page, "Input")
    expect(page.locator("#preview img")).to_be_visible()
    box = page.locator("#preview").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.1, box["y"] + box["height"] * 0.1)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + box["height"] * 0.3, steps=3)
    page.mouse.up()
    click_button(page, "Save the regions", "Regions saved")
    config = site.context.config
    assert config.privacy.blank_regions == [pytest.approx((0.1, 0.1, 0.4, 0.2), abs=0.01)]
    assert config.retention.rule == "by_space"
    service.status.live.eye_in_view = True
    expect(page.get_by_text("The preview is paused")).to_be_visible()
    expect(page.locator("#preview img")).to_be_hidden()

    click_link(page, "Models")
    page.get_by_label("Address").fill("https://vlm.invalid/v1")
    click_button(page, "Ask for approval", "until a teacher approves")
    page.goto(f"/cases/{case_id}")
    expect(page.get_by_text("not open to engineers")).to_be_visible()


def test_pages_fit_a_phone(page, site, service):
    case_id = site.add_case([("iris_prolapse", 30.0, 33.0)], surgeon="Trainee", patient="P-1")
    frame_url = site["Teacher"].post_form(f"/cases/{case_id}/label", at="20").json["location"]
    page.set_viewport_size({"width": 390, "height": 800})
    sign_in(page, site, "Teacher")
    urls = ["/cases", f"/cases/{case_id}", f"/cases/{case_id}/compare", "/progress", "/live"]
    urls += ["/lens", "/labels", frame_url, "/account", "/settings"]
    page.goto("/settings")
    urls += page.eval_on_selector_all(".settings nav a", "links => links.map(x => x.pathname)")
    for url in dict.fromkeys(urls):
        page.goto(url)
        assert page.evaluate(FIND_CLIPPED) == [], url
