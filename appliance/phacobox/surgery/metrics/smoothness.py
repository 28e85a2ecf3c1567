"""Spectral arc length (Balasubramanian and colleagues, 2015): nearer zero is smoother."""

import math

import numpy as np

from phacobox.surgery.metrics.trajectory import Trajectory

PADDING_LEVEL, CUTOFF_HZ, MIN_AMPLITUDE = 4, 10.0, 0.05
MIN_FPS = 20
WINDOW_S, SAMPLES = 2.0, 40
MAX_WINDOWS = 200
MIN_TRAVEL = 5  # dead bands in a window; with less, jitter dominates


def compute_spectral_arc_length(speeds: np.ndarray, rate_hz: float) -> np.ndarray:
    """Each speed profile lies along the last axis of `speeds`."""
    size = 2 ** (math.ceil(math.log2(speeds.shape[-1])) + PADDING_LEVEL)
    spectrum = np.abs(np.fft.rfft(speeds, size))[..., : int(CUTOFF_HZ * size / rate_hz) + 1]
    spectrum /= spectrum.max(axis=-1, keepdims=True)
    bins = np.arange(spectrum.shape[-1])
    last = np.where(spectrum >= MIN_AMPLITUDE, bins, 0).max(axis=-1, keepdims=True)
    return np.asarray(-(np.hypot(1 / last, np.diff(spectrum)) * (bins[1:] <= last)).sum(axis=-1))


def compute_smoothness(motion: Trajectory, samples: np.ndarray) -> float | None:
    """Return the median over windows of `samples`, since arc length grows with a movement's length.

    Each window is tapered by exp(-5t²), so that a perfectly even speed scores -1.41.
    """
    length = round(WINDOW_S / motion.interval_s)
    first, last = samples[: -length : length // 2], samples[length :: length // 2]
    first = first[(last - first == length) & (motion.run_ids[first] == motion.run_ids[last])]
    first = first[:: len(first) // MAX_WINDOWS + 1]
    positions = first[:, None] + np.linspace(0, length, SAMPLES + 1)
    indices = np.minimum(positions.astype(int), len(motion.run_ids) - 2)
    before, after = motion.position[indices], motion.position[indices + 1]
    moved = np.abs(np.diff(before + (after - before) * (positions - indices)))
    moved = moved[moved.sum(axis=1) > MIN_TRAVEL * motion.dead_band[first]]
    if not len(moved):
        return None
    taper = np.exp(-5 * np.linspace(-1, 1, SAMPLES, endpoint=False) ** 2)
    return float(np.median(compute_spectral_arc_length(moved * taper, SAMPLES / WINDOW_S)))
