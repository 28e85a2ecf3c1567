"""Detects and corrects unsignalled interlacing, limited range and 3D."""

import cv2
import numpy as np

from phacobox.config.schema import CaptureSettings
from phacobox.constants import MAX_CAPTURE_PIXELS
from phacobox.util.geometry import Size
from phacobox.video.encoder import FULL_HD_PIXELS
from phacobox.video.frame import Frame, StereoLayout
from phacobox.video.i420 import I420Image, to_even_size, to_i420
from phacobox.video.stereo import detect_stereo_layout

DETECTION_INTERVAL_S = 0.5
MIN_COMBED_FRACTION, COMB_DEPTH = 0.004, 12
COMBING_HOLD_S = 60.0  # Combing is visible only during motion.
MIN_LAYOUT_VOTES = 4
LEVELS_SAMPLE_SIZE = (320, 180)


class FormatCorrector:
    """Produces the image that is recorded and analysed. `applied` lists the corrections."""

    def __init__(self, settings: CaptureSettings) -> None:
        self._settings = settings
        self.applied: list[str] = []
        self._reset_detection((0, 0))

    def correct_frame(self, frame: Frame) -> I420Image:
        if frame.size != self._size:
            self._reset_detection(frame.size)
        if frame.time_s - self._detected_s >= DETECTION_INTERVAL_S:
            self._detect_format(frame)
        settings = self._settings
        combed = frame.interlaced or frame.time_s - self._combed_s < COMBING_HOLD_S
        frame.interlaced = combed if settings.scan == "auto" else settings.scan == "interlaced"
        labelled_full = frame.full_range
        really_full = labelled_full and not (self._clipped_at_limits and not self._beyond_limits)
        frame.full_range = really_full if settings.levels == "auto" else settings.levels == "full"
        layout = self._layout if settings.layout == "auto" else settings.layout
        frame.crop_to_left_view(layout or "flat")
        done = {
            "deinterlaced": frame.interlaced,
            "levels corrected": frame.full_range != labelled_full,
            "left view of 3D": frame.layout != "flat",
        }
        self.applied = [name for name, is_done in done.items() if is_done]
        fits = frame.size[0] * frame.size[1] <= MAX_CAPTURE_PIXELS
        max_pixels = MAX_CAPTURE_PIXELS if fits else FULL_HD_PIXELS
        return to_i420(frame, to_even_size(frame.size, max_pixels))

    def _reset_detection(self, size: Size) -> None:
        self._size = size
        self._detected_s = self._combed_s = -np.inf
        self._combed_count = self._votes = 0
        self._clipped_at_limits = self._beyond_limits = False
        self._layout: StereoLayout | None = None

    def _detect_format(self, frame: Frame) -> None:
        self._detected_s = frame.time_s
        luma = frame.sample_luma(1)
        is_combed = _is_combed(luma[:, :: luma.shape[1] // 160 or 1])
        self._combed_count = self._combed_count + 1 if is_combed else 0
        if self._combed_count >= 2:
            self._combed_s = frame.time_s
        if frame.full_range:
            small = cv2.resize(luma, LEVELS_SAMPLE_SIZE, interpolation=cv2.INTER_NEAREST)
            histogram = np.bincount(small.ravel(), minlength=256) / small.size
            self._beyond_limits |= bool(histogram[:8].sum() + histogram[245:].sum() > 0.001)
            # Limited-range video clips at 16 and 235.
            self._clipped_at_limits |= bool(
                histogram[15:18].sum() > 0.002 + 3 * histogram[19:22].sum()
                or histogram[234:237].sum() > 0.0005 + 3 * histogram[229:232].sum()
            )
        layout = detect_stereo_layout(frame)
        self._votes = 0 if layout == self._layout else self._votes + 1
        min_votes = MIN_LAYOUT_VOTES * (1 if self._layout == "flat" else 5)
        if self._layout is None or self._votes >= min_votes:
            self._layout, self._votes = layout, 0


def _is_combed(columns: np.ndarray) -> bool:
    """Detect luma that alternates over five rows, as it does where the two fields differ."""
    rises = np.diff(columns.astype(np.int16), axis=0)
    turns = np.sign(rises) * (np.abs(rises) > COMB_DEPTH)
    zigzag = np.abs(turns[:-3] - turns[1:-2] + turns[2:-1] - turns[3:]) == 4
    return bool(zigzag.mean() > MIN_COMBED_FRACTION)
