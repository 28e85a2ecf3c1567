import base64
import csv
import html
import io
import re
import time
from datetime import datetime, timedelta

import av
import cv2
import numpy as np
import pytest
from tests.web.test_cases import BIOMETRY

from phacobox.analysis.eye_region import EyeRegionMask
from phacobox.cases.editing import set_case_date
from phacobox.cases.pseudonymisation import RESULT_ALLOWLIST, pseudonymise_result
from phacobox.config.loader import CONFIG_FILE, save_config
from phacobox.constants import LIMBUS
from phacobox.storage.annotations import CaseComment
from phacobox.surgery.observations import Observations, create_empty_frames
from phacobox.surgery.result_schema import CaseResult
from phacobox.video.frame import Frame

PRIVATE = {"patient": "MRN-778899", "comments": [CaseComment(start_s=1, end_s=1, text="Mrs Doe")]}
IDENTIFIERS = ("MRN-778899", "Doe", "Mar 2026", "2026-03")
LEFT_HALF = {"privacy": {"blank_regions": [(0, 0, 0.5, 1)]}}


def decode_frames(clip):
    with av.open(io.BytesIO(clip)) as container:
        assert [stream.type for stream in container.streams] == ["video"]
        assert "creation_time" not in container.metadata | container.streams[0].metadata
        return {round(f.time, 1): f.to_ndarray(format="gray") for f in container.decode()}


def extract_images(page):
    jpegs = map(base64.b64decode, re.findall(r'data:image/jpeg;base64,([^"]+)', page))
    return [cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE) for jpeg in jpegs]


def crop_left_third(image):
    return image[:, : image.shape[1] // 3]


def test_clip_is_masked_and_original_is_unchanged(site):
    case_id, teacher = site.add_case(**PRIVATE), site["Teacher"]
    directory = site.store.get_case_directory(case_id).path
    seen = Observations.load(directory / "observations.npz")
    seen.frames["score"][(seen.frames["time_s"] > 10.95) & (seen.frames["time_s"] < 11.45)] = 0
    seen.save(directory / "observations.npz")
    save_config(site.store.data_directory, LEFT_HALF)
    before = {file.name: file.read_bytes() for file in directory.iterdir()}

    with teacher.post_form(f"/cases/{case_id}/clip", start="0:10", end="0:12") as response:
        frames, name = decode_frames(response.data), response.headers["Content-Disposition"]
    assert len(frames) == 21 and frames[0].shape == (640, 640)
    assert [at_s for at_s, grey in frames.items() if grey.max() < 24] == [1.0, 1.1, 1.2, 1.3, 1.4]
    assert crop_left_third(frames[0]).max() < 24 and frames[0][200:440, 400:].mean() > 40
    code = re.fullmatch(r"attachment; filename=phacobox-clip-(\w{8})\.mp4", name)[1]
    assert [event.case_id for event in site.context.audit.find_events(9, code)[0]] == [case_id]

    with teacher.post_form(
        f"/cases/{case_id}/clip", start="11", end="11.2", identified="yes"
    ) as response:
        whole = decode_frames(response.data)[0]
    assert whole.shape == (360, 640) and crop_left_third(whole).mean() > 40
    assert "with patient details" in site.list_events()[-1].detail
    assert {file.name: file.read_bytes() for file in directory.iterdir()} == before


def test_reports_are_pseudonymised_by_default(site):
    case_id, teacher = site.add_case(**PRIVATE), site["Teacher"]
    save_config(site.store.data_directory, LEFT_HALF)
    url = f"/cases/{case_id}/report"
    file, printed = teacher.post_form(url).text, teacher.get_text(url)
    assert not any(text in file + printed for text in IDENTIFIERS) and case_id not in file
    assert "Pseudonymised" in file and "anonym" not in (file + printed).lower()
    assert len(extract_images(file)) > 4
    assert all(crop_left_third(image).max() < 24 for image in extract_images(file))
    named = teacher.post_form(url, identified="yes").text
    assert all(text in named for text in IDENTIFIERS[:3])
    assert all(crop_left_third(image).mean() > 40 for image in extract_images(named))


def test_shared_example_is_masked_for_trainees(site):
    case_id, trainee = site.add_case(example=True), site["Trainee"]
    url = f"/cases/{case_id}"
    image = re.search(rf'"({url}/pictures/.+?)"', site["Teacher"].get_text(url))[1]
    save_config(site.store.data_directory, LEFT_HALF)
    assert "/pictures/" not in trainee.get_text(url) and trainee.get(image).status_code == 403
    deadline_s = time.monotonic() + 300
    while "<video" not in trainee.get_text(url) and time.monotonic() < deadline_s:
        time.sleep(0.5)
    with trainee.get(f"{url}/video") as shared, site["Teacher"].get(f"{url}/video") as whole:
        frames = decode_frames(shared.data).values()
        assert whole.data == site.store.get_case_directory(case_id).find_video().read_bytes()
    assert len(frames) == 450
    assert all(crop_left_third(grey).max() < 24 < grey[:, 400:].max() for grey in frames)
    assert all(grey[:, -20:].max() < 24 for grey in frames)  # where nobody marked a region


def test_former_region_masks_earlier_cases_until_deleted(site):
    earlier, engineer = site.add_case(), site["Engineer"]
    engineer.post_form("/settings/input/regions", left=0, top=0, width=50, height=100)
    engineer.post_form("/settings/input/regions")
    later = site.add_case()
    set_case_date(site.store, later, datetime.now().astimezone() + timedelta(days=1))

    def is_blanked(case_id):
        with site["Teacher"].post_form(
            f"/cases/{case_id}/clip", start="10", end="10.2"
        ) as response:
            clip = decode_frames(response.data)[0]
        images = extract_images(site["Teacher"].post_form(f"/cases/{case_id}/report").text)
        [all_alike] = {crop_left_third(image).max() < 24 for image in (clip, *images)}
        return all_alike

    assert is_blanked(earlier) and not is_blanked(later)
    listed = re.search(r'name="region" value="(.+?)"', engineer.get_text("/settings/input"))[1]
    engineer.post_form("/settings/input/regions/forget", region=html.unescape(listed))
    assert not is_blanked(earlier)
    engineer.post_rejected("/settings/input/regions/forget", region=html.unescape(listed))


def test_exports_are_refused_with_invalid_config(site):
    case_id = site.add_case()
    (site.store.data_directory / CONFIG_FILE).write_text("[privacy]\nblank_regions = 3\n")
    for url in ("clip", "report"):
        assert "error" in site["Teacher"].post_rejected(
            f"/cases/{case_id}/{url}", 409, start="1", end="2"
        )
    assert "Reset the bad settings" in site["Engineer"].get_text("/settings")
    site["Engineer"].post_form("/settings/reset")
    site["Teacher"].post_form(f"/cases/{case_id}/report")


@pytest.mark.parametrize("tidy", ["", "yes"])
def test_metrics_csv_has_values_and_no_identifiers(site, tidy):
    case_id = site.add_case(durations={"phaco": 77}, surgeon="Trainee", **PRIVATE)
    site.add_case(surgeon="Fellow")
    text = site["Teacher"].post_form("/cases/metrics.csv?surgeon=Trainee", tidy=tidy).text
    rows = list(csv.DictReader(io.StringIO(text)))
    assert {(row["case"], row["surgeon"]) for row in rows} == {(case_id, "Trainee")}
    phaco = next(row for row in rows if row["step"] == "phaco")
    assert phaco["value" if tidy else "duration_s"] == "77"
    assert not any(identifier in text for identifier in IDENTIFIERS)


def test_api_is_pseudonymised_by_default(site):
    case_id, bearer = site.add_case(**PRIVATE), site["Teacher"].create_token("cases")
    site["Teacher"].post_form(f"/cases/{case_id}/steps", step="phaco", start="10", end="30")
    api_client = site.app.test_client()
    for url in ("/api/v1/cases", f"/api/v1/cases/{case_id}"):
        assert not any(text in api_client.get_text(url, headers=bearer) for text in IDENTIFIERS)
        assert "MRN-778899" in api_client.get_text(f"{url}?identified=yes", headers=bearer)
    assert api_client.get(url, headers=bearer).json["result"]["steps"][0]["end_s"] == 30
    assert site.list_events()[-1][1:4] == ("Teacher", "read the results by API", case_id)


def test_vlm_text_and_unknown_fields_are_removed():
    flag = {"vlm": {"reason": "I read DOE, J."}, "reason": "The VLM said “I read DOE, J.”"}
    result = {"flags": [flag], "limbus_measured": False, "limbus_mm": 11.7, "added_later": "DOE"}
    assert "DOE" not in str(pseudonymise_result(result))


def test_every_result_field_is_classified():
    identifying = {"date", "flags", "limbus_mm", "fingerprint", "biometry", "lens"}
    assert CaseResult.__annotations__.keys() - set(RESULT_ALLOWLIST) == identifying


def test_biometry_and_side_leave_only_in_identified_exports(site):
    case_id, teacher = site.add_case(**PRIVATE), site["Teacher"]
    teacher.post_form(f"/cases/{case_id}/biometry", **BIOMETRY | {"w2w_mm": "12.3"})
    report, api = f"/cases/{case_id}/report", f"/api/v1/cases/{case_id}"
    api_client, bearer = site.app.test_client(), teacher.create_token("cases")
    for identified, query in ((False, {}), (True, {"identified": "yes"})):
        pages = (
            teacher.post_form(report, **query).text,
            teacher.get_text(report, query_string=query),
        )
        for page in pages:
            assert [text in page for text in ("of 12.3&nbsp;mm", "Right eye")] == [identified] * 2
        result = api_client.get(api, headers=bearer, query_string=query).json["result"]
        assert ("lens" in result, result["limbus_mm"] == 12.3) == (identified, identified)


def make_eye_frames(times_s, centre, seen=slice(None)):
    frames = create_empty_frames(len(times_s))
    frames["time_s"], frames["point"][:, LIMBUS], frames["axes"][:, LIMBUS] = times_s, centre, 100
    frames["score"][seen, LIMBUS] = 1
    return frames


def test_unanalysed_frame_is_blank():
    field = EyeRegionMask(make_eye_frames([1.0, 1.1, 1.2, 5.0], (320, 180), [0, 1, 3]), [])
    shown = [at_s for at_s in (0.9, 1.0, 1.05, 1.1, 1.15, 1.2, 3, 5, 5.1) if field.get_box(at_s)]
    assert shown == [1.0, 1.05, 1.1, 5]
    assert field.get_box(1.0) == (245, 105, 150, 150)


@pytest.mark.parametrize("seed", range(20))
def test_marked_region_is_fully_masked(seed):
    rng = np.random.default_rng(seed)
    left, top, width, height = *rng.integers(0, 250, 2), *rng.integers(5, 110, 2)
    rgb = np.zeros((360, 640, 3), np.uint8)
    rgb[top : top + height, left : left + width] = (255, 0, 255)
    frame = Frame(av.VideoFrame.from_ndarray(rgb).reformat(format="yuv420p"), 0.0)
    frames = make_eye_frames([0.0], (left + rng.integers(-40, 40), top + rng.integers(-40, 40)))
    region = left / 640, top / 360, width / 640, height / 360
    side_px = int(rng.choice([48, 384, 640]))
    assert EyeRegionMask(frames, []).crop_frame(frame, side_px).max() > 100
    assert EyeRegionMask(frames, [region]).crop_frame(frame, side_px).max() < 12
