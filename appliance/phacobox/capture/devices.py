"""Finds V4L2 capture devices and selects their input and mode."""

import errno
import re
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Literal

from phacobox.capture import v4l2
from phacobox.capture.edid import build_edid
from phacobox.constants import MAX_CAPTURE_PIXELS
from phacobox.util.geometry import Size

# V4L2 FourCC to FFmpeg name, in order of preference: raw formats have no compression artefacts.
PIXEL_FORMATS = {
    "NV12": "nv12",
    "YU12": "yuv420p",
    "YUYV": "yuyv422",
    "UYVY": "uyvy422",
    "MJPG": "mjpeg",
    "JPEG": "mjpeg",
    "BGR3": "bgr24",
    "RGB3": "rgb24",
    "H264": "h264",
}
MIN_SMOOTH_FPS, TARGET_FPS = 24, 29.9
COMPRESSED_FORMATS = ("MJPG", "JPEG", "H264")
# USB capture devices, matched against the product name and the by-id link, which has the vendor.
CAPTURE_DEVICE_NAMES = re.compile(
    r"hdmi|(?<![a-z])sdi(?![a-z])|usb[ _0-9.]*capture|cam[ _]link|game[ _]capture|live[ _]gamer"
    "|macrosilicon|magewell|epiphan|inogeni",
    re.IGNORECASE,
)
STANDARD_DEFINITION = {(width, height) for width in (704, 720) for height in (480, 576)}

UnavailableSignal = Literal[
    "off", "no_device", "no_signal", "unsupported_mode", "unsupported_format", "ended"
]
OpenNode = Callable[[Path], v4l2.DeviceNode]


class SourceUnavailableError(Exception):
    def __init__(self, signal: UnavailableSignal, detail: str = "") -> None:
        self.signal, self.detail = signal, detail


@dataclass(frozen=True)
class CaptureDevice:
    path: Path  # From get_stable_path.
    name: str
    is_receiver: bool = False  # Of HDMI or SDI.
    needs_media_links: bool = False  # It streams only once a media-controller pipeline is set up.

    @property
    def is_automatic(self) -> bool:
        """Whether `auto` may select it. Any other device could be a camera that films the room."""
        is_listed = bool(CAPTURE_DEVICE_NAMES.search(f"{self.name} {self.path.name}"))
        return (self.is_receiver or is_listed) and not self.needs_media_links


@dataclass(frozen=True)
class CaptureMode:
    fourcc: str
    size: Size
    fps: Fraction | None = None  # None if the source sets the rate.
    timings: bytes = b""

    def __str__(self) -> str:
        rate = f"{float(self.fps):.4g} fps, " if self.fps else ""
        return f"{self.size[0]}×{self.size[1]}, {rate}{PIXEL_FORMATS[self.fourcc]}"

    def get_pixel_aspect(self, frame_size: Size) -> float:
        """Infer the pixel aspect ratio. Some receivers deliver each field as a frame."""
        width, height = self.size
        is_field = bool(self.timings) and 2 * frame_size[1] == height
        is_narrow = self.size in STANDARD_DEFINITION and frame_size[0] == width
        return (4 / 3 * height / width if is_narrow else 1.0) / (2 if is_field else 1)

    def get_ffmpeg_options(self) -> dict[str, str]:
        width, height = self.size
        options = {"input_format": PIXEL_FORMATS[self.fourcc], "video_size": f"{width}x{height}"}
        return options | ({"framerate": str(self.fps)} if self.fps else {})


def find_devices(
    dev_directory: Path = Path("/dev"), open_node: OpenNode = v4l2.DeviceNode
) -> list[CaptureDevice]:
    """List streaming capture nodes, HDMI receivers first, without metadata and codec nodes."""
    devices = []
    for path in sorted(dev_directory.glob("video*"), key=lambda path: (len(path.name), path.name)):
        with suppress(OSError), closing(open_node(path)) as node:
            name, capabilities = node.query_capabilities()
            captures = capabilities & (v4l2.CAP_VIDEO_CAPTURE | v4l2.CAP_VIDEO_CAPTURE_MPLANE)
            is_codec = capabilities & (v4l2.CAP_VIDEO_M2M | v4l2.CAP_VIDEO_M2M_MPLANE)
            if captures and capabilities & v4l2.CAP_STREAMING and not is_codec:
                is_receiver = any(each.has_timings for each in node.list_inputs())
                needs_links = bool(capabilities & v4l2.CAP_IO_MC)
                stable_path = get_stable_path(path, dev_directory)
                devices.append(CaptureDevice(stable_path, name, is_receiver, needs_links))
    return sorted(devices, key=lambda device: not device.is_receiver)


def get_stable_path(path: Path, dev_directory: Path = Path("/dev")) -> Path:
    """Return the by-id or by-path link to `path`, which survives a change of N in /dev/videoN."""
    links = sorted(dev_directory.glob("v4l/by-*/*"))
    return next((link for link in links if link.resolve() == path), path)


def configure_device(node: v4l2.DeviceNode) -> CaptureMode:
    """Select the input and return the best mode. Raises SourceUnavailableError or OSError."""
    formats = [fourcc for fourcc in PIXEL_FORMATS if fourcc in node.list_formats()]
    if not formats:
        offered = ", ".join(node.list_formats()) or "no format"
        raise SourceUnavailableError("unsupported_format", f"the device offers only {offered}")
    inputs = node.list_inputs()
    if receivers := [each for each in inputs if each.has_timings]:
        timings = _apply_sensed_timings(node, receivers)
        formats = [fourcc for fourcc in PIXEL_FORMATS if fourcc in node.list_formats()] or formats
        return CaptureMode(formats[0], v4l2.parse_timings_size(timings), timings=timings)
    if inputs:
        _select_input_with_signal(node, len(inputs))
    modes = [
        CaptureMode(fourcc, size, fps)
        for fourcc in formats
        for size in node.list_sizes(fourcc) or [v4l2.FULL_HD]  # The driver adjusts the size.
        for fps in node.list_frame_rates(fourcc, size) or (None,)
    ]
    return max(modes, key=_rank_mode)


def _select_input_with_signal(node: v4l2.DeviceNode, input_count: int) -> None:
    selected = node.get_input()
    for index in sorted(range(input_count), key=lambda index: index != selected):
        node.select_input(index)
        if node.list_inputs()[index].has_signal:
            return
    raise SourceUnavailableError("no_signal")


def _apply_sensed_timings(node: v4l2.DeviceNode, receivers: list[v4l2.VideoInput]) -> bytes:
    """Set the detected DV timings, which V4L2 drivers never apply by themselves."""
    failure = SourceUnavailableError("no_signal")
    for receiver in sorted(receivers, key=lambda each: not each.has_signal):
        with suppress(OSError):  # Most cards have a fixed EDID.
            if not node.get_edid_block_count(receiver.number):
                node.set_edid(receiver.number, build_edid())
        node.select_input(receiver.number)
        try:
            timings = node.query_timings()
            node.set_timings(timings)
            return timings
        except v4l2.TimingsOutOfRangeError as error:
            failure = SourceUnavailableError(
                "unsupported_mode", f"the camera sends {error.strerror}"
            )
        except OSError as error:
            if error.errno not in (errno.ENOLINK, errno.ENOLCK):
                raise
    raise failure


def _rank_mode(mode: CaptureMode) -> tuple[float, ...]:
    """Prefer at least 24 fps, then the most pixels up to full HD, then the lowest rate from 30."""
    fps, pixels = float(mode.fps or TARGET_FPS), mode.size[0] * mode.size[1]
    fit = pixels if pixels <= MAX_CAPTURE_PIXELS else MAX_CAPTURE_PIXELS / 2 - pixels / 100
    is_wide = mode.size[0] * 9 == mode.size[1] * 16  # A USB dongle stretches its input to any size.
    size_score = fit * (1.2 if is_wide else 1)
    return min(fps, MIN_SMOOTH_FPS), size_score, min(fps, TARGET_FPS), -round(fps)
