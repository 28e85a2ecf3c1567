import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis.strategies import floats

from phacobox.constants import INSTRUMENTS
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import SimulatedInstrument, SimulatedScene
from phacobox.util.geometry import Box
from phacobox.vision.coco_export import segment_image
from phacobox.vision.landmarks import fit_ellipse, measure_shape
from phacobox.vision.segmenter import select_best_detections
from phacobox.vision.yolact import YolactInstance

INPUT = (512, 288)


def compute_angle_difference(a, b, period=360):
    return abs((a - b + period / 2) % period - period / 2)


def measure_mask(drawn, content_box=None, tip=None):
    logits = cv2.resize(drawn.astype(np.float32), (128, 72), interpolation=cv2.INTER_AREA) - 0.5
    return measure_shape(
        YolactInstance(0, 1.0, (0, 0), logits, tip=tip), content_box or Box(0, 0, *INPUT), INPUT
    )


def draw_disc(x, y, radius=80):
    return cv2.circle(np.zeros(INPUT[::-1], np.uint8), (x, y), radius, 1, -1)


@given(floats(30, 400), floats(0.6, 0.9), floats(0, 180), floats(-500, 2000))
def test_an_ellipse_is_recovered_from_its_outline(radius, flatness, degrees, x):
    turns = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    outline = radius * (np.cos(turns) + 1j * flatness * np.sin(turns))
    outline = outline * np.exp(1j * np.radians(degrees)) + x + 300j
    centre, axes, angle = fit_ellipse(np.column_stack([outline.real, outline.imag]))
    assert centre == pytest.approx((x, 300), abs=0.01)
    assert axes == pytest.approx((2 * radius, 2 * radius * flatness), rel=0.02)
    assert compute_angle_difference(angle, degrees, 180) < 0.5


def test_a_notch_does_not_move_the_centre():
    notched = cv2.line(draw_disc(250, 140), (250, 140), (300, 287), 0, 30)
    assert measure_mask(notched).point == pytest.approx((250, 140), abs=1)


def test_an_eye_cut_off_by_the_edge_keeps_its_centre_and_size():
    shape = measure_mask(draw_disc(250, 20))
    assert shape.cut_off
    assert shape.point == pytest.approx((250, 20), abs=3)
    assert shape.axes == pytest.approx((160, 160), abs=7)


def test_shapes_use_frame_coordinates():
    shape = measure_mask(draw_disc(250, 140), Box(100, 0, 1024, 576))
    assert shape.point == pytest.approx((600.5, 280.5), abs=0.7)
    y, x = np.nonzero(shape.render_mask(Box(0, 0, 1224, 576)))
    assert (x.mean(), y.mean()) == pytest.approx((600.5, 280.5), abs=0.7)
    assert len(x) == pytest.approx(np.pi * 160**2, rel=0.02)


def test_a_bent_instrument_points_along_its_distal_segment():
    path = np.array([(400, 287), (300, 140), (220, 140)])
    drawn = cv2.polylines(np.zeros(INPUT[::-1], np.uint8), [path], False, 1, 9)
    assert (
        compute_angle_difference(measure_mask(drawn, tip=np.array([217.0, 140])).angle_deg, 180) < 4
    )


def test_a_small_component_is_removed():
    assert len(measure_mask(draw_disc(250, 140) | draw_disc(30, 30, 8)).contours) == 1


@pytest.mark.parametrize("name", [name for name in INSTRUMENTS if name != "sponge"])
@pytest.mark.parametrize("tip_mm", [(0.3, 2.0), (0.2, -2.2)], ids=["short of", "past the centre"])
def test_the_network_finds_each_tools_tip_and_heading(segmenter, name, tip_mm):
    painting = EyeRenderer(seed=3).render(
        SimulatedScene(np.zeros(2), 0.5, (SimulatedInstrument(name, np.array(tip_mm), 95),))
    )
    detections = select_best_detections(segment_image(painting.rgb, segmenter))
    # Alone and in this pose a tool can get another's name; its tip must be right all the same.
    (shape,) = (found.shape for found in detections.values() if found.name in INSTRUMENTS)
    assert np.linalg.norm(shape.point - painting.points[name]) < 9
    assert compute_angle_difference(shape.angle_deg, 275) < 20
