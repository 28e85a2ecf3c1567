"""One decoded frame as displayed: upright, deinterlaced and with square pixels."""

from typing import Literal, TypeAlias

import av
import cv2
import numpy as np

from phacobox.util.geometry import Box, Size
from phacobox.video.colour import BT601, BT709, HLG, LUMA_WEIGHTS, PQ, tone_map, yuv_to_rgb

PLANAR_FORMATS = {
    pattern.format(chroma)
    for pattern in ("yuv{}p", "yuvj{}p", "yuv{}p10le")
    for chroma in ("420", "422", "444")
}
FULL_RANGE = 2  # FFmpeg's AVCOL_RANGE_JPEG
# Beyond these, a stereo frame holds two full-size views and not two squeezed ones.
MIN_SINGLE_VIEW_ASPECT, MAX_SINGLE_VIEW_ASPECT = 1.2, 2.4

StereoLayout = Literal["flat", "side_by_side", "top_and_bottom"]
VideoPacket: TypeAlias = "av.Packet[av.VideoStream]"  # generic only in the type stubs


class Frame:
    """`size` and every box are in displayed pixels."""

    def __init__(
        self,
        decoded: av.VideoFrame,
        time_s: float,
        pixel_aspect: float = 1.0,
        mirrored: bool = False,
    ) -> None:
        self.time_s = time_s
        self.interlaced = bool(decoded.interlaced_frame)
        self.layout: StereoLayout = "flat"  # of the coded pixels
        self.hdr = decoded.color_trc in (PQ, HLG)
        self._mirrored, self._quarter_turns = mirrored, round(decoded.rotation / 90) % 4
        is_rgb = decoded.format.is_rgb or decoded.format.has_palette
        if decoded.format.name not in PLANAR_FORMATS:
            decoded = decoded.reformat(format="yuvj444p" if is_rgb else "yuv420p", threads=1)
        self.decoded = decoded
        default_weights = BT601 if is_rgb or decoded.height < 720 else BT709  # as players assume
        self.weights = LUMA_WEIGHTS.get(decoded.colorspace, default_weights)
        self.full_range = decoded.color_range == FULL_RANGE or "j" in decoded.format.name
        width, height = round(decoded.width * pixel_aspect), decoded.height
        self.size: Size = (height, width) if self._quarter_turns % 2 else (width, height)

    @property
    def full_box(self) -> Box:
        return Box(0, 0, *self.size)

    @property
    def is_untransformed(self) -> bool:
        """Whether the coded pixels are displayed as they are."""
        changes = self._mirrored, self._quarter_turns, self.interlaced, self.hdr
        coded_size = self.decoded.width, self.decoded.height
        return not any(changes) and self.layout == "flat" and self.size == coded_size

    def crop_to_left_view(self, layout: StereoLayout) -> None:
        """With both views of 3D, landmarks would alternate between them. Only one call applies."""
        if self.layout != "flat":
            return
        self.layout, (width, height) = layout, self.size
        if layout == "side_by_side" and width > MAX_SINGLE_VIEW_ASPECT * height:
            self.size = width // 2, height
        elif layout == "top_and_bottom" and width < MIN_SINGLE_VIEW_ASPECT * height:
            self.size = width, height // 2

    def to_rgb(self, size: Size | None = None, box: Box | None = None) -> np.ndarray:
        """Return `box`, which must lie within the frame, scaled to `size`.

        Resizing the planes before colour conversion is three times faster than swscale.
        """
        box = box or self.full_box
        yuv = cv2.merge([self.get_plane(index, size or box.size, box) for index in range(3)])
        rgb = yuv_to_rgb(yuv, self.weights, self.full_range)
        return tone_map(rgb, self.decoded.color_trc) if self.hdr else rgb

    def sample_luma(self, step: int) -> np.ndarray:
        """Return every `step`-th coded pixel, upright, with black at zero."""
        luma = _to_8_bit(self._get_upright_plane(0)[::step, ::step])
        return luma if self.full_range else np.maximum(luma, 16) - 16

    def get_plane(self, index: int, size: Size, box: Box) -> np.ndarray:
        turns, upright = self._quarter_turns, self._get_upright_plane(index, self.interlaced)
        x, y = upright.shape[1] / self.size[0], upright.shape[0] / self.size[1]
        left, top = int(box.left * x), int(box.top * y)
        width, height = max(round(box.width * x), 1), max(round(box.height * y), 1)
        # Rotation copies the pixels, so resize in coded orientation and rotate the result.
        stored = np.rot90(upright[top : top + height, left : left + width], -turns)
        small = resize_antialiased(stored, (size[1], size[0]) if turns % 2 else size)
        return np.rot90(_to_8_bit(small), turns)

    def _get_upright_plane(self, index: int, one_field: bool = False) -> np.ndarray:
        plane = self.decoded.planes[index]
        dtype = np.uint16 if self.decoded.format.name.endswith("le") else np.uint8
        rows: np.ndarray = np.frombuffer(plane, dtype).reshape(plane.height, -1)  # type: ignore[call-overload]
        step = (-1 if self._mirrored else 1) * (2 if one_field else 1)
        upright = np.rot90(rows[::step, : plane.width], self._quarter_turns)
        if self.layout == "top_and_bottom":
            return upright[: len(upright) // 2]
        return upright if self.layout == "flat" else upright[:, : upright.shape[1] // 2]


def is_mirrored(decoded: av.VideoFrame) -> bool:
    """Whether the display matrix flips the rows before rotating. Call once per file."""
    tag = decoded.side_data.get("DISPLAYMATRIX")
    if tag is None:
        return False
    a, b, _, c, d = np.frombuffer(bytes(tag), np.int32)[:5].tolist()
    return bool(a * d < b * c)


def resize_antialiased(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Repeated halving is much faster than OpenCV's general area filter."""
    while pixels.shape[1] >= 2 * size[0] or pixels.shape[0] >= 2 * size[1]:
        width, height = pixels.shape[1], pixels.shape[0]
        halved = (
            width // 2 if width >= 2 * size[0] else width,
            height // 2 if height >= 2 * size[1] else height,
        )
        pixels = cv2.resize(pixels, halved)
    return cv2.resize(pixels, size)


def _to_8_bit(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.dtype == np.uint8 else cv2.convertScaleAbs(pixels, None, 1 / 4)
