"""Jitter is not movement, and neither are dropouts, wrong frames, pans or zooms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tests.surgery.observation_builder import CENTRE, PX_PER_MM, SyntheticCase
from tools.steps import known_paths

from phacobox.surgery.metrics.smoothness import compute_spectral_arc_length
from phacobox.surgery.metrics.trajectory import build_trajectory
from phacobox.video.images import read_image

SPEED = 80  # px/s, around a circle of that radius


def build_circular_motion(fps=30, duration_s=10):
    case = SyntheticCase(duration_s, fps)
    return case.show("phaco", CENTRE + SPEED * np.exp(1j * case.times_s))


@pytest.mark.parametrize("fps", [15, 30, 60])
@pytest.mark.parametrize("jitter_px", [0, 0.7, 2])
def test_path_length_of_moving_and_static_tip(fps, jitter_px):
    moved = build_circular_motion(fps).add_jitter(jitter_px).measure_landmark("phaco")
    assert moved.path_px == pytest.approx(10 * SPEED, rel=0.03)
    assert moved.path_mm == pytest.approx(moved.path_px / PX_PER_MM, rel=0.001)
    assert moved.max_speed_px_s == pytest.approx(SPEED, rel=0.03 + 0.2 * jitter_px)
    still = SyntheticCase(10, fps).show("phaco", CENTRE).add_jitter(jitter_px)
    assert (
        still.measure_landmark("phaco").path_px < 8 and still.measure_landmark("pupil").path_px < 8
    )


def test_slow_drift_is_still_movement():
    case = SyntheticCase(60)
    assert case.set_eye(CENTRE + 2 * case.times_s).add_jitter(0.5).measure_landmark(
        "pupil"
    ).path_px == pytest.approx(120, rel=0.05)


def test_a_variable_frame_rate():
    case = build_circular_motion(60)
    case.frames = case.frames[
        (np.random.default_rng(0).random(600) < 0.5)
        & ((case.times_s < 5) | (np.arange(600) % 5 > 0))
    ]
    assert case.measure_landmark("phaco").path_px == pytest.approx(10 * SPEED, rel=0.03)


@pytest.mark.parametrize("fps", [15, 30, 60])
@pytest.mark.parametrize(("frames", "off_px"), [(1, 25), (1, 300), (2, 60), (3, 45)])
def test_outliers_do_not_change_path_or_max_speed(fps, frames, off_px):
    case = build_circular_motion(fps)
    clean = case.measure_landmark("phaco")
    case.frames["point"][4 * fps : 4 * fps + frames] += off_px * np.array([0.6, 0.8])
    corrupted = case.measure_landmark("phaco")
    assert corrupted.path_px == pytest.approx(clean.path_px, rel=0.01)
    assert corrupted.max_speed_px_s == pytest.approx(clean.max_speed_px_s, rel=0.03)
    assert corrupted.covered_area_pct == pytest.approx(clean.covered_area_pct, rel=0.02)


@pytest.mark.parametrize("away_s", [0, 0.1, 0.3, 2])
def test_position_jump_adds_no_path(away_s):
    case = SyntheticCase(10)
    case.show("phaco", CENTRE, case.times_s < 4).show(
        "phaco", CENTRE + 120, case.times_s >= 4 + away_s
    )
    row = case.measure_landmark("phaco")
    assert row.path_px == 0 and row.max_speed_px_s < 1
    assert row.insertions == (2 if away_s > 1 else 1)


def test_dropout_reduces_path_and_seen_pct():
    case = build_circular_motion()
    row = case.hide("phaco", case.select_interval(3, 5)).measure_landmark("phaco")
    assert row.path_px == pytest.approx(8 * SPEED, rel=0.03) and row.seen_pct == 80


def test_a_gap_in_the_video_is_not_missing_tracking_and_gives_no_total():
    case = build_circular_motion()
    case.frames = case.frames[~case.select_interval(3, 8)]
    assert case.measure_landmark("pupil").seen_pct == 100
    assert case.measure_landmark("phaco").path_px is case.measure_whole_case().idle_s is None


def test_panning_and_zooming_are_not_hand_movement():
    case = SyntheticCase(10)
    centre, zoom = CENTRE + 100 * np.sin(case.times_s), np.interp(case.times_s, [3, 6], [0.7, 1.2])
    row = (
        case.set_eye(centre, zoom)
        .show("phaco", centre + 100j * zoom)
        .add_jitter(0.3)
        .measure_landmark("phaco")
    )
    assert row.path_mm > 15 and row.path_on_eye_mm < 0.3
    assert case.measure_whole_case().zoom_variation_pct > 15


def test_parts_of_different_resolution_agree_in_millimetres():
    case = build_circular_motion()
    later = case.frames[150:]
    for column in ("size", "picture", "point", "axes"):
        later[column] *= 2
    row = case.measure_landmark("phaco")
    assert row.path_mm == pytest.approx(10 * SPEED / PX_PER_MM, rel=0.03)
    assert row.path_px == pytest.approx(15 * SPEED, rel=0.03)
    assert row.max_speed_mm_s == pytest.approx(SPEED / PX_PER_MM, rel=0.03)
    assert case.measure_whole_case().zoom_variation_pct == 0


@pytest.mark.parametrize("direction", [1, 1j, np.exp(0.6j)])
def test_covered_area_is_the_band_within_five_of_456_pixels(direction):
    case = SyntheticCase(10)
    row = case.show("phaco", CENTRE + 30 * (case.times_s - 5) * direction).measure_landmark("phaco")
    radius = 5 * 960 / 456
    assert row.covered_area_px2 == pytest.approx(300 * 2 * radius + np.pi * radius**2, rel=0.07)
    assert row.covered_area_pct == pytest.approx(100 * row.covered_area_px2 / 960 / 540, rel=0.01)
    assert row.covered_area_on_eye_mm2 == pytest.approx(7.5 * 0.5 + np.pi / 16, rel=0.07)


def test_spectral_arc_length_of_the_reference_profile():
    speed = np.exp(-5 * np.arange(-1, 1, 0.01) ** 2)
    assert compute_spectral_arc_length(speed, 100) == pytest.approx(-1.41403, abs=1e-5)


def test_smoothness_of_intermittent_motion_and_low_fps():
    case = SyntheticCase(10)
    halting = case.show(
        "phaco", CENTRE + SPEED * np.exp(1j * (case.times_s + 0.08 * np.sin(12 * case.times_s)))
    )
    assert build_circular_motion().measure_landmark("phaco").smoothness == pytest.approx(
        -1.41, abs=0.03
    )
    assert halting.measure_landmark("phaco").smoothness < -1.7
    assert build_circular_motion(fps=15).measure_landmark("phaco").smoothness is None


@given(st.integers(0, 10**6), st.integers(0, 200))
def test_path_is_invariant_to_translation_and_time_shift(seed, count):
    rng = np.random.default_rng(seed)
    times_s = np.cumsum(rng.choice([1 / 32, 1 / 16, 1], count, p=[0.8, 0.18, 0.02]))
    positions = np.cumsum(rng.normal(1, 2, count) + 1j * rng.normal(0, 2, count))
    first, second = (
        build_trajectory(times_s, positions, 1),
        build_trajectory(times_s + 512, 300 - positions, 1),
    )
    assert first.distances.sum() == pytest.approx(second.distances.sum(), rel=1e-6)
    assert first.distances.sum() <= 1.01 * np.abs(np.diff(positions)).sum()


@pytest.mark.parametrize("course", ["circle", "still"])
def test_a_real_frame_moved_along_a_known_path(real_data, segmenter, course):
    rgb = read_image(known_paths.find_frames(real_data / "frames/test")[0])
    observations = known_paths.observe_moving_image(rgb, known_paths.PATHS[course], 15, segmenter)
    circle_px = known_paths.compute_true_path_px(known_paths.PATHS["circle"], 15)
    for landmark in ("pupil", "phaco"):
        path_px = known_paths.measure_paths_px(observations)[landmark]
        assert path_px == pytest.approx(circle_px * (course == "circle"), abs=0.05 * circle_px)
