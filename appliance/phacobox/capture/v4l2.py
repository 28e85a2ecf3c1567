"""The V4L2 ioctls that FFmpeg does not expose. Layouts are from linux/videodev2.h."""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from phacobox.util.geometry import Size

Number = TypeVar("Number", int, Fraction)


class Ioctl(NamedTuple):
    direction: int  # 2 is _IOR, 3 is _IOWR.
    number: int
    layout: str

    @property
    def request(self) -> int:
        size = struct.calcsize(self.layout)
        return self.direction << 30 | size << 16 | ord("V") << 8 | self.number


QUERYCAP = Ioctl(2, 0, "16s32s32s3I12x")
ENUM_FMT = Ioctl(3, 2, "3I32sI16x")
G_FMT = Ioctl(3, 4, "I4x200s")
ENUMINPUT = Ioctl(3, 26, "I32s3IQ2I16x")
G_INPUT, S_INPUT = Ioctl(2, 38, "i"), Ioctl(3, 39, "i")
G_EDID, S_EDID = Ioctl(3, 40, "3I20xP"), Ioctl(3, 41, "3I20xP")
ENUM_FRAMESIZES = Ioctl(3, 74, "9I8x")
ENUM_FRAMEINTERVALS = Ioctl(3, 75, "11I8x")
S_DV_TIMINGS, QUERY_DV_TIMINGS = Ioctl(3, 87, "132s"), Ioctl(2, 99, "132s")

CAP_VIDEO_CAPTURE, CAP_VIDEO_CAPTURE_MPLANE, CAP_STREAMING = 0x1, 0x1000, 0x04000000
CAP_VIDEO_M2M, CAP_VIDEO_M2M_MPLANE, CAP_DEVICE_CAPS = 0x8000, 0x4000, 0x80000000
CAP_IO_MC = 0x20000000
IN_ST_NO_POWER, IN_ST_NO_SIGNAL, IN_CAP_DV_TIMINGS = 0x1, 0x2, 0x2
BUF_TYPE_VIDEO_CAPTURE, BUF_TYPE_VIDEO_CAPTURE_MPLANE = 1, 9
COLORSPACE_REC709, COLORSPACE_JPEG, COLORSPACE_BT2020, COLORSPACE_DCI_P3 = 3, 7, 10, 12
COLORSPACE_SMPTE240M, QUANTIZATION_FULL_RANGE = 2, 1
YCBCR_ENC_601, YCBCR_ENC_709, YCBCR_ENC_XV709, YCBCR_ENC_SMPTE240M = 1, 2, 4, 8
YCBCR_ENC_BT2020, YCBCR_ENC_BT2020_CONST_LUM = 6, 7
# V4L2_MAP_YCBCR_ENC_DEFAULT. Any other colour space implies YCBCR_ENC_601.
DEFAULT_ENCODINGS = {
    COLORSPACE_REC709: YCBCR_ENC_709,
    COLORSPACE_DCI_P3: YCBCR_ENC_709,
    COLORSPACE_BT2020: YCBCR_ENC_BT2020,
    COLORSPACE_SMPTE240M: YCBCR_ENC_SMPTE240M,
}
# Of colorspace, ycbcr_enc and quantization, in v4l2_pix_format and v4l2_pix_format_mplane.
COLOUR_LAYOUTS = {BUF_TYPE_VIDEO_CAPTURE: "=24xI8xII", BUF_TYPE_VIDEO_CAPTURE_MPLANE: "=16xI162xBB"}
DISCRETE = 1
FULL_HD = 1920, 1080
EDID_BLOCK_BYTES = 128
MAX_ENTRIES = 256  # Bounds an enumeration that a driver never ends.


class VideoInput(NamedTuple):
    number: int
    has_signal: bool  # Valid only while this input is selected.
    has_timings: bool  # True for HDMI and SDI receivers, but not for UVC dongles.


class Colorimetry(NamedTuple):
    ycbcr_encoding: int = 0  # 0 if the driver does not report one.
    full_range: bool | None = None  # None is the default: full for RGB, limited for Y'CbCr.


class TimingsOutOfRangeError(OSError):
    """The receiver has locked on to a mode that it cannot capture. `strerror` describes it."""


class DeviceNode:
    """An open /dev/videoN. Methods raise OSError if their ioctl fails."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def close(self) -> None:
        os.close(self._descriptor)

    def ioctl(self, request: int, argument: bytearray) -> None:
        # Python may copy a buffer of up to 1,024 bytes, and discard the copy if the call fails.
        buffer = argument + bytes(1024)
        try:
            fcntl.ioctl(self._descriptor, request, buffer)
        finally:
            argument[:] = buffer[: len(argument)]

    def query_capabilities(self) -> tuple[str, int]:
        """Return the product name and this node's CAP_* flags."""
        _, card, _, _, device_flags, node_flags = self._call(QUERYCAP)
        name = card.split(b"\0")[0].decode(errors="replace")
        return name, node_flags if device_flags & CAP_DEVICE_CAPS else device_flags

    def list_inputs(self) -> list[VideoInput]:
        no_signal = IN_ST_NO_POWER | IN_ST_NO_SIGNAL
        return [
            VideoInput(number, not status & no_signal, bool(flags & IN_CAP_DV_TIMINGS))
            for number, *_, status, flags in self._enumerate(ENUMINPUT)
        ]

    def get_input(self) -> int:
        return int(self._call(G_INPUT)[0])

    def select_input(self, number: int) -> None:
        if self.get_input() != number:
            self._call(S_INPUT, number)

    def list_formats(self) -> list[str]:
        types = BUF_TYPE_VIDEO_CAPTURE, BUF_TYPE_VIDEO_CAPTURE_MPLANE
        codes = [entry[-1] for kind in types for entry in self._enumerate(ENUM_FMT, kind)]
        return [code.to_bytes(4, "little").decode("latin-1") for code in codes]

    def list_sizes(self, fourcc: str) -> list[Size]:
        """A stepwise or continuous range yields its size nearest to full HD."""
        return [
            (size[0], size[1])
            if kind == DISCRETE
            else (_clamp(FULL_HD[0], *size[0:2]), _clamp(FULL_HD[1], *size[3:5]))
            for _, _, kind, *size in self._enumerate(ENUM_FRAMESIZES, _encode_fourcc(fourcc))
        ]

    def list_frame_rates(self, fourcc: str, size: Size) -> list[Fraction]:
        """A stepwise or continuous range yields its rate nearest to 30 fps."""
        rates = []
        for entry in self._enumerate(ENUM_FRAMEINTERVALS, _encode_fourcc(fourcc), *size):
            kind, *interval = entry[4:9]
            highest, lowest = (Fraction(n, s or 1) for s, n in (interval[:2], interval[2:]))
            rates.append(highest if kind == DISCRETE else _clamp(Fraction(30), lowest, highest))
        return [rate for rate in rates if rate]

    def query_colorimetry(self) -> Colorimetry:
        """Return the colour encoding of the current format."""
        for buffer_type, layout in COLOUR_LAYOUTS.items():
            with suppress(OSError):  # EINVAL for the other buffer type.
                space, encoding, levels = struct.unpack_from(
                    layout, self._call(G_FMT, buffer_type)[1]
                )
                encoding = encoding or (space and DEFAULT_ENCODINGS.get(space, YCBCR_ENC_601))
                levels = levels or (QUANTIZATION_FULL_RANGE if space == COLORSPACE_JPEG else 0)
                return Colorimetry(encoding, levels == QUANTIZATION_FULL_RANGE if levels else None)
        return Colorimetry()

    def query_timings(self) -> bytes:
        timings = bytearray(struct.calcsize(QUERY_DV_TIMINGS.layout))
        try:
            self.ioctl(QUERY_DV_TIMINGS.request, timings)
        except OSError as error:
            if error.errno == errno.ERANGE:  # The driver has filled in what it detected.
                raise TimingsOutOfRangeError(error.errno, describe_timings(timings)) from error
            raise
        return bytes(timings)

    def set_timings(self, timings: bytes) -> None:
        try:
            self._call(S_DV_TIMINGS, timings)
        except OSError as error:
            if error.errno in (errno.ERANGE, errno.EINVAL):
                raise TimingsOutOfRangeError(error.errno, describe_timings(timings)) from error
            raise

    def get_edid_block_count(self, number: int) -> int:
        return int(self._call(G_EDID, number)[2])  # Requesting 0 blocks returns their count.

    def set_edid(self, number: int, edid: bytes) -> None:
        buffer = ctypes.create_string_buffer(edid, len(edid))
        self._call(S_EDID, number, 0, len(edid) // EDID_BLOCK_BYTES, ctypes.addressof(buffer))

    def _call(self, call: Ioctl, *leading: Any) -> tuple[Any, ...]:
        argument = bytearray(struct.calcsize(call.layout))
        zeros = struct.unpack(call.layout, argument)
        struct.pack_into(call.layout, argument, 0, *leading, *zeros[len(leading) :])
        self.ioctl(call.request, argument)
        return struct.unpack(call.layout, argument)

    def _enumerate(self, call: Ioctl, *leading: int) -> Iterator[tuple[Any, ...]]:
        for index in range(MAX_ENTRIES):
            try:
                yield self._call(call, index, *leading)
            except OSError:  # EINVAL past the end, ENOTTY if the ioctl is unsupported.
                return


def parse_timings_size(timings: bytes) -> Size:
    width, height = struct.unpack_from("=2I", timings, 4)
    return width, height


def describe_timings(timings: bytes | bytearray) -> str:
    """Return text such as "1920×1080i50", from struct v4l2_dv_timings."""
    width, height, interlaced, _, clock_hz, *blanking = struct.unpack_from("=4IQ9I", timings, 4)
    frame_pixels = (width + sum(blanking[:3])) * (height + sum(blanking[3:]))
    if not (width and height):
        return "an unknown mode"
    rate = f"{clock_hz * (2 if interlaced else 1) / frame_pixels:.4g}" if clock_hz else ""
    return f"{width}×{height}{'i' if interlaced else 'p'}{rate}"


def _clamp(value: Number, lowest: Number, highest: Number) -> Number:
    return min(max(value, lowest), highest)


def _encode_fourcc(fourcc: str) -> int:
    return int.from_bytes(fourcc.encode("latin-1"), "little")
