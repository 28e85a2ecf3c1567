"""Tests against drivers faked at the ioctl level. No real device is used."""

import ctypes
import errno
import itertools
import shutil
import struct
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import MagicMock

import av
import numpy as np
import pytest
from tools.soak.videos import write_scenes

from phacobox.capture import v4l2
from phacobox.capture.devices import SourceUnavailableError, configure_device, find_devices
from phacobox.capture.edid import build_edid
from phacobox.capture.sources import DeviceSource
from phacobox.video.colour import BT601, BT709

IOCTLS = {name: call for name, call in vars(v4l2).items() if isinstance(call, v4l2.Ioctl)}
CAPTURES, METADATA, CODEC = 0x04000001, 0x04800000, 0x04008001
USB_2 = {
    "YUYV": {(1920, 1080): [5], (1280, 720): [10], (640, 480): [30]},
    "MJPG": {(1600, 1200): [30], (1920, 1080): [60, 30, 25, 5], (1280, 720): [60, 30]},
}


@dataclass
class FakeDriver(v4l2.DeviceNode):
    card: str = "USB3.0 Capture"
    capabilities: int = CAPTURES
    modes: dict = field(default_factory=lambda: USB_2)
    receiver: bool = False
    source: tuple | None = None
    loaded_edid: bytes = b""
    timings: tuple | None = None
    colour: tuple = (0, 0, 0)  # colorspace, ycbcr_enc, quantization

    def close(self):
        pass

    def ioctl(self, request, argument):
        name, call = next(item for item in IOCTLS.items() if item[1].request == request)
        given = struct.unpack(call.layout, argument)
        try:
            response = getattr(self, name)(*given)
        except IndexError:
            raise OSError(errno.EINVAL, "past the end") from None
        struct.pack_into(call.layout, argument, 0, *response, *given[len(response) :])

    def QUERYCAP(self, *_):
        return b"", self.card.encode(), b"", 0, 0x84A00001, self.capabilities

    def ENUM_FMT(self, index, kind, *_):
        fourcc = list(self.modes if kind == 1 else [])[index]
        return index, kind, 0, b"", int.from_bytes(fourcc.encode(), "little")

    def ENUM_FRAMESIZES(self, index, code, *_):
        return index, code, 1, *list(self.modes[code.to_bytes(4, "little").decode()])[index]

    def ENUM_FRAMEINTERVALS(self, index, code, width, height, *_):
        rate = self.modes[code.to_bytes(4, "little").decode()][width, height][index]
        return index, code, width, height, 1, 1, rate

    def ENUMINPUT(self, index, *_):
        return [(0, b"", 2, 0, 0, 0, 0, 2 * self.receiver)][index]

    def G_INPUT(self, _):
        return (0,)

    def G_FMT(self, kind, _):
        space, encoding, levels = self.colour
        return kind, struct.pack("=12I", *[0] * 6, space, 0xFEEDCAFE, 0, encoding, levels, 0)

    def G_EDID(self, pad, *_):
        return pad, 0, len(self.loaded_edid) // 128

    def S_EDID(self, pad, start, blocks, address):
        self.loaded_edid = ctypes.string_at(address, blocks * 128)
        return ()

    def QUERY_DV_TIMINGS(self, _):
        if not (self.source and self.loaded_edid):
            raise OSError(errno.ENOLINK, "no link")
        return (struct.pack("=3I", 0, *self.source),)

    def S_DV_TIMINGS(self, timings):
        self.timings = v4l2.parse_timings_size(timings)
        return ()


class FakeHost:
    def __init__(self, directory):
        self.dev_directory, self.drivers = directory / "dev", {}
        (self.dev_directory / "v4l/by-id").mkdir(parents=True)
        self._video = write_scenes(directory / "stream.mp4", [1.0])

    def attach_device(self, number, driver, link=None):
        (self.dev_directory / f"video{number}").touch()
        self.drivers[f"video{number}"] = driver
        if link:
            (self.dev_directory / "v4l/by-id" / link).unlink(missing_ok=True)
            (self.dev_directory / "v4l/by-id" / link).symlink_to(f"../../video{number}")

    def open_node(self, path):
        return self.drivers[path.resolve(strict=True).name]

    def create_source(self, device="auto"):
        capture = DeviceSource(device, time.monotonic(), self.dev_directory, self.open_node)
        capture.open_stream = lambda path, mode: av.open(str(self._video))
        return capture


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path)


def test_ioctl_layouts_match_kernel_headers(tmp_path):
    if not (shutil.which("gcc") and Path("/usr/include/linux/videodev2.h").exists()):
        pytest.skip("needs a compiler and the kernel's headers")
    expected = {f"(unsigned) VIDIOC_{name}": call.request for name, call in IOCTLS.items()}
    flags = [
        name
        for name in vars(v4l2)
        if name.startswith(("CAP_", "IN_", "BUF_", "COLORSPACE_", "YCBCR_", "QUANTIZATION_"))
    ]
    expected |= {f"V4L2_{name}": getattr(v4l2, name) for name in flags}
    offsets = {
        "capability, device_caps": "16s32s32s2I",
        "fmtdesc, pixelformat": "3I32s",
        "input, status": "I32s3IQ",
        "frmsizeenum, stepwise.max_height": "7I",
        "frmivalenum, discrete.denominator": "6I",
        "dv_timings, bt.width": "I",
        "edid, edid": "3I20x",
        "dv_timings, bt.hfrontporch": "=5IQ",
        "dv_timings, bt.il_vbackporch": "=5IQ8I",
        "format, fmt": "I4x",
        "pix_format, colorspace": "24x",
        "pix_format, quantization": v4l2.COLOUR_LAYOUTS[1][:-1],
        "pix_format_mplane, colorspace": "16x",
        "pix_format_mplane, quantization": v4l2.COLOUR_LAYOUTS[9][:-1],
    }
    expected |= {f"offsetof(struct v4l2_{k})": struct.calcsize(v) for k, v in offsets.items()}
    checks = "".join(f'_Static_assert({k} == {v}u, "{k}");\n' for k, v in expected.items())
    source = f"#include <stddef.h>\n#include <sys/time.h>\n#include <linux/videodev2.h>\n{checks}"
    subprocess.run(["gcc", "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)


def test_the_edid_conforms():
    assert (
        len(build_edid()) == 256
        and sum(build_edid()[:128]) % 256 == sum(build_edid()[128:]) % 256 == 0
    )
    if not shutil.which("edid-decode"):
        pytest.skip("needs edid-decode")
    checked = subprocess.run(
        ["edid-decode", "--check", "-"], input=build_edid(), capture_output=True
    )
    assert b"conformity: PASS" in checked.stdout, checked.stdout.decode()


def test_only_capture_nodes_are_listed_by_stable_path(host):
    host.attach_device(0, FakeDriver(), "usb-dongle-video-index0")
    host.attach_device(1, FakeDriver(capabilities=METADATA), "usb-dongle-video-index1")
    host.attach_device(10, FakeDriver("encoder", CODEC))
    host.attach_device(11, FakeDriver("bridge", receiver=True))
    found = find_devices(host.dev_directory, host.open_node)
    assert [device.path.name for device in found] == ["video11", "usb-dongle-video-index0"]


@pytest.mark.parametrize(
    ("modes", "best"),
    [
        (USB_2, "1920×1080, 30 fps, mjpeg"),
        (
            {**USB_2, "YUYV": {(1920, 1080): [60, 30], (3840, 2160): [30]}},
            "1920×1080, 30 fps, yuyv422",
        ),
        ({"MJPG": {(1920, 1080): [10], (1280, 720): [25, 50]}}, "1280×720, 50 fps, mjpeg"),
        ({"NV12": {(3840, 2160): [30], (640, 480): [30]}}, "3840×2160, 30 fps, nv12"),
    ],
)
def test_best_mode_is_selected(modes, best):
    assert str(configure_device(FakeDriver(modes=modes))) == best


def test_of_a_range_of_modes_the_nearest_to_1080p30_is_taken():
    class Flexible(FakeDriver):
        def ENUM_FRAMESIZES(self, index, code, *_):
            return [(index, code, 3, 16, 16384, 2, 16, 16384, 2)][index]

        def ENUM_FRAMEINTERVALS(self, index, code, width, height, *_):
            return [(index, code, width, height, 2, 1, 1000, 1, 1)][index]

    assert str(configure_device(Flexible())) == "1920×1080, 30 fps, yuyv422"


@pytest.mark.parametrize("selected", [0, 1, 2])
def test_input_status_is_read_only_while_selected(selected):
    class Analogue(FakeDriver):
        def ENUMINPUT(self, index, *_):
            is_dead = index == self.selected_input != 2
            return [(n, b"", 2, 0, 0, 0, 2 * is_dead, 0) for n in range(3)][index]

        def G_INPUT(self, _):
            return (self.selected_input,)

        def S_INPUT(self, number):
            self.selected_input = number
            return ()

    card = Analogue(modes={"YUYV": {(720, 576): [25]}})
    card.selected_input = selected
    mode = configure_device(card)
    assert card.selected_input == 2
    assert 720 * mode.get_pixel_aspect((720, 576)) == pytest.approx(768)


def test_a_bridge_gets_an_edid_and_the_timings_of_each_source():
    bridge = FakeDriver(modes={"RGB3": {}, "UYVY": {}}, receiver=True)
    with pytest.raises(SourceUnavailableError):
        configure_device(bridge)
    assert bridge.loaded_edid == build_edid()
    for bridge.source in ((1920, 1080), (1280, 720)):
        assert configure_device(bridge).size == bridge.timings == bridge.source


def test_unplugged_device_is_detected_and_reopened(host):
    host.attach_device(0, FakeDriver(), "usb-dongle")
    capture = host.create_source(str(host.dev_directory / "v4l/by-id/usb-dongle"))
    frames = capture.read_frames()
    assert next(frames).frame.size == (320, 180) and not capture.is_blocked(silent_s=2)
    assert capture.is_blocked(silent_s=3)  # Although the node still exists.
    (host.dev_directory / "video0").unlink()
    assert capture.is_blocked(silent_s=2)
    with pytest.raises(SourceUnavailableError) as error:
        next(capture.read_frames())
    assert error.value.signal == "no_device"
    host.attach_device(2, FakeDriver(), "usb-dongle")
    assert len(list(capture.read_frames())) == 5


def test_receiver_is_reopened_when_timings_change(host):
    host.attach_device(0, bridge := FakeDriver(receiver=True, source=(1920, 1080)))
    capture = host.create_source()
    next(frames := capture.read_frames())
    assert not capture.is_blocked(silent_s=2)
    bridge.source = (1280, 720)
    assert capture.is_blocked(silent_s=2)
    frames.close()


def test_auto_cycles_through_capture_devices_only(host):
    for number, card in enumerate(["Integrated Camera", "HDMI 1", "HDMI 2"]):
        host.attach_device(number, FakeDriver(card))
    capture, tried = host.create_source(), []
    for _ in range(3):
        next(capture.read_frames())
        tried.append(capture.name)
    assert tried == ["HDMI 1", "HDMI 2", "HDMI 1"] and capture.has_alternative


@pytest.mark.parametrize(
    "driver",
    [
        *map(FakeDriver, ["USB Camera", "Logitech BRIO", "USB Video", "UVC Camera (046d:0825)"]),
        FakeDriver("rp1-cfe", CAPTURES | v4l2.CAP_IO_MC, receiver=True, source=(1280, 720)),
    ],
    ids=lambda driver: driver.card,
)
def test_unlisted_and_media_controller_devices_are_used_only_if_named(host, driver):
    host.attach_device(0, driver)
    with pytest.raises(SourceUnavailableError) as error:
        next(host.create_source().read_frames())
    assert f"{driver.card} is not a listed capture device" in error.value.detail
    assert next(host.create_source(str(host.dev_directory / "video0")).read_frames())


def test_generic_dongle_is_recognised_by_its_vendor(host):
    host.attach_device(0, FakeDriver("USB Video: USB Video"), "usb-MACROSILICON_USB_Video-index0")
    assert next(host.create_source().read_frames())


@pytest.mark.parametrize(
    ("colour", "weights", "full_range"),
    [
        ((0, 0, 0), BT709, False),  # Not reported, so it follows from the size.
        ((1, 0, 0), BT601, False),  # SMPTE 170M.
        ((8, 1, 0), BT601, False),  # sRGB with BT.601, as uvcvideo reports by default.
        ((3, 0, 0), BT709, False),
        ((3, 1, 1), BT601, True),
        ((7, 0, 0), BT601, True),  # JPEG.
    ],
)
def test_raw_frames_use_the_matrix_and_range_of_g_fmt(host, tmp_path, colour, weights, full_range):
    rgb = np.array([200, 60, 40])
    luma = rgb @ [weights[0], 1 - sum(weights), weights[1]]
    chroma = (rgb[[2, 0]] - luma) / (2 - 2 * np.array(weights[::-1]))
    y = luma if full_range else 16 + luma * 219 / 255
    u, v = 128 + chroma * (1 if full_range else 224 / 255)
    (raw := tmp_path / "frame.raw").write_bytes(bytes(map(round, (y, u, y, v))) * (640 * 720))
    host.attach_device(0, FakeDriver(modes={"YUYV": {(1280, 720): [30]}}, colour=colour))
    source, options = host.create_source(), {"pixel_format": "yuyv422", "video_size": "1280x720"}
    source.open_stream = lambda *_: av.open(str(raw), "r", "rawvideo", options)
    assert next(source.read_frames()).frame.to_rgb()[9, 9] == pytest.approx(rgb, abs=2)


def test_out_of_range_timings_are_named(host):
    class ProgressiveOnly(FakeDriver):
        def ioctl(self, request, argument):
            if request != v4l2.QUERY_DV_TIMINGS.request:
                return super().ioctl(request, argument)
            blanking = 528, 44, 148, 2, 5, 15, 2, 5, 16  # V4L2_DV_BT_CEA_1920X1080I50
            struct.pack_into("=5IQ9I", argument, 0, 0, 1920, 1080, 1, 3, 74_250_000, *blanking)
            raise OSError(errno.ERANGE, "out of range")

    host.attach_device(0, ProgressiveOnly(receiver=True))
    with pytest.raises(SourceUnavailableError) as error:
        next(host.create_source().read_frames())
    assert error.value.signal == "unsupported_mode" and "1920×1080i50" in error.value.detail


def test_unknown_and_unreadable_pixel_formats_are_named(host):
    host.attach_device(0, driver := FakeDriver(modes={"P010": {}}))
    source = host.create_source()
    with pytest.raises(SourceUnavailableError) as error:
        next(source.read_frames())
    assert error.value.signal == "unsupported_format" and "P010" in error.value.detail

    driver.modes, container = {"NV12": {(1366, 768): [30]}}, MagicMock()
    container.__enter__().demux.return_value = itertools.repeat(av.Packet(0))  # As for padded rows.
    container.__exit__.return_value = False
    source.open_stream = lambda *_: container
    with pytest.raises(SourceUnavailableError) as error:
        next(source.read_frames())
    assert error.value.signal == "unsupported_format" and "1366×768" in error.value.detail


def test_capture_can_be_off(host):
    host.attach_device(0, FakeDriver())
    with pytest.raises(SourceUnavailableError) as error:
        next(host.create_source("none").read_frames())
    assert error.value.signal == "off"
