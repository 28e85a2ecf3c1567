import numpy as np
import pytest
from tests.surgery.observation_builder import ROUTINE, SyntheticCase, build_from_scenario

from phacobox.simulator.scenario import Scenario
from phacobox.surgery.steps.online import OnlineStepDetector


def test_the_provisional_step_follows_a_routine_case():
    case, detector = SyntheticCase(393, 5).add_steps(ROUTINE), OnlineStepDetector()
    estimates = [detector.update(row) for row in case.frames]
    for name, start_s, end_s, _ in ROUTINE:
        assert estimates[round((start_s + end_s) / 2 * 5)] == name
    assert estimates[5 * 5] is None and estimates[290 * 5] is None
    assert detector.restart_time_s is None


@pytest.mark.parametrize("simulated", [False, True])
def test_the_next_operation_is_noticed(simulated):
    case = (
        build_from_scenario(Scenario(2, 60))
        if simulated
        else SyntheticCase(393, 5).add_steps(ROUTINE)
    )
    second = case.frames.copy()
    second["time_s"] += case.duration_s + 10
    detector = OnlineStepDetector()
    for row in np.concatenate([case.frames, second]):
        detector.update(row)
    incision_s = case.duration_s + 10 + (0 if simulated else 10)
    assert detector.restart_time_s == pytest.approx(incision_s, abs=2)


def test_a_long_pause_and_a_widened_wound_are_no_new_operation():
    later = [(name, a + 320, b + 320, tools) for name, a, b, tools in ROUTINE[7:]]
    plan = [*ROUTINE[:9], ("wounds", 580, 585, ["blade"]), *later]
    detector = OnlineStepDetector()
    for row in SyntheticCase(715, 4).add_steps(plan).frames:
        detector.update(row)
    assert detector.restart_time_s is None
