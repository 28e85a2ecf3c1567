from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from tests.surgery.observation_builder import CENTRE, PX_PER_MM, ROUTINE, SyntheticCase

from phacobox.analysis.pipeline import observe_video
from phacobox.constants import CLASS_INDEX, INSTRUMENTS
from phacobox.errors import InputError
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.surgery.findings import (
    NO_EYE_NOTICE,
    SPARSE_NOTICE,
    STEP_TRUNCATED_NOTICE,
    STEPS_OMITTED_NOTICE,
    find,
)
from phacobox.surgery.metrics.case_meter import SUMMED_TIPS
from phacobox.surgery.metrics.definitions import HEADLINE_METRICS, METRICS
from phacobox.surgery.metrics.iris_proximity import is_near_iris
from phacobox.video.reader import VideoReader
from phacobox.video.writer import open_video_writer


def test_time_and_insertions_of_a_routine_case():
    findings = SyntheticCase(400, 10).add_steps(ROUTINE).compute_findings()
    by_step = {row.step: row for row in findings.step_metrics}
    working_s = sum(end - start for _, start, end, _ in ROUTINE)
    assert by_step["all"].idle_s == pytest.approx(378 - working_s, abs=0.5)
    assert by_step["all"].operating_s == pytest.approx(378, abs=0.1)
    assert by_step["all"].instrument_insertions == 15
    assert by_step["inject_anterior_chamber"].duration_s == pytest.approx(4 + 5, abs=0.1)
    assert (by_step["wounds"].idle_s, by_step["wounds"].instrument_insertions) == (5, 3)
    assert by_step["phaco"].tip_path_mm == pytest.approx(2 * 95, rel=0.02)
    paths = [row.tip_path_mm for row in findings.step_metrics]
    assert paths[0] == pytest.approx(sum(path or 0 for path in paths[1:]), rel=0.01)


def test_given_steps_replace_detection():
    case = SyntheticCase(400, 5).add_steps(ROUTINE)
    given = case.compute_findings(
        [("close_wounds", 390, 500), ("phaco", 100, 150), ("wounds", 600, 601)]
    )
    assert given.steps == [("phaco", 100, 150), ("close_wounds", 390, 400)]
    assert given.steps_given and given.notices == [
        STEP_TRUNCATED_NOTICE,
        STEPS_OMITTED_NOTICE.format("Incisions"),
    ]
    path_px = next(m.path_px for m in given.metrics if (m.step, m.landmark) == ("phaco", "phaco"))
    assert path_px == pytest.approx(50 * 40, rel=0.02)
    assert case.compute_findings([("nucleus_delivery", 100, 150)]).technique == "msics"


def test_step_correction_reclassifies_handpiece():
    case = SyntheticCase(400, 5).add_steps(ROUTINE)
    corrected = [("phaco" if s[0] == "irrigation_aspiration" else s[0], *s[1:3]) for s in ROUTINE]
    assert case.compute_findings(corrected).tracks["phaco"].time_s[-1] == pytest.approx(
        265, abs=0.3
    )


def test_untracked_tip_does_not_reduce_total_path():
    case = SyntheticCase(10).add_steps([("phaco", 0, 10, ["phaco", "second_instrument"])])
    assert case.measure_whole_case().tip_path_mm == pytest.approx(20, rel=0.03)
    noise = np.random.default_rng(0).choice([-100, 0, 100], (300, 2))
    case.frames["point"][:, CLASS_INDEX["second_instrument"]] += noise
    assert case.measure_whole_case().tip_path_mm is None


def test_total_path_has_only_validated_tips():
    for name in set(INSTRUMENTS) - {"phaco"}:
        case = SyntheticCase(4).add_steps([("phaco", 0, 4, ["phaco", name])])
        findings = case.compute_findings()
        paths_mm = {
            row.landmark: row.path_on_eye_mm for row in findings.metrics if row.step == "all"
        }
        expected_mm = paths_mm["phaco"] + (paths_mm[name] if name in SUMMED_TIPS else 0)
        assert findings.step_metrics[0].tip_path_mm == pytest.approx(expected_mm, abs=0.02)


def test_a_video_that_is_blurred_throughout_is_not_in_focus():
    case = SyntheticCase(3)
    case.frames["focus"] = 0.25
    assert case.measure_whole_case().in_focus_pct == 0


@pytest.mark.parametrize("repeat_count", [20, 200])
def test_repeated_frames_give_no_motion(repeat_count):
    case = SyntheticCase(10, 20).show("phaco", CENTRE)
    case.frames["is_repeat"] = np.arange(200) % repeat_count > 0
    findings = case.compute_findings()
    whole_case = findings.step_metrics[0]
    assert whole_case.tip_path_mm is whole_case.idle_s is whole_case.instrument_insertions is None
    assert {row.path_px for row in findings.metrics} == {None} and SPARSE_NOTICE in findings.notices
    assert (whole_case.zoom_variation_pct is None) == (repeat_count == 200)


def test_a_doubled_frame_rate_gives_the_same_path_and_no_smoothness():
    case = SyntheticCase(10, 15).add_steps([("phaco", 0, 10, ["phaco"])], sweep_px=80)
    expected = case.measure_landmark("phaco")
    case.frames = case.frames.repeat(2)
    case.frames["time_s"], case.frames["is_repeat"] = np.arange(300) / 30, np.arange(300) % 2
    actual = case.measure_landmark("phaco")
    assert actual.path_px == pytest.approx(expected.path_px) and actual.smoothness is None


def test_eye_seen_is_a_share_of_the_time_with_frames():
    case = SyntheticCase(26, 1)
    case.frames = case.frames[[0, 1, 2, 12, 13, 14, 24, 25]]
    whole_case = case.measure_whole_case()
    assert (whole_case.eye_seen_pct, whole_case.pupil_mm, whole_case.idle_s) == (100, 7, None)


def test_a_total_needs_most_of_its_time_and_an_average_a_quarter():
    case = SyntheticCase(20, 10).show("phaco", CENTRE)
    case.hide("pupil", case.times_s > 10)
    whole_case = case.measure_whole_case()
    assert whole_case.pupil_mm == 7 and whole_case.idle_s == 0
    assert whole_case.near_iris_s is case.measure_landmark("pupil").path_px is None
    assert case.hide("limbus", case.times_s > 10).measure_whole_case().idle_s is None
    whole_case = case.hide("pupil", case.times_s > 4.5).measure_whole_case()
    assert whole_case.pupil_mm is whole_case.pupil_min_mm is None


def test_a_recording_without_the_start_has_no_operating_time():
    steps = [step[:3] for step in ROUTINE]
    case = SyntheticCase(400, 1)
    assert case.compute_findings(steps).step_metrics[0].operating_s == 378
    assert case.compute_findings(steps[5:]).step_metrics[0].operating_s is None


def test_smoothness_is_not_a_headline_metric():
    assert "tip_smoothness" not in HEADLINE_METRICS


def test_view_metrics():
    case = SyntheticCase(20)
    case.set_eye(CENTRE + 2 * PX_PER_MM, pupil_mm=np.where(case.times_s < 14, 8.0, 5.0))
    case.frames["axes"][100, 0] = 20  # one wrong pupil
    case.frames["focus"][case.times_s >= 17] = 0.2
    row = case.measure_whole_case()
    assert (row.off_centre_mm, row.zoom_variation_pct, row.in_focus_pct) == (2, 0, 85)
    assert (row.pupil_mm, row.pupil_min_mm) == (8, 5)


def test_white_to_white_sets_the_scale():
    case = SyntheticCase(5)
    assert case.compute_findings(limbus_mm=12.87).step_metrics[0].pupil_mm == pytest.approx(7.7)
    case.show("phaco", CENTRE + 30 * np.exp(2j * case.times_s)).add_jitter(1)
    paths_mm = [case.measure_landmark("phaco", limbus_mm=mm).path_on_eye_mm for mm in (11.7, 12.87)]
    assert paths_mm[1] == pytest.approx(1.1 * paths_mm[0], rel=0.002)
    for invalid_mm in (0, 117, float("nan")):
        with pytest.raises(InputError, match="white-to-white"):
            case.compute_findings(limbus_mm=invalid_mm)


@pytest.mark.parametrize(
    ("tip_mm", "near"),
    [(0, False), (-2.8j, False), (-3.2j, True), (4.5, True), (4.5j, False), (-7j, False)],
)
def test_near_iris_excludes_wound_sector(tip_mm, near):
    case = SyntheticCase(4).show("phaco", CENTRE + tip_mm * PX_PER_MM, angle_deg=270)
    assert is_near_iris(case.frames[0]).tolist() == [near]
    assert case.measure_whole_case().near_iris_s == (4 if near else 0)


def test_what_was_rarely_seen_is_not_measured_rather_than_zero():
    case = SyntheticCase(30)
    case.show("phaco", CENTRE, np.arange(900) % 20 == 0).hide("pupil", case.times_s > 6)
    for landmark in ("phaco", "pupil"):
        row = case.measure_landmark(landmark)
        assert row.seen_pct > 0
        assert row.path_px is row.max_speed_px_s is row.covered_area_pct is None
    assert case.measure_whole_case().tip_path_mm is None
    assert SyntheticCase(5).measure_whole_case().near_iris_s is None


def test_sparse_frames_give_no_motion():
    findings = SyntheticCase(400, 1 / 3).add_steps(ROUTINE).compute_findings()
    assert SPARSE_NOTICE in findings.notices
    assert {row.path_px for row in findings.metrics} == {None}
    whole = findings.step_metrics[0]
    assert whole.idle_s is whole.instrument_insertions is None and whole.pupil_mm == 7


@pytest.mark.parametrize("frames_with_an_eye", [0, 10])
def test_no_eye_no_metrics(frames_with_an_eye):
    case = SyntheticCase(10).show("phaco", CENTRE)
    for name in ("pupil", "limbus"):
        case.hide(name, slice(frames_with_an_eye, None))
    findings = case.compute_findings([("phaco", 0, 5)])
    assert not findings.eye_seen and findings.notices == [NO_EYE_NOTICE]
    assert findings.metrics == findings.step_metrics == findings.steps == [] and not findings.tracks


@pytest.mark.parametrize("frames", [1, 2, 3, 9])
def test_very_short_input_has_no_path(frames):
    findings = SyntheticCase(frames / 30).show("phaco", CENTRE).compute_findings()
    assert findings.eye_seen and asdict(findings.metrics[0])["path_px"] is None


def test_the_docs_define_every_metric():
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text(encoding="utf-8")
    for name, metric in METRICS.items():
        assert f"| `{name}` | {metric.unit} | {metric.better} | {metric.meaning} |" in page


def test_held_images_in_a_real_file_are_repeats(tmp_path, segmenter):
    scenario, renderer = Scenario(1, 45), EyeRenderer(1)
    images = [renderer.render(scenario.get_scene(time_s)).rgb for time_s in (18, 19)]
    with open_video_writer(file := tmp_path / "held.mp4", renderer.size) as write:
        for index in range(20):
            write(images[index // 10], index / 10)
    observations = observe_video(VideoReader([file]), segmenter)
    is_repeat = observations.frames["is_repeat"]
    assert not is_repeat[[0, 10]].any() and is_repeat.mean() >= 0.75  # the encoder refines a few
    assert find(observations).step_metrics[0].tip_path_mm is None
