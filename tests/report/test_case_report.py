import re

import cv2
import numpy as np
import pytest
from tests.surgery.observation_builder import CENTRE, ROUTINE, SyntheticCase

from phacobox.analysis.results import build_result, write_results
from phacobox.report.case_figures import draw_figures
from phacobox.report.figure_archive import FigureArchive
from phacobox.report.rendering import format_duration, render_report
from phacobox.surgery.findings import find


def render_case(observations, **fields):
    findings = find(observations)
    return render_report(
        build_result(observations, findings) | fields, draw_figures(observations, findings)
    )


def get_body(page):
    return page[page.index("<body>") :]


def test_a_simulated_case_from_video_to_page(simulated_observations, tmp_path):
    write_results(tmp_path, simulated_observations, find(simulated_observations))
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "SIMULATED" in page and "Not a medical device" in page
    assert page.count("data:image/jpeg") >= 9 and page.count('trail" d="M') >= 9
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:href|src)="([^"]*)', page)
    )
    # The site shows the same sections under a policy that forbids these.
    assert not re.search(r"<script|<style|\sstyle=|\son\w+=", get_body(page))
    assert len(FigureArchive.load(tmp_path / "figures.zip").images) >= 9


def test_a_key_frame_is_cropped_to_the_eye_with_the_tip_in_place():
    case = SyntheticCase(4).set_eye(CENTRE + 100, zoom=0.5).show("phaco", CENTRE + 100 + 80j)
    still = np.zeros((270, 480, 3), np.uint8)
    still[:30, :200] = 255  # a name burned into the corner
    observations = case.build_observations()
    observations.stills[2.0] = cv2.imencode(".jpg", still)[1].tobytes()
    figures = draw_figures(observations, find(observations))
    key_frame = figures.data["cards"][1]["key_frame"]
    image = cv2.imdecode(np.frombuffer(figures.images[key_frame["picture"]], np.uint8), 0)
    assert image.shape == pytest.approx((160, 160), abs=1) and image.max() < 20
    assert [mark["point"] for mark in key_frame["marks"]] == [[500, 500], None, [500, 750]]


def test_user_text_is_escaped():
    page = render_case(
        SyntheticCase(2).build_observations(notices=["<b>cut</b>"]), surgeon="<script>x</script>"
    )
    assert "<script>" not in page and "&lt;b&gt;cut" in page and "SIMULATED" not in get_body(page)


def test_no_eye_says_so_and_shows_no_numbers():
    page = get_body(render_case(SyntheticCase(2).hide("limbus", slice(None)).build_observations()))
    assert "No eye was found" in page and "<table" not in page and "<svg" not in page


def test_sparse_frames_are_drawn_as_dots_and_not_measured():
    page = get_body(render_case(SyntheticCase(400, 1 / 3).add_steps(ROUTINE).build_observations()))
    assert 'dots" d="M' in page and 'trail" d=' not in page
    assert "too far apart" in page and "Not measured" in page and "None" not in page


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0:00"), (59.6, "1:00"), (3725, "1:02:05"), (None, "–")]
)
def test_format_duration(seconds, text):
    assert format_duration(seconds) == text
