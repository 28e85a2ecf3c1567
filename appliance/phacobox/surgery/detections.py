"""Classifies instrument detections by their position and behaviour."""

import numpy as np

from phacobox.constants import ANATOMY, DETECTION_THRESHOLD, LIMBUS, PUPIL
from phacobox.surgery.eye_geometry import AT_EYE_RADII
from phacobox.surgery.time_series import to_complex

INSTRUMENT_COLUMNS = slice(len(ANATOMY), None)
# A tip is static if it is in one position in most of the equal time windows of a recording.
MIN_RECORDING_S = 120.0
WINDOW_COUNT, MIN_STATIC_WINDOWS, MIN_WINDOW_FRACTION = 10, 7, 0.08
MIN_STATIC_RADII = 0.55  # a real instrument can work for minutes nearer the centre than this
CELL_RADII, GRID_SIZE = 0.06, 128


def get_tip_offsets(frames: np.ndarray) -> np.ndarray:
    """Return each class's tip from the limbus centre, in limbus radii; NaN with no limbus."""
    points = to_complex(frames["point"])
    radius = np.where(
        frames["score"][:, LIMBUS] >= DETECTION_THRESHOLD, frames["axes"][:, LIMBUS, 0] / 2, np.nan
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(
            (points[:, INSTRUMENT_COLUMNS] - points[:, LIMBUS, None]) / radius[:, None]
        )


def is_at_eye(frames: np.ndarray) -> np.ndarray:
    """Return, by frame and class, whether the tip is at the eye. A pupil replaces a limbus."""
    has_limbus, has_pupil = (
        frames["score"][:, [label]] >= DETECTION_THRESHOLD for label in (LIMBUS, PUPIL)
    )
    return np.where(has_limbus, np.abs(get_tip_offsets(frames)) < AT_EYE_RADII, has_pupil)


def remove_static_detections(frames: np.ndarray) -> np.ndarray:
    """Return `frames` without the "instruments" that are fixed to the frame or to the eye.

    These are captions, machine read-outs, drape folds, the lid speculum and iris hooks.
    """
    times_s = frames["time_s"]
    if not len(frames) or np.ptp(times_s) < MIN_RECORDING_S:
        return frames
    windows = ((times_s - times_s[0]) / np.ptp(times_s) * WINDOW_COUNT).astype(int)
    windows = windows.clip(max=WINDOW_COUNT - 1)
    offsets = get_tip_offsets(frames)
    rows, classes = np.nonzero(np.abs(offsets) > MIN_STATIC_RADII)
    if not len(rows):
        return frames
    labels = classes + len(ANATOMY)
    is_seen = frames["score"][rows, labels] >= DETECTION_THRESHOLD
    radius = np.median(frames["axes"][rows, LIMBUS, 0]) / 2
    from_frame_centre = to_complex(frames["point"][rows, labels] - frames["size"][rows] / 2)
    is_static = np.zeros(len(rows), bool)
    for positions in (offsets[rows, classes], from_frame_centre / radius):
        is_static |= _is_persistent(positions, is_seen, windows[rows], np.bincount(windows))
    if not is_static.any():
        return frames
    frames = frames.copy()
    frames["score"][rows[is_static], labels[is_static]] = 0
    frames["point"][rows[is_static], labels[is_static]] = np.nan
    return frames


def _is_persistent(
    positions: np.ndarray, is_seen: np.ndarray, windows: np.ndarray, frame_counts: np.ndarray
) -> np.ndarray:
    x, y = (
        (part / CELL_RADII + GRID_SIZE / 2).clip(0, GRID_SIZE - 1).astype(int)
        for part in (positions.real, positions.imag)
    )
    counts = np.zeros((WINDOW_COUNT, GRID_SIZE, GRID_SIZE), np.int32)
    np.add.at(counts, (windows[is_seen], y[is_seen], x[is_seen]), 1)
    is_occupied = _sum_neighbours(counts) > MIN_WINDOW_FRACTION * frame_counts[:, None, None] + 1
    return np.asarray(_sum_neighbours(is_occupied.sum(axis=0) >= MIN_STATIC_WINDOWS)[y, x] > 0)


def _sum_neighbours(grid: np.ndarray) -> np.ndarray:
    """Sum each 3×3 neighbourhood of the last two axes."""
    for axis in (-1, -2):
        grid = grid + np.roll(grid, 1, axis) + np.roll(grid, -1, axis)
    return grid
