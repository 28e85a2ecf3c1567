"""Each sign against what is known to be mistaken for it, on true masks."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tests.flag_fixtures import make_simulated_eye, render_sign
from tools.flags.frames import make_frame

from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.simulator.scenario import SimulatedInstrument, get_unit_vector
from phacobox.surgery.complications.kinds import KINDS, PROLAPSE, RUPTURE, VITREOUS
from phacobox.surgery.complications.scores import THRESHOLDS
from phacobox.vision.signs.eye_crop import CROP_PX, EyeCrop
from phacobox.vision.signs.measure import measure_signs

SIZE, MIDDLE = (CROP_PX, CROP_PX), np.array([160, 160])


def make_eye(seed=0, tools=()):
    return make_simulated_eye(seed, tools, SIZE)


def make_eye_crop(eye, rgb=None):
    masks = (x.astype(np.uint8) for x in (eye.pupil, eye.limbus, eye.tools))
    return EyeCrop(eye.rgb if rgb is None else rgb, *masks, np.zeros(SIZE, np.uint8))


def compute_risks(eye_crop):
    sizes = measure_signs(0.0, eye_crop)["size"][0, :, 0]
    return {kind: float(size) / THRESHOLDS[kind] for kind, size in zip(KINDS, sizes, strict=True)}


def list_flagged_kinds(eye_crop):
    return [kind for kind, risk in compute_risks(eye_crop).items() if risk >= 1]


def compute_limbus_radius(eye):
    return np.sqrt(eye.limbus.sum() / np.pi)


def draw_blob(eye, colour, at=1.12):
    centre = (MIDDLE + get_unit_vector(200) * at * compute_limbus_radius(eye)).astype(int)
    return cv2.circle(eye.rgb.copy(), centre, 22, colour, cv2.FILLED)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(5))
def test_each_sign_raises_its_own_risk_on_every_iris_colour(kind, seed):
    """The masks are those of the healthy eye, as when the network rounds a peak off."""
    eye = make_eye(seed)
    assert list_flagged_kinds(make_eye_crop(eye)) == []
    assert list_flagged_kinds(make_eye_crop(eye, render_sign(eye, kind, seed))) == [kind]


@pytest.mark.parametrize("name", ["cannula", "irrigation_aspiration", "forceps", "phaco"])
@pytest.mark.parametrize("degrees", [0, 77, 200])
def test_an_instrument_raises_no_flag(name, degrees):
    assert (
        list_flagged_kinds(
            make_eye_crop(
                make_eye(
                    tools=[SimulatedInstrument(name, get_unit_vector(degrees) * -2.5, degrees)]
                )
            )
        )
        == []
    )


def test_the_edge_of_a_tool_that_the_network_missed_is_no_tear():
    missed = make_eye(tools=[SimulatedInstrument("lens_injector", np.array([-2.5, 0]), 0)])
    assert compute_risks(make_eye_crop(make_eye(), missed.rgb))[RUPTURE] < 1


def test_the_round_capsulorhexis_is_no_tear():
    eye = make_eye()
    rgb = cv2.circle(eye.rgb.copy(), MIDDLE, 46, (90, 30, 15), 1, cv2.LINE_AA)
    assert compute_risks(make_eye_crop(eye, rgb))[RUPTURE] < 1


@pytest.mark.parametrize("colour", [(170, 15, 20), (110, 10, 12), (60, 30, 130), (255, 255, 255)])
def test_blood_ink_and_glare_are_not_iris(colour):
    assert compute_risks(make_eye_crop(make_eye(), draw_blob(make_eye(), colour)))[PROLAPSE] == 0


def test_brown_counts_only_where_it_leaves_the_limbus():
    brown = (88, 44, 30)
    assert compute_risks(make_eye_crop(make_eye(), draw_blob(make_eye(), brown)))[PROLAPSE] > 1
    assert (
        compute_risks(make_eye_crop(make_eye(), draw_blob(make_eye(), brown, at=1.4)))[PROLAPSE]
        == 0
    )


@pytest.mark.parametrize("kind", [PROLAPSE, RUPTURE])
def test_a_sign_that_the_network_takes_for_a_tool_is_still_found(kind):
    eye = make_eye()
    rgb = render_sign(eye, kind)
    changed = cv2.dilate((rgb != eye.rgb).any(axis=2).view(np.uint8), np.ones((2, 2)))
    assert list_flagged_kinds(replace(make_eye_crop(eye, rgb), tools=changed)) == [kind]


@pytest.mark.parametrize("squeeze", [0.9, 0.8, 0.7])
def test_a_tilted_eye_is_not_deformed(squeeze):
    eye_crop = make_eye_crop(make_eye())
    tilt = cv2.getRotationMatrix2D((160, 160), 30, 1) @ np.array(
        [[1, 0, 0], [0, squeeze, 160 * (1 - squeeze)], [0, 0, 1]]
    )
    parts = {
        name: cv2.warpAffine(getattr(eye_crop, name), tilt, SIZE, borderMode=cv2.BORDER_REPLICATE)
        for name in ("rgb", "pupil", "limbus")
    }
    assert list_flagged_kinds(replace(eye_crop, **parts)) == []


@pytest.mark.parametrize("rows", [70, 110, 150, 200])
def test_a_cut_off_eye_is_not_deformed(rows):
    eye_crop = make_eye_crop(make_eye())
    for image in (eye_crop.rgb, eye_crop.pupil, eye_crop.limbus):
        image[:rows] = 0
    eye_crop.out_of_frame[:rows] = 1
    assert list_flagged_kinds(eye_crop) == []
    assert np.isnan(compute_risks(eye_crop)[VITREOUS]) == (rows > 150)


def test_no_sign_is_measured_without_an_eye(segmenter):
    analysis = FrameAnalyser(segmenter).analyse_frame(
        make_frame(np.full((360, 640, 3), 128, np.uint8))
    )
    assert np.isnan(analysis.risks["size"]).all()


@pytest.mark.parametrize(("fps", "scored"), [(30, 5), (12, 5), (2, 2)])
def test_five_frames_a_second_are_scored_whatever_the_rate(segmenter, fps, scored):
    rgb = np.zeros((64, 64, 3), np.uint8)
    analyses = FrameAnalyser(segmenter).analyse_frames(
        make_frame(rgb, 7 + i / fps) for i in range(fps)
    )
    assert sum(len(analysis.risks) for analysis in analyses) == scored


@given(st.integers(0, 2**32))
def test_any_masks_give_sizes_or_not_measured(seed):
    rng = np.random.default_rng(seed)

    def mask():
        centre, axes = rng.integers(0, CROP_PX, 2), rng.integers(0, rng.choice([9, 130, 400]), 2)
        return cv2.ellipse(
            np.zeros(SIZE, np.uint8), centre, axes, rng.uniform(0, 99), 0, 360, 1, -1
        )

    rgb = cv2.resize(rng.integers(0, 256, (rng.integers(1, 300), 99, 3), np.uint8), SIZE)
    limbus = make_eye_crop(make_eye()).limbus if seed % 2 else mask()
    with np.errstate(all="raise", under="ignore"):
        row = measure_signs(0.0, EyeCrop(rgb, mask(), limbus, mask(), mask() * (seed % 3 == 0)))
    assert not (row["size"] < 0).any() and not np.isinf(row["size"]).any()
    assert np.isfinite(row["place"]).all()
