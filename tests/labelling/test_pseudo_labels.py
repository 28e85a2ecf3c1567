import numpy as np
import pytest

from phacobox.labelling.pseudo_labels import get_lens_state, label_frame
from phacobox.surgery.steps.timeline import Step
from phacobox.util.geometry import Box
from phacobox.vision.landmarks import InstanceShape
from phacobox.vision.segmenter import Detection

BOX = Box(0, 0, 400, 300)
NO_TIPS = np.zeros((0, 2))


def make_detection(name, rows, columns, point, score=0.95):
    logits = np.full((300, 400), -1, np.float32)
    logits[slice(*rows), slice(*columns)] = 1
    axes = (float(columns[1] - columns[0]),) * 2
    shape = InstanceShape([], np.array(point, float), 0, axes, False, logits, np.eye(3))
    return Detection(name, score, shape)


# The limbus is 200 px wide, so 1 mm is 17 px.
EYE = [
    make_detection("pupil", (100, 200), (150, 250), (200, 150)),
    make_detection("limbus", (50, 250), (100, 300), (200, 150)),
]
CHOPPER = make_detection("second_instrument", (140, 148), (0, 170), (170, 144))
SPECULUM = make_detection("forceps", (0, 20), (0, 40), (40, 10))


def make_sleeve(name, score=0.95):
    return make_detection(name, (150, 300), (190, 220), (205, 150), score)


def label_instruments(instruments, step=None, static_tips=NO_TIPS, later=None):
    masks = label_frame(BOX, EYE + instruments, EYE + (later or instruments), step, static_tips)
    return masks and {name: mask for name, mask in masks.items() if name not in ("pupil", "limbus")}


@pytest.mark.parametrize("predicted", ["lens_injector", "phaco", "cannula"])
@pytest.mark.parametrize(
    ("step", "expected"), [("phaco", "phaco"), ("remove_viscoelastic", "irrigation_aspiration")]
)
def test_corrected_step_names_the_handpiece(predicted, step, expected):
    masks = label_instruments([make_sleeve(predicted), CHOPPER], step)
    assert masks.keys() == {expected, "second_instrument"}
    assert masks[expected].sum() == 150 * 30


@pytest.mark.parametrize("step", [None, "capsulorhexis"])
def test_handpiece_is_ignored_unless_a_step_names_it(step):
    masks = label_instruments([make_sleeve("lens_injector"), CHOPPER], step)
    assert masks.keys() == {"second_instrument", "other_instrument"}
    assert masks["other_instrument"][150:, 190:220].all()


def test_frame_with_missed_handpiece_is_skipped():
    assert label_instruments([CHOPPER], "phaco") is None


def test_static_detection_becomes_background():
    assert label_instruments([SPECULUM], static_tips=np.array([[42, 11]])) == {}
    masks = label_instruments([SPECULUM, CHOPPER])
    assert masks.keys() == {"second_instrument", "other_instrument"}


@pytest.mark.parametrize(
    "later",
    [
        SPECULUM,
        Detection("cannula", 0.95, CHOPPER.shape),
        Detection("second_instrument", 0.6, CHOPPER.shape),
    ],
)
def test_unstable_prediction_is_not_a_label(later):
    assert label_instruments([CHOPPER]).keys() == {"second_instrument"}
    assert label_instruments([CHOPPER], later=[later]) is None


def test_frame_without_stable_anatomy_is_skipped():
    assert label_frame(BOX, [*EYE, CHOPPER], [EYE[1], CHOPPER], None, NO_TIPS) is None


def test_lens_state_follows_the_steps():
    steps = [Step("phaco", 10, 20), Step("inject_lens", 30, 40)]
    states = [get_lens_state(steps, time_s) for time_s in (5, 15, 25, 35, 45)]
    assert states == ["cataract", "cataract", "empty", "", "iol"]
    assert get_lens_state(steps[:1], 25) == get_lens_state([], 25) == ""
