"""Writes RGB frames as an H.264 MP4 that browsers can play."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer

from phacobox.util.files import atomic_write
from phacobox.util.geometry import Size

TIME_BASE = Fraction(1, 90000)
BT709 = 1  # in each of FFmpeg's colour enumerations


@contextmanager
def open_mp4_output(file: Path, comment: str) -> Iterator[OutputContainer]:
    """The index is written first, so that playback can start during download."""
    options = {"movflags": "+faststart", "video_track_timescale": str(TIME_BASE.denominator)}
    url = f"file:{file.resolve()}"
    try:
        with av.open(url, "w", "mp4", options=options) as output:
            if comment:
                output.metadata["comment"] = comment
            yield output
    except OSError as error:
        if error.filename == url:  # Lets `atomic_write` name the final path.
            raise OSError(error.errno, error.strerror, str(file)) from error
        raise


@contextmanager
def open_video_writer(
    file: Path, size: Size, comment: str = ""
) -> Iterator[Callable[[np.ndarray, float], None]]:
    """Yield `write_frame(rgb, time_s)`. Frames are scaled to `size`, rounded down to even."""
    with atomic_write(file) as temporary_path, open_mp4_output(temporary_path, comment) as output:
        stream = output.add_stream("libx264", 30, {"preset": "superfast", "crf": "22", "bf": "0"})
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.width, encoder.height = size[0] // 2 * 2, size[1] // 2 * 2
        stream.time_base = encoder.time_base = TIME_BASE
        encoder.colorspace = encoder.color_primaries = encoder.color_trc = BT709
        scaler = av.video.reformatter.VideoReformatter()

        def write_frame(rgb: np.ndarray, time_s: float) -> None:
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
            frame = scaler.reformat(
                frame, encoder.width, encoder.height, "yuv420p", dst_colorspace=BT709
            )
            frame.pts, frame.time_base = round(time_s / TIME_BASE), TIME_BASE
            output.mux(stream.encode(frame))

        yield write_frame
        output.mux(stream.encode())
