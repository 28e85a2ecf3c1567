"""Corrects a recording that is squeezed or stretched without a tag, from the shape of the eye."""

import math
from copy import copy
from itertools import islice

import numpy as np

from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.surgery.eye_geometry import is_distorted, measure_eye_aspect
from phacobox.video.frame import Frame
from phacobox.video.probe import probe_video
from phacobox.video.reader import VideoReader
from phacobox.video.seek import make_interval_reader
from phacobox.vision.segmenter import Segmenter

SAMPLE_POSITIONS = (0.3, 0.5, 0.1, 0.7, 0.4, 0.6, 0.2, 0.8, 0.9)  # fractions of the duration
MIN_SAMPLES = 3
DISPLAY_ASPECTS = (16 / 9, 4 / 3)
COMMON_SCALES = (2, 4 / 3, 3 / 4, 1 / 2)
SNAP_TOLERANCE = 0.13  # relative; an eye is not exactly round


def estimate_width_scale(video: VideoReader, segmenter: Segmenter) -> float:
    """Return the factor for `video.width_scale` that makes the eye round; usually 1."""
    file = max(video.parts, key=lambda part: probe_video(part).duration_s)
    read_interval, duration_s = make_interval_reader([file], [0.0]), probe_video(file).duration_s
    frames, aspects = [], np.zeros((0, 2))
    for position in SAMPLE_POSITIONS:
        for frame in islice(read_interval(position * duration_s, math.inf), 1):
            frames.append(frame)
            aspects = np.vstack([aspects, _measure_frame(frame, 1.0, segmenter)])
        if len(aspects) >= MIN_SAMPLES and not any(is_distorted(row[None]) for row in aspects):
            return 1.0
    if len(aspects) < MIN_SAMPLES or not is_distorted(aspects):
        return 1.0
    # The pupil is rounder than the limbus. The model underestimates a distortion, so it is
    # measured again after a first correction.
    scale = 1 / float(np.median(aspects[:, 0]))
    aspects = np.vstack([_measure_frame(frame, scale, segmenter) for frame in frames])
    scale /= float(np.median(aspects[:, 0])) if len(aspects) else 1.0
    width, height = frames[0].size
    candidates = [*(aspect * height / width for aspect in DISPLAY_ASPECTS), *COMMON_SCALES]
    return next((x for x in candidates if abs(math.log(x / scale)) < SNAP_TOLERANCE), scale)


def _measure_frame(frame: Frame, width_scale: float, segmenter: Segmenter) -> np.ndarray:
    scaled = copy(frame)
    scaled.size = round(frame.size[0] * width_scale), frame.size[1]
    return measure_eye_aspect(FrameAnalyser(segmenter).analyse_frame(scaled).record)
