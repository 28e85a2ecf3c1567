"""Faults of the recording must not change the findings silently."""

import numpy as np
import pytest
from tests.surgery.observation_builder import ROUTINE, SyntheticCase

from phacobox.constants import LIMBUS, PUPIL
from phacobox.surgery.findings import DISTORTION_NOTICE, GAP_NOTICE


@pytest.mark.parametrize("is_given", [False, True])
def test_clock_step_is_reported_and_not_counted_as_work(is_given):
    def compute_findings(step_s):
        case = SyntheticCase(400, 5).add_steps(ROUTINE)
        case.frames["time_s"] += step_s * (case.times_s >= 150)
        case.duration_s += step_s
        steps = [(x, a + step_s * (a > 150), b + step_s * (b > 150)) for x, a, b, _ in ROUTINE]
        return case.compute_findings(steps=steps if is_given else None)

    clean, stepped = compute_findings(0), compute_findings(600)
    assert GAP_NOTICE.format(600) in stepped.notices
    for expected, actual in zip(clean.step_metrics, stepped.step_metrics, strict=True):
        assert actual.step == expected.step
        for name in ("duration_s", "operating_s", "idle_s", "tip_path_mm"):
            assert getattr(actual, name) == pytest.approx(getattr(expected, name), abs=1)


@pytest.mark.parametrize(
    ("labels", "angle_deg", "expected"),
    [([PUPIL, LIMBUS], 90, True), ([LIMBUS], 0, False), ([PUPIL, LIMBUS], 45, False)],
)
def test_only_a_whole_eye_elongated_along_a_frame_axis_is_reported(labels, angle_deg, expected):
    case = SyntheticCase(10, 5)
    case.frames["axes"][:, labels] *= np.array([1, 0.75], np.float32)
    case.frames["angle_deg"][:, labels] = angle_deg
    assert (DISTORTION_NOTICE in case.compute_findings().notices) == expected
