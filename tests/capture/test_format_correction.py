import av
import cv2
import numpy as np
import pytest

from phacobox.capture.format_correction import FormatCorrector
from phacobox.config.schema import CaptureSettings
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.video.frame import Frame
from phacobox.video.reader import VideoReader

EYE = EyeRenderer(1).render(Scenario(1).get_scene(40)).rgb


def run_corrector(decoded, **settings):
    corrector = FormatCorrector(CaptureSettings(**settings))
    for second in range(3):
        image = corrector.correct_frame(Frame(decoded, second))
    return corrector.applied, Frame(image.to_video_frame(), 0).to_rgb()


def to_yuv_frame(rgb):
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24").reformat(format="yuv420p")


def to_mjpeg_frame(rgb):
    packet = av.Packet(cv2.imencode(".jpg", rgb[..., ::-1])[1].tobytes())
    return av.CodecContext.create("mjpeg", "r").decode(packet)[0]


def compute_mean_error(one, other):
    return np.abs(one.astype(int) - other).mean()


@pytest.mark.parametrize("delivered", [to_yuv_frame, to_mjpeg_frame])
def test_clean_frame_is_unchanged(delivered):
    applied, rgb = run_corrector(delivered(EYE))
    assert applied == [] and compute_mean_error(rgb, EYE) < 2.5


def test_limited_range_labelled_as_full_is_corrected():
    barred = np.pad(EYE[:, 80:-80], ((0, 0), (80, 80), (0, 0)))
    applied, rgb = run_corrector(
        to_mjpeg_frame((16 + barred * (219 / 255)).round().astype(np.uint8))
    )
    assert (
        applied == ["levels corrected"]
        and rgb[:, :60].max() <= 2
        and compute_mean_error(rgb, barred) < 3
    )
    assert run_corrector(to_mjpeg_frame(barred))[0] == []


def test_unflagged_interlacing_is_detected():
    woven = EYE.copy()
    woven[1::2] = np.roll(EYE, 8, axis=1)[1::2]
    applied, rgb = run_corrector(to_yuv_frame(woven))
    assert applied == ["deinterlaced"] and compute_mean_error(rgb, EYE) < 0.6 * compute_mean_error(
        woven, EYE
    )
    assert run_corrector(to_yuv_frame(woven), scan="progressive")[0] == []


@pytest.mark.parametrize("squeeze", [1, 2])
def test_side_by_side_3d_gives_the_left_view_in_its_own_shape(squeeze):
    views = [cv2.resize(v, (640 // squeeze, 360)) for v in (EYE, np.roll(EYE, 14, axis=1))]
    applied, rgb = run_corrector(to_yuv_frame(np.hstack(views)))
    assert applied == ["left view of 3D"] and compute_mean_error(rgb, EYE) < 3


def test_4k_is_downscaled_to_full_hd():
    assert run_corrector(to_yuv_frame(cv2.resize(EYE, (3840, 2160))))[1].shape == (1080, 1920, 3)


def test_real_surgery_needs_no_correction(real_data):
    for clip in (real_data / "clips").glob("*.mp4"):
        corrector = FormatCorrector(CaptureSettings())
        for frame in VideoReader([clip]).read_frames():
            corrector.correct_frame(frame)
            assert corrector.applied == []
