import av
import cv2
import numpy as np
import pytest
from tests.capture.test_format_correction import EYE, compute_mean_error

from phacobox.capture.format_correction import FormatCorrector
from phacobox.config.schema import CaptureSettings
from phacobox.video.concat import Clip, concatenate
from phacobox.video.frame import Frame
from phacobox.video.reader import VideoReader
from phacobox.video.seek import make_interval_reader
from phacobox.video.writer import open_video_writer


@pytest.mark.parametrize("squeeze", [1, 2])
@pytest.mark.parametrize(("name", "axis"), [("side-by-side", 1), ("top-and-bottom", 0)])
def test_every_reader_of_a_3d_file_gets_its_left_view(tmp_path, name, axis, squeeze):
    size = (640 // squeeze, 360) if axis else (640, 360 // squeeze)
    views = [cv2.resize(view, size) for view in (EYE, np.roll(EYE, 14, axis=1))]
    both, file = np.concatenate(views, axis), tmp_path / "3d.mp4"
    live_frame = Frame(av.VideoFrame.from_ndarray(both, "rgb24"), 0)
    FormatCorrector(CaptureSettings()).correct_frame(live_frame)
    with open_video_writer(file, both.shape[1::-1]) as write:
        for number in range(30):  # a title
            write(np.zeros_like(both), number / 30)
        for second in range(1, 8):
            write(both, second)
    video = VideoReader([file])
    concatenate([Clip(file)], stored := tmp_path / "stored.mp4", simulated=False)
    frames = [
        live_frame,
        list(video.read_frames())[-1],
        next(make_interval_reader([file], [0.0])(3, 4)),
        list(VideoReader([stored]).read_frames())[-1],
    ]
    # A replayed frame is not cropped twice.
    FormatCorrector(CaptureSettings(layout="side_by_side")).correct_frame(frames[1])
    assert all(compute_mean_error(frame.to_rgb(), EYE) < 4 for frame in frames)
    assert video.notices == [f"The video is {name} 3D: its left view was analysed."]
