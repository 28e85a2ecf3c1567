import cv2
import numpy as np
import pytest
from tests.capture.test_format_correction import EYE, to_yuv_frame

from phacobox.video.content_region import ContentRegionTracker, find_eyepiece_box
from phacobox.video.frame import Frame


def make_eyepiece_frame(size, centre, radius):
    y, x = np.indices(size[::-1])
    light = ((radius - np.hypot(x - centre[0], y - centre[1])) / (0.04 * radius)).clip(0, 1)
    noise = np.random.default_rng(0).normal(10, 3, (*size[::-1], 1))
    rgb = cv2.resize(EYE, size) * light[..., None] + noise
    return to_yuv_frame(rgb.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(
    ("size", "centre", "radius", "box"),
    [
        ((360, 640), (170, 260), 150, (20, 110, 300, 300)),
        ((640, 360), (420, 170), 100, (320, 70, 200, 200)),
        ((360, 640), (180, 300), 200, (0, 100, 360, 400)),
    ],
)
def test_eyepiece_disc_is_the_content_region(size, centre, radius, box):
    assert ContentRegionTracker().update(
        Frame(make_eyepiece_frame(size, centre, radius), 0)
    ) == pytest.approx(box, abs=8)


def test_bright_square_is_not_an_eyepiece():
    square = np.pad(EYE[80:280, 220:420, 0], ((80, 80), (100, 340)))
    assert find_eyepiece_box(square, (640, 360)) is None


def test_transient_frames_do_not_change_the_region():
    disc, whole = make_eyepiece_frame((640, 360), (320, 180), 150), to_yuv_frame(EYE)
    for typical, transient in ((disc, whole), (whole, disc)):
        tracker = ContentRegionTracker()
        frames = [typical] * 4 + [transient] * 2 + [typical]
        assert len({tracker.update(Frame(each, n)) for n, each in enumerate(frames)}) == 1


def test_dimmed_real_frames_have_no_eyepiece(real_data):
    for file in sorted((real_data / "frames/train/images").iterdir())[::6]:
        grey = cv2.imread(str(file), cv2.IMREAD_REDUCED_GRAYSCALE_4)
        assert not any(find_eyepiece_box(grey // divisor, (960, 540)) for divisor in (1, 3, 6))
