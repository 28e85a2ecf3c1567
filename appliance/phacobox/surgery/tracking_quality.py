"""Estimates how far a case's instrument detections can be trusted, with no labels."""

import numpy as np

from phacobox.constants import ANATOMY, DETECTION_THRESHOLD, LIMBUS
from phacobox.surgery.calibration import Calibration
from phacobox.surgery.detections import INSTRUMENT_COLUMNS, is_at_eye
from phacobox.surgery.result_schema import TrackingQuality
from phacobox.surgery.steps.detection import StepDetection
from phacobox.surgery.time_series import to_complex

# Of the estimated fraction of frames with a false, missed or misclassified instrument.
MIN_LIMITED_ERROR, MIN_POOR_ERROR = 0.3, 0.55
# Few real operations have an instrument at the eye for less than this fraction of their time.
MIN_BUSY_FRACTION, MIN_OPERATION_S = 0.45, 120.0


def describe_frames(frames: np.ndarray) -> dict[str, np.ndarray]:
    """Return the signs of an instrument error in each frame, for Calibration.frame_error."""
    scores = frames["score"][:, INSTRUMENT_COLUMNS].astype(np.float32)
    is_seen = scores >= DETECTION_THRESHOLD
    tips = to_complex(frames["point"])[:, INSTRUMENT_COLUMNS]
    is_secondary = ((tips[:, :, None] == tips[:, None]) & is_seen[:, None]).any(axis=2) & ~is_seen
    return {
        "far_tip": (is_seen & ~is_at_eye(frames)).any(axis=1),
        "uncertainty": ((1 - scores) * is_seen).max(axis=1),
        "rejected_score": (scores * ~is_seen * ~is_secondary).max(axis=1),
        "extra_instruments": np.maximum(is_seen.sum(axis=1) - 2, 0),
    }


def estimate_frame_error(frames: np.ndarray, calibration: Calibration) -> float:
    """Return the mean probability that a frame with an eye has an instrument error."""
    has_eye = (frames["score"][:, : len(ANATOMY)] >= DETECTION_THRESHOLD).any(axis=1)
    return float(calibration.frame_error.predict(describe_frames(frames[has_eye])).mean())


def estimate_error(frames: np.ndarray, detection: StepDetection, calibration: Calibration) -> float:
    """Return the largest of three estimates of the fraction of frames with an instrument error.

    Single frames do not show the errors that the network is sure of. The steps show those: an
    instrument that does not fit its step, or an operation with almost no instrument in it.
    """
    start_s, end_s = frames["time_s"][[0, -1]]
    if detection.steps:
        start_s, end_s = detection.steps[0].start_s, detection.steps[-1].end_s
    has_limbus = frames["score"][:, LIMBUS] >= DETECTION_THRESHOLD
    operation = frames[has_limbus & (frames["time_s"] >= start_s) & (frames["time_s"] <= end_s)]
    missed = 0.0
    if end_s - start_s >= MIN_OPERATION_S and len(operation):
        is_seen = operation["score"][:, INSTRUMENT_COLUMNS] >= DETECTION_THRESHOLD
        missed = 1 - float((is_seen & is_at_eye(operation)).any(axis=1).mean()) / MIN_BUSY_FRACTION
    return max(estimate_frame_error(frames, calibration), detection.mismatch, missed)


def grade_tracking(error: float) -> TrackingQuality:
    return "good" if error < MIN_LIMITED_ERROR else "limited" if error < MIN_POOR_ERROR else "poor"
