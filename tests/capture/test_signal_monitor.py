import av
import cv2
import numpy as np
import pytest
from tools.soak.videos import SMALL_SIZE, SimulatedPatient, render_drapes, render_scenes

from phacobox.capture.signal_monitor import SignalMonitor
from phacobox.video.frame import Frame
from phacobox.video.reader import VideoReader

RNG = np.random.default_rng(0)


def generate_test_pattern(source):
    graph = av.filter.Graph()
    graph.add(source, "size=1280x720").link_to(graph.add("buffersink"))
    graph.configure()
    return graph.pull().to_ndarray(format="rgb24")


def draw_clock(rgb, time_s):
    return cv2.putText(rgb.copy(), f"12:00:{time_s:04.1f}", (40, 60), 0, 0.8, (255, 255, 255), 2)


def classify_frames(render, seconds=3, monitor=None, start_s=0):
    monitor, times_s = monitor or SignalMonitor(), start_s + np.arange(seconds * 4) / 4
    return [
        monitor.classify_frame(Frame(av.VideoFrame.from_ndarray(render(t), "rgb24"), t))
        for t in times_s
    ]


@pytest.mark.parametrize("source", ["smptebars", "smptehdbars", "pal75bars", "pal100bars"])
def test_colour_bars_are_never_live(source):
    bars = generate_test_pattern(source)
    assert set(classify_frames(lambda t: draw_clock(bars, t), 1)) == {"colour_bars"}


@pytest.mark.parametrize("colour", [(0, 0, 0), (0, 0, 255), (7, 7, 7)])
def test_one_colour_is_no_signal_even_with_a_clock_on_it(colour):
    plain = np.full((720, 1280, 3), colour, np.uint8)
    assert set(classify_frames(lambda t: draw_clock(plain, t), 1)) == {"no_signal"}


def test_a_repeated_frame_is_frozen_after_two_seconds_and_live_again_at_once():
    monitor, still = SignalMonitor(), render_drapes(SMALL_SIZE, 0)
    jitter = lambda t: still + RNG.integers(0, 3, still.shape, np.uint8)  # noqa: E731
    assert classify_frames(jitter, 3, monitor) == ["live"] * 8 + ["frozen"] * 4
    assert set(classify_frames(lambda t: render_drapes(SMALL_SIZE, t), 1, monitor, start_s=3)) == {
        "live"
    }


def test_a_still_scene_with_a_cameras_noise_is_live():
    still = render_drapes(SMALL_SIZE, 0)
    noisy = lambda t: (still + RNG.normal(0, 2.5, (180, 320, 1))).astype(np.uint8)  # noqa: E731
    assert set(classify_frames(noisy)) == {"live"}


def test_a_moment_of_black_is_recorded():
    render = lambda t: render_drapes(SMALL_SIZE, t) * np.uint8(t < 1)  # noqa: E731
    assert classify_frames(render) == ["live"] * 7 + ["no_signal"] * 5


def test_a_small_dim_eye_in_the_dark_is_live():
    monitor = SignalMonitor()
    for time_s, rgb in render_scenes([SimulatedPatient(1, 6)], SMALL_SIZE, 4):
        padded = np.pad(rgb // 3, ((270, 270), (480, 480), (0, 0)))
        assert (
            monitor.classify_frame(Frame(av.VideoFrame.from_ndarray(padded, "rgb24"), time_s))
            == "live"
        )


def test_real_surgery_is_live(real_data):
    for clip in (real_data / "clips").glob("*.mp4"):
        assert set(map(SignalMonitor().classify_frame, VideoReader([clip]).read_frames())) == {
            "live"
        }
