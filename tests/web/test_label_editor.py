"""The editor's script, in Chromium against the real server."""

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect
from tests.flag_fixtures import fetch_real_models
from tests.web.browser import click_button, open_second_tab, sign_in

from phacobox.config.loader import save_config
from phacobox.constants import CLASSES, PUPIL
from phacobox.labelling.frame_store import FrameStore


def open_editor(page, site):
    address = site["Teacher"].post_form(f"/cases/{site.add_case()}/label", at="20").json["location"]
    sign_in(page, site, "Teacher")
    page.wait_for_url("**/cases")
    page.goto(address)
    expect(page.get_by_role("button", name="Save as finished")).to_be_enabled()
    [frame] = FrameStore(site.store).list_frames()

    def to_screen(x, y):
        box = page.locator("#marks").bounding_box()
        scale = box["width"] / frame.label.size[0]
        return box["x"] + (x + 0.5) * scale, box["y"] + (y + 0.5) * scale

    return frame, to_screen


def save_masks(page, site):
    click_button(page, "Save as finished")
    page.wait_for_url("**/labels")
    return FrameStore(site.store).list_frames()[0].decode_masks()


def compute_iou(one, other):
    return (one & other).sum() / (one | other).sum()


def test_outline_brush_undo_and_class(page, site):
    save_config(site.store.data_directory, {"second_look": {"sam": "off"}})
    frame, to_screen = open_editor(page, site)
    click_button(page, "Clear this mask")
    for angle in np.radians(range(0, 361, 60)):
        page.mouse.click(*to_screen(200 + 80 * np.cos(angle), 150 + 80 * np.sin(angle)))
    page.get_by_role("radio", name="Brush").check()
    page.get_by_role("radio", name="Sponge").check()
    for y in (30, 60):
        page.mouse.move(*to_screen(50, y))
        page.mouse.down()
        page.mouse.move(*to_screen(150, y))
        page.mouse.up()
    page.keyboard.press("z")
    page.get_by_label("It is really a").select_option("other_instrument")

    masks = save_masks(page, site)

    ys, xs = np.indices(frame.label.size[::-1])
    assert compute_iou(masks["pupil"], np.hypot(xs - 200, ys - 150) <= 80) > 0.96
    assert (
        compute_iou(masks["other_instrument"], np.hypot(xs - xs.clip(50, 150), ys - 30) <= 8) > 0.85
    )
    assert "sponge" not in masks and (masks["limbus"] == frame.decode_masks()["limbus"]).all()


def test_frame_finished_in_another_tab_is_neither_overwritten_nor_discarded(page, site):
    save_config(site.store.data_directory, {"second_look": {"sam": "off"}})
    open_editor(page, site)
    finished = save_masks(open_second_tab(page), site)
    click_button(page, "Clear this mask")
    for button in ("Save as finished", "Discard"):
        with page.expect_response(lambda response: response.status == 409):
            click_button(page, button)
        expect(page.get_by_role("alert")).to_contain_text("finished by Teacher")
    expect(page.get_by_role("button", name="Undo")).to_be_enabled()
    [frame] = FrameStore(site.store).list_frames()
    assert frame.label.state == "done" and frame.decode_masks().keys() == finished.keys()


def test_default_tool_is_outline_for_anatomy_and_click_for_instruments(page, site, monkeypatch):
    monkeypatch.setattr("phacobox.web.views.labelling.editor.is_sam_available", lambda _: True)
    monkeypatch.setattr(site.context.sam_cache, "prepare_frame", lambda *_: None)
    open_editor(page, site)
    for label, tool in (("Pupil", "Outline"), ("Forceps", "Click"), ("Limbus", "Outline")):
        page.get_by_role("radio", name=label).check()
        expect(page.get_by_role("radio", name=tool)).to_be_checked()


@pytest.mark.slow
def test_sam_clicks(page, site, simulated_video, request):
    save_config(
        site.store.data_directory, {"second_look": {"models": fetch_real_models(request.config)}}
    )
    _, to_screen = open_editor(page, site)
    painting = simulated_video.painter.render(simulated_video.script.get_scene(20))
    pupil, tools = painting.labels == PUPIL, np.isin(painting.labels, range(2, len(CLASSES)))
    depth = cv2.distanceTransform(pupil.view(np.uint8), cv2.DIST_L2, 3)
    click_button(page, "Clear this mask")
    page.get_by_role("radio", name="Click").check()
    page.mouse.click(*to_screen(*cv2.minMaxLoc(depth)[3]))
    page.get_by_role("radio", name="Brush").check()
    expect(page.locator("#viewport")).to_have_attribute("aria-busy", "false")
    page.mouse.click(*to_screen(20, 20))  # a wrong blob, for a click to take away
    page.get_by_role("radio", name="Click").check()
    page.mouse.click(*to_screen(20, 20), button="right")

    clicked = save_masks(page, site)["pupil"]

    assert compute_iou(clicked & ~tools, pupil) > 0.8 and not clicked[:40, :40].any()
