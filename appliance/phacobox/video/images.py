"""Reads, scales and encodes still images, as RGB arrays."""

from pathlib import Path

import cv2
import numpy as np

from phacobox.errors import InputError
from phacobox.util.geometry import Size


def read_image(file: Path) -> np.ndarray:
    try:
        rgb = cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_COLOR_RGB)
    except cv2.error:
        rgb = None
    if rgb is None:
        raise InputError(f"{file}: cannot be read as an image: it is empty, damaged or too large")
    return rgb


def encode_jpeg(rgb: np.ndarray, quality: int = 82) -> bytes:
    bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def limit_size(size: Size, max_side_px: int) -> Size:
    """Scale `size` down, keeping its aspect ratio, until no side exceeds `max_side_px`."""
    scale = min(max_side_px / max(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
