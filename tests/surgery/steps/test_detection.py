from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.surgery.observation_builder import CENTRE, ROUTINE, SyntheticCase, build_from_scenario

from phacobox.analysis.pipeline import observe_video
from phacobox.constants import INSTRUMENTS, PHACO_STEPS
from phacobox.simulator.scenario import Scenario
from phacobox.surgery.findings import FEW_STEPS_NOTICE, MSICS_NOTICE, find
from phacobox.surgery.steps.detection import detect_steps
from phacobox.surgery.steps.reader import read_steps
from phacobox.surgery.steps.timeline import Step, get_step_indices, validate_steps
from phacobox.video.reader import VideoReader

MSICS = [
    ("wounds", 5, 50, ["blade", "forceps"]),
    ("wounds", 54, 75, ["blade", "forceps"]),
    ("inject_anterior_chamber", 80, 85, ["cannula"]),
    ("capsulorhexis", 90, 125, ["cannula"]),
    ("wounds", 130, 136, ["blade"]),
    ("hydrodissection", 141, 155, ["cannula"]),
    ("nucleus_delivery", 165, 200, ["second_instrument", "forceps"]),
    ("irrigation_aspiration", 210, 290, ["cannula"]),
    ("inject_anterior_chamber", 295, 300, ["cannula"]),
    ("inject_lens", 312, 325, ["forceps"]),
    ("inject_lens", 328, 337, ["second_instrument"]),
    ("remove_viscoelastic", 342, 368, ["cannula"]),
    ("close_wounds", 373, 379, ["cannula"]),
    ("close_wounds", 383, 389, ["cannula"]),
]


def compute_accuracy(expected, found, times_s):
    labels = get_step_indices([Step(*step[:3]) for step in expected], times_s)
    return np.mean((labels == get_step_indices(found, times_s))[labels >= 0])


def detect_plan(plan, fps=5):
    case = SyntheticCase(plan[-1][2] + 5, fps).add_steps(plan)
    steps = detect_steps(case.frames, case.duration_s).steps
    return steps, compute_accuracy(plan, steps, case.times_s)


def shift_plan(plan, by_s=0, pace=1):
    return [(name, (a + by_s) * pace, (b + by_s) * pace, tools) for name, a, b, tools in plan]


def test_one_instrument_means_different_steps_at_different_times():
    steps, _ = detect_plan(ROUTINE)
    assert [step.step for step in steps] == [*PHACO_STEPS[:6], PHACO_STEPS[1], *PHACO_STEPS[6:]]
    assert steps[2] == ("capsulorhexis", 37, 68)
    assert steps[-1] == ("close_wounds", 370, 388)


@pytest.mark.parametrize(
    "plan",
    [
        pytest.param(shift_plan(ROUTINE, pace=4), id="a beginner"),
        pytest.param(shift_plan(ROUTINE[5:], by_s=-99), id="starts late"),
        pytest.param(shift_plan(ROUTINE[8:], by_s=-295), id="starts at the lens"),
        pytest.param(ROUTINE[:6], id="ends early"),
        pytest.param(ROUTINE[:6] + shift_plan(ROUTINE[7:], by_s=-60), id="no cortex removal"),
        pytest.param(
            [
                *ROUTINE[:7],
                ("phaco", 275, 320, ["phaco", "second_instrument"]),
                *shift_plan(ROUTINE[6:], by_s=120),
            ],
            id="back to phaco",
        ),
        pytest.param(
            [*ROUTINE[:3], ("wounds", 33, 36, ["blade"]), *shift_plan(ROUTINE[3:], by_s=4)],
            id="main wound after viscoelastic",
        ),
        pytest.param(
            [
                (*step[:3], [*step[3], "cannula"]) if step[3] == ["irrigation_aspiration"] else step
                for step in ROUTINE
            ],
            id="bimanual",
        ),
    ],
)
def test_other_courses_of_an_operation(plan):
    assert detect_plan(plan)[1] > 0.95


@pytest.mark.parametrize(
    "names", [("phaco", "irrigation_aspiration"), ("irrigation_aspiration", "phaco")]
)
def test_a_microscope_under_which_the_handpieces_look_the_same(names):
    plan = [(*step[:3], [names[1] if t == names[0] else t for t in step[3]]) for step in ROUTINE]
    case = SyntheticCase(393, 5).add_steps(plan)
    findings = case.compute_findings()
    assert findings.technique == "phaco"
    assert compute_accuracy(plan, findings.steps, case.times_s) > 0.95
    assert findings.tracks["phaco"].time_s[[0, -1]] == pytest.approx([100, 195], abs=0.3)


def test_sparse_frames():
    assert detect_plan(ROUTINE, fps=1 / 3)[1] > 0.95


def test_a_speculum_taken_for_a_tool_is_no_evidence():
    case = SyntheticCase(393, 5).add_steps(ROUTINE).show("sponge", CENTRE + 420)
    assert case.compute_findings().steps == detect_plan(ROUTINE)[0]


def test_msics_is_recognised_and_labelled_unvalidated():
    case = SyntheticCase(395, 5).add_steps(MSICS)
    findings = case.compute_findings()
    assert findings.technique == "msics" and MSICS_NOTICE in findings.notices
    assert compute_accuracy(MSICS, findings.steps, case.times_s) > 0.9
    assert "nucleus_delivery" not in {
        step.step for step in case.compute_findings(technique="phaco").steps
    }


def test_a_short_clip_gets_its_step_and_a_caution():
    findings = (
        SyntheticCase(6)
        .add_steps([("phaco", 0, 6, ["phaco", "second_instrument"])])
        .compute_findings()
    )
    assert findings.steps == [("phaco", 0, 6)] and FEW_STEPS_NOTICE in findings.notices


def test_no_tool_no_step():
    assert SyntheticCase(60, 5).compute_findings().steps == []


@pytest.mark.parametrize(("seed", "duration_s"), [(1, 45), (2, 60), (3, 90)])
def test_short_simulated_cases(seed, duration_s):
    scenario = Scenario(seed, duration_s)
    steps = build_from_scenario(scenario).compute_findings().steps
    assert tuple(step.step for step in steps) == PHACO_STEPS
    assert np.abs(np.array([s[1:] for s in steps]) - [s[1:] for s in scenario.steps]).max() < 0.6


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 300), st.sampled_from([0.01, 0.1, 5.0]))
def test_any_evidence_gives_orderly_steps(seed, count, usual_gap_s):
    rng, case = np.random.default_rng(seed), SyntheticCase(count, 1)
    for name in INSTRUMENTS:
        case.show(name, CENTRE, rng.random(count) < rng.random() ** 2)
    times_s = np.cumsum(rng.exponential(usual_gap_s, count))
    case.frames["time_s"] = times_s - times_s[0]
    steps = detect_steps(case.frames, times_s[-1]).steps
    assert validate_steps(steps) == steps
    assert all(a.end_s <= b.start_s for a, b in pairwise(steps))
    assert all(step.end_s <= times_s[-1] for step in steps)


def test_the_simulator_through_the_real_network(simulated_video, simulated_observations):
    findings = find(simulated_observations)
    assert tuple(step.step for step in findings.steps) == PHACO_STEPS
    times_s = simulated_observations.frames["time_s"]
    assert compute_accuracy(simulated_video.script.steps, findings.steps, times_s) > 0.85


def test_the_real_time_lapse(real_data, segmenter):
    video = VideoReader([real_data / "clips/surgery-timelapse.mp4"])
    observations = observe_video(video, segmenter)
    expected = read_steps(real_data / "clips/surgery-timelapse.steps.csv")
    findings = find(observations)
    accuracy = compute_accuracy(expected, findings.steps, observations.frames["time_s"])
    assert accuracy >= 0.85
    assert all(row.path_px is None for row in findings.metrics)
    if accuracy < 0.93:
        pytest.xfail(f"{accuracy:.1%} of the frames are right, and the target is 93%")
