"""Steps under the errors of an unseen microscope, and the confidence that is reported."""

from copy import copy

import numpy as np
import pytest
from tests.surgery.observation_builder import (
    CENTRE,
    PX_PER_MM,
    ROUTINE,
    UNUSUAL,
    SyntheticCase,
    replace_instruments,
)

from phacobox.constants import INSTRUMENTS
from phacobox.surgery.findings import TRACKING_NOTICES
from phacobox.surgery.observations import BASE_FRAME_DTYPE, Observations
from phacobox.surgery.steps.adaptation import CorrectedCase, cross_validate
from phacobox.surgery.steps.priors import load_default_priors
from phacobox.surgery.steps.timeline import Step, compute_accuracy


def build_case(plan, fps=1):
    return SyntheticCase(plan[-1][2] + 5, fps).add_steps(plan)


def get_steps(plan):
    return [Step(*step[:3]) for step in plan]


def measure_accuracy(case, plan, **options):
    return compute_accuracy(get_steps(plan), case.compute_findings(**options).steps, case.times_s)


def test_sleeves_classified_as_an_injector():
    plan = replace_instruments(
        ROUTINE, phaco="lens_injector", irrigation_aspiration="lens_injector"
    )
    case = build_case(plan).set_lens_state([190, 305])
    assert measure_accuracy(case, plan) > 0.95
    assert case.compute_findings().tracks["phaco"].time_s[[0, -1]].tolist() == [100, 194]


@pytest.mark.parametrize("bias", [(0, 0, 0), (0, 3, 0), (0, 0, 1.5)])
def test_lens_state_separates_the_two_aspirations_when_the_insertion_is_cut(bias):
    plan = [*ROUTINE[:7], ("remove_viscoelastic", 266, 298, ["irrigation_aspiration"])]
    plan += [("close_wounds", 302, 320, ["cannula"])]
    assert measure_accuracy(build_case(plan).set_lens_state([190, 265], bias), plan) > 0.95


def test_a_constant_lens_state_is_no_evidence():
    assert measure_accuracy(build_case(ROUTINE).set_lens_state([-2, -1]), ROUTINE) > 0.97


def test_a_stained_capsule_and_a_late_main_incision():
    fills = [("inject_anterior_chamber", s, s + 5, ["cannula"]) for s in (10, 19, 28, 37)]
    plan = [("wounds", 2, 6, ["blade"]), *fills, ("wounds", 46, 51, ["blade"])]
    plan += [(name, start + 19, end + 19, held) for name, start, end, held in ROUTINE[3:]]
    assert measure_accuracy(build_case(plan), plan) > 0.95


def test_a_video_at_three_times_the_speed():
    plan = [(name, start / 3, end / 3, held) for name, start, end, held in ROUTINE]
    assert measure_accuracy(build_case(plan).set_lens_state([63, 102]), plan) > 0.93


@pytest.mark.parametrize(("offset_mm", "follows_eye"), [(7, False), (3.6 + 1j, True)])
def test_a_speculum_or_iris_hook_is_no_instrument(offset_mm, follows_eye):
    case = build_case(ROUTINE, fps=5)
    centre = CENTRE + 25 * np.sin(case.times_s / 7)
    expected = case.set_eye(centre).compute_findings()
    position = (centre if follows_eye else CENTRE) + offset_mm * PX_PER_MM
    actual = case.show("sponge", position, case.times_s % 4 < 2).compute_findings()
    assert actual.steps == expected.steps and actual.tracks.keys() == expected.tracks.keys()
    assert actual.step_metrics == expected.step_metrics


def test_a_routine_case_is_confident_and_well_tracked():
    findings = build_case(ROUTINE).set_lens_state([190, 305]).compute_findings()
    assert min(findings.confidences) >= 0.8 and findings.tracking_quality == "good"
    assert findings.notices[:1] != [TRACKING_NOTICES["limited"]]


def test_an_ambiguous_clip_is_doubtful_until_a_person_sets_it():
    case = build_case([("hydrodissection", 2, 14, ["cannula"])], fps=5)
    findings = case.compute_findings()
    assert max(findings.confidences) < 0.8 and "doubtful" in findings.notices[0]
    confirmed = case.compute_findings(findings.steps)
    assert set(confirmed.confidences) == {None} and not confirmed.notices


def test_poor_tracking_leaves_instrument_metrics_unmeasured():
    case, rng = SyntheticCase(60, 10), np.random.default_rng(0)
    for name in INSTRUMENTS:
        tips = CENTRE + rng.uniform(0, 450, 600) * np.exp(7j * rng.random(600))
        case.show(name, tips, rng.random(600) < 0.4, score=0.6)
    findings = case.compute_findings([("phaco", 0, 60)])
    assert findings.tracking_quality == "poor" and TRACKING_NOTICES["poor"] in findings.notices
    for row in findings.step_metrics:
        assert row.idle_s is row.instrument_insertions is row.tip_path_mm is row.near_iris_s is None
        assert row.pupil_mm == 7
    tips = [row for row in findings.metrics if row.landmark in INSTRUMENTS]
    assert tips and all(row.seen_pct is row.path_px is row.insertions is None for row in tips)


def test_an_operation_whose_instruments_are_mostly_missed_is_poorly_tracked():
    plan = [(name, start, start + (end - start) / 5, held) for name, start, end, held in ROUTINE]
    assert build_case(plan).compute_findings().tracking_quality == "poor"


def test_unit_priors_are_used_only_if_they_win_on_held_out_cases():
    default = load_default_priors()

    def adapt(plan, count):
        case = CorrectedCase(build_case(plan).frames, get_steps(plan), default)
        return cross_validate([case, *(copy(case) for _ in range(count - 1))], default)

    adaptation = adapt(UNUSUAL, 3)
    assert adaptation.adapted_accuracy > adaptation.default_accuracy
    later = [(name, start * 1.1, end * 1.1, held) for name, start, end, held in UNUSUAL]
    case = build_case(later)
    assert (
        measure_accuracy(case, later)
        < 0.9
        < measure_accuracy(case, later, step_priors=adaptation.priors)
    )
    assert adapt(ROUTINE, 3).priors is None and adapt(UNUSUAL, 2) is None


def test_observations_load_with_and_without_the_later_columns(tmp_path):
    case = SyntheticCase(3, 1).set_lens_state([0.5, 1.5])
    case.build_observations().save(file := tmp_path / "observations.npz")
    assert Observations.load(file).frames["lens_state"].argmax(axis=1).tolist() == [0, 1, 2]
    arrays = {k: v for k, v in np.load(file).items() if k not in ("lens_state", "is_repeat")}
    assert arrays["frames"].dtype == BASE_FRAME_DTYPE
    np.savez(file, **arrays)
    frames = Observations.load(file).frames
    assert np.isnan(frames["lens_state"]).all() and frames["time_s"].tolist() == [0, 1, 2]
