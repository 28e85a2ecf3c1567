"""Distinguishes live video from the blank, colour-bar or frozen frames of a lost signal."""

from typing import Literal

import cv2
import numpy as np

from phacobox.video.frame import Frame

SignalVerdict = Literal["live", "no_signal", "colour_bars", "frozen"]

SAMPLE_WIDTH = 240
NOISE_THRESHOLD = 6  # Grey levels. Compression changes a repeated frame by less.
MAX_OUTLIER_FRACTION = 0.01  # Of a blank frame; allows for a clock or a "no signal" caption.
MIN_MOTION_FRACTION = 0.0005
BLANK_TIMEOUT_S, FROZEN_TIMEOUT_S = 1.0, 2.0


class SignalMonitor:
    """Leaves the "live" state only after a timeout, and returns to it immediately."""

    def __init__(self) -> None:
        self.verdict: SignalVerdict = "no_signal"
        self._reference = np.zeros((0, 0), np.uint8)
        self._moved_s = self._non_blank_s = -np.inf

    def classify_frame(self, frame: Frame) -> SignalVerdict:
        grey = np.ascontiguousarray(frame.sample_luma(max(frame.size) // SAMPLE_WIDTH or 1))
        if blank := _classify_blank(grey):
            self._reference = grey
            if frame.time_s - self._non_blank_s >= BLANK_TIMEOUT_S:
                self.verdict = blank
            return self.verdict
        self._non_blank_s = frame.time_s
        # Compare with the last frame that had motion, so that slow changes accumulate.
        if not _is_similar(grey, self._reference, MIN_MOTION_FRACTION):
            self._reference, self._moved_s = grey, frame.time_s
        self.verdict = "frozen" if frame.time_s - self._moved_s >= FROZEN_TIMEOUT_S else "live"
        return self.verdict


def _classify_blank(grey: np.ndarray) -> SignalVerdict | None:
    top = grey[: len(grey) // 2]  # SMPTE bars have other patches in the lower half.
    columns = np.median(top[:: len(top) // 7 or 1], axis=0).astype(np.uint8)
    if _is_similar(grey, np.full_like(grey, np.median(columns)), MAX_OUTLIER_FRACTION):
        return "no_signal"
    edge_count = np.count_nonzero(np.abs(np.diff(columns.astype(int))) > NOISE_THRESHOLD)
    has_vertical_bars = _is_similar(top, np.tile(columns, (len(top), 1)), MAX_OUTLIER_FRACTION)
    return "colour_bars" if has_vertical_bars and edge_count >= 5 else None


def _is_similar(first: np.ndarray, second: np.ndarray, max_changed_fraction: float) -> bool:
    if first.shape != second.shape:
        return False
    changed_count = np.count_nonzero(cv2.absdiff(first, second) > NOISE_THRESHOLD)
    return bool(changed_count <= max_changed_fraction * first.size)
