"""The recorded pixel format: upright, progressive, with square pixels, in limited-range I420."""

from dataclasses import dataclass

import av
import cv2
import numpy as np

from phacobox.util.geometry import Size
from phacobox.video.colour import BT601, BT709, BT2020
from phacobox.video.frame import Frame

COLOUR_SPACES = {BT709: 1, BT601: 6, BT2020: 9}  # FFmpeg's AVColorSpace
LIMITED_RANGE = 1  # FFmpeg's AVCOL_RANGE_MPEG
BLACK_YUV = (16, 128, 128)
# Scale and offset from full range to limited, for each plane.
FULL_TO_LIMITED_RANGE = ((219 / 255, 16.0), *[(224 / 255, 128 - 128 * 224 / 255)] * 2)


@dataclass(frozen=True)
class I420Image:
    pixels: np.ndarray  # the three planes in one array, of 1.5 times the height
    colour_space: int

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[0] * 2 // 3

    def to_video_frame(self) -> av.VideoFrame:
        """The result shares `pixels`."""
        frame = av.VideoFrame.from_numpy_buffer(self.pixels, "yuv420p")
        frame.colorspace, frame.color_range = self.colour_space, LIMITED_RANGE
        return frame


def to_i420(frame: Frame, size: Size) -> I420Image:
    """Resize `frame` to `size`, whose sides must be even."""
    if frame.hdr:
        frame = Frame(av.VideoFrame.from_numpy_buffer(frame.to_rgb(size), "rgb24"), frame.time_s)
    image = _allocate_image(size, COLOUR_SPACES[frame.weights])
    for index, plane in enumerate(_split_planes(image)):
        to_limited = FULL_TO_LIMITED_RANGE[index]
        pixels = frame.get_plane(index, (plane.shape[1], plane.shape[0]), frame.full_box)
        plane[:] = cv2.convertScaleAbs(pixels, None, *to_limited) if frame.full_range else pixels
    return image


def letterbox(frame: Frame, size: Size) -> I420Image:
    """Fit `frame` into `size`, keeping its aspect ratio and padding with black."""
    scale = min(size[0] / frame.size[0], size[1] / frame.size[1])
    left, top = (round((size[axis] - frame.size[axis] * scale) / 4) * 2 for axis in (0, 1))
    inner = to_i420(frame, (size[0] - 2 * left, size[1] - 2 * top))
    if left == top == 0:
        return inner
    image = _allocate_image(size, inner.colour_space)
    planes = zip(_split_planes(image), _split_planes(inner), BLACK_YUV, strict=True)
    for plane, pixels, black in planes:
        y, x = np.subtract(plane.shape, pixels.shape) // 2
        plane[:] = np.pad(pixels, ((y, y), (x, x)), constant_values=black)
    return image


def to_even_size(size: Size, max_pixels: int = 2**31) -> Size:
    """Scale `size` down to `max_pixels`, and round its sides down to even for H.264."""
    scale = min(1.0, (max_pixels / (size[0] * size[1])) ** 0.5)
    return round(size[0] * scale) // 2 * 2, round(size[1] * scale) // 2 * 2


def _allocate_image(size: Size, colour_space: int) -> I420Image:
    return I420Image(np.empty((size[1] * 3 // 2, size[0]), np.uint8), colour_space)


def _split_planes(image: I420Image) -> list[np.ndarray]:
    width, height = image.size
    chroma = image.pixels[height:].reshape(2, height // 2, width // 2)
    return [image.pixels[:height], chroma[0], chroma[1]]
