"""Detects side-by-side and top-and-bottom 3D."""

import cv2
import numpy as np

from phacobox.video.frame import Frame, StereoLayout

VIEW_WIDTH, VIEW_HEIGHT = 160, 180
MIN_CORRELATION = 0.8


def detect_stereo_layout(frame: Frame) -> StereoLayout:
    size = 2 * VIEW_WIDTH, 2 * VIEW_HEIGHT
    luma = frame.get_plane(0, size, frame.full_box)
    if _are_stereo_views(*np.hsplit(cv2.resize(luma, (size[0], VIEW_HEIGHT)), 2)):
        return "side_by_side"
    if _are_stereo_views(*np.vsplit(cv2.resize(luma, (VIEW_WIDTH, size[1])), 2)):
        return "top_and_bottom"
    return "flat"


def _are_stereo_views(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the high-pass detail of `first` recurs in `second`, with a horizontal disparity."""
    template, search = _get_detail(first)[30:150, 20:140], _get_detail(second)[28:152, 4:156]
    # Stripes and smooth images correlate at any offset.
    if min(np.abs(np.diff(template, axis=axis)).mean() for axis in (0, 1)) < 0.02:
        return False
    return bool(cv2.matchTemplate(search, template, cv2.TM_CCOEFF_NORMED).max() > MIN_CORRELATION)


def _get_detail(luma: np.ndarray) -> np.ndarray:
    blurred = cv2.GaussianBlur(luma.astype(np.float32), (0, 0), 1)
    return np.asarray(np.tanh((blurred - cv2.GaussianBlur(blurred, (0, 0), 3)) / 3))
