"""H.264 encoding, in hardware if available."""

import logging
import math
from collections.abc import Sequence
from fractions import Fraction

import av

from phacobox.video.frame import VideoPacket
from phacobox.video.i420 import LIMITED_RANGE, I420Image
from phacobox.video.writer import BT709, TIME_BASE

SOFTWARE_ENCODER = "libx264"
# In order of preference. A forced keyframe must be an IDR frame, so that a segment decodes alone.
ENCODER_OPTIONS = {
    "h264_nvenc": {"preset": "p4", "tune": "ll", "forced-idr": "1", "delay": "0"},
    "h264_qsv": {"preset": "veryfast", "forced_idr": "1", "async_depth": "1"},
    "h264_nvmpi": {},  # in the FFmpeg builds for Jetson
    "h264_v4l2m2m": {},
    "libx264": {"preset": "ultrafast", "tune": "zerolatency", "crf": "23", "forced-idr": "1"},
}
X264_PARAMETERS = "cabac=1:deblock=1:scenecut=0"
FULL_HD_PIXELS = 1920 * 1080
FRAME_RATE = 30

log = logging.getLogger(__name__)


def list_encoders(requested: str) -> list[str]:
    """The software encoder is always last, so that recording never depends on hardware."""
    hardware = list(ENCODER_OPTIONS)[:-1] if requested == "auto" else [requested]
    available = av.codecs_available - {SOFTWARE_ENCODER}
    return [name for name in hardware if name in available] + [SOFTWARE_ENCODER]


def compute_bit_rate(size: tuple[int, int], megabits_at_full_hd: float) -> int:
    """Smaller frames need more bits per pixel."""
    return round(megabits_at_full_hd * 1e6 * math.pow(size[0] * size[1] / FULL_HD_PIXELS, 0.7))


def open_encoder(
    names: Sequence[str], template: I420Image, megabits: float
) -> av.VideoCodecContext:
    """Return the first of `names` that opens."""
    for name in names[:-1]:
        try:
            return _open_named_encoder(name, template, megabits)
        except av.FFmpegError:
            log.debug("The %s encoder failed to open", name)
    return _open_named_encoder(names[-1], template, megabits)


def encode_frame(
    encoder: av.VideoCodecContext, image: I420Image, time_s: float, is_keyframe: bool
) -> list[VideoPacket]:
    frame = image.to_video_frame()
    frame.pts, frame.time_base = round(time_s / TIME_BASE), TIME_BASE
    if is_keyframe:
        frame.pict_type = av.video.frame.PictureType.I
    return encoder.encode(frame)


def configure_encoder(context: av.VideoCodecContext, template: I420Image) -> None:
    context.width, context.height = template.size
    context.time_base, context.framerate = TIME_BASE, Fraction(FRAME_RATE)
    context.colorspace, context.color_range = template.colour_space, LIMITED_RANGE
    context.color_primaries = context.color_trc = BT709
    context.max_b_frames = 0  # so that a recording can be cut at any keyframe


def _open_named_encoder(name: str, template: I420Image, megabits: float) -> av.VideoCodecContext:
    encoder = av.CodecContext.create(name, "w")
    assert isinstance(encoder, av.VideoCodecContext)
    configure_encoder(encoder, template)
    encoder.pix_fmt = "nv12" if name == "h264_qsv" else "yuv420p"
    encoder.gop_size = 2 * FRAME_RATE  # never reached: a keyframe is forced each second
    bit_rate = compute_bit_rate(template.size, megabits)
    options = {**ENCODER_OPTIONS[name], "maxrate": str(bit_rate), "bufsize": str(bit_rate)}
    if name == SOFTWARE_ENCODER:
        encoder.thread_count = 1
        options["x264-params"] = X264_PARAMETERS
    else:
        encoder.bit_rate = bit_rate * 3 // 4
    encoder.options = options
    encoder.open()
    return encoder
