import numpy as np
import pytest

from phacobox.constants import DETECTION_THRESHOLD, INSTRUMENTS, LENS_STATES
from phacobox.vision import yolact
from phacobox.vision.segmenter import _rank_classes
from phacobox.vision.yolact import INSTRUMENT_ANCHOR, YolactInstance


def make_instrument(presence, **probabilities):
    kinds = np.array([probabilities.get(name, 0.0) for name in INSTRUMENTS])
    return YolactInstance(INSTRUMENT_ANCHOR, presence, (0, 0), np.ones((2, 2)), kinds)


@pytest.mark.parametrize(("name", "second"), [("forceps", "forceps"), ("phaco", "cannula")])
def test_only_forceps_are_expected_in_both_hands(name, second):
    assert _rank_classes(make_instrument(1.0, cannula=0.3, **{name: 0.7}), {name})[0][0] == second


def test_low_presence_hides_a_detection_but_an_uncertain_class_does_not():
    assert (
        _rank_classes(make_instrument(0.99, cannula=0.4, forceps=0.3, blade=0.3), set())[0][1]
        >= DETECTION_THRESHOLD
    )
    assert _rank_classes(make_instrument(0.65, cannula=1.0), set())[0][1] < DETECTION_THRESHOLD


def test_observations_follow_the_lens_state(simulated_video, simulated_observations):
    frames = simulated_observations.frames
    expected = {
        "capsulorhexis": "cataract",
        "irrigation_aspiration": "empty",
        "close_wounds": "iol",
    }
    for step, start_s, end_s in simulated_video.script.steps:
        if step in expected:
            states = frames["lens_state"][(frames["time_s"] > start_s) & (frames["time_s"] < end_s)]
            assert np.mean(states.argmax(axis=1) == LENS_STATES.index(expected[step])) > 0.9
            np.testing.assert_allclose(states.sum(axis=1), 1, atol=0.01)


def test_a_model_without_lens_state_channels_gives_none():
    cells = np.ones((2, 2, yolact.CELL_CHANNELS), np.float32)
    assert yolact.decode_lens_state(cells) == pytest.approx([1 / 3] * 3)
    assert yolact.decode_lens_state(cells[..., : yolact.LENS_STATE.start]) is None
