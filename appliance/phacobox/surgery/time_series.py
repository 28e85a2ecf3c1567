"""Array operations shared by steps, tracks and metrics."""

import numpy as np

MIN_VIDEO_GAP_S, MIN_VIDEO_GAP_INTERVALS = 10.0, 10


def find_video_gaps(times_s: np.ndarray) -> np.ndarray:
    """Return the start and end of each long interval without frames: a pause or a clock step."""
    intervals_s = np.diff(times_s)
    if len(intervals_s) < 3:
        return np.zeros((0, 2))
    median_s = apply_median_filter(intervals_s)
    is_gap = intervals_s > np.maximum(MIN_VIDEO_GAP_S, MIN_VIDEO_GAP_INTERVALS * median_s)
    return np.asarray(np.column_stack([times_s[:-1] + median_s, times_s[1:]])[is_gap])


def close_video_gaps(times_s: np.ndarray) -> np.ndarray:
    starts_s, ends_s = find_video_gaps(times_s).T
    removed_s = np.cumsum([0, *(ends_s - starts_s)])
    return np.asarray(times_s - removed_s[np.searchsorted(ends_s, times_s, "right")])


def find_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop (exclusive) indices of each run of equal `values`."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    edges = np.concatenate([[0], changes, [len(values)]]) if len(values) else changes
    return edges[:-1], edges[1:]


def to_complex(points: np.ndarray) -> np.ndarray:
    """Convert (..., 2) `points` to x + iy."""
    return np.ascontiguousarray(points, np.float32).view(np.complex64)[..., 0]


def apply_median_filter(values: np.ndarray, stride: int = 1) -> np.ndarray:
    """Return the running median of five values `stride` apart; by component if complex."""
    if np.iscomplexobj(values):
        return np.asarray(
            apply_median_filter(values.real, stride) + 1j * apply_median_filter(values.imag, stride)
        )
    padded = np.pad(values, 2 * stride, "reflect")
    a, b, middle, c, d = (padded[n * stride :][: len(values)] for n in range(5))
    low = np.maximum(np.minimum(a, b), np.minimum(c, d))
    high = np.minimum(np.maximum(a, b), np.maximum(c, d))
    return np.asarray(np.clip(middle, np.minimum(low, high), np.maximum(low, high)))


def apply_gaussian_filter(values: np.ndarray, sigma: float) -> np.ndarray:
    """Convolve with a Gaussian of `sigma` samples, with zero padding."""
    radius = max(round(3 * sigma), 1)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    kernel /= kernel.sum()
    if np.iscomplexobj(values):
        return np.asarray(
            apply_gaussian_filter(values.real, sigma)
            + 1j * apply_gaussian_filter(values.imag, sigma)
        )
    return np.convolve(values, kernel)[radius:-radius]


def compute_binned_medians(times_s: np.ndarray, values: np.ndarray, bin_s: float) -> np.ndarray:
    """Return two rows: the middle time and the median value of each non-empty bin."""
    bins = np.floor(times_s / bin_s)
    starts, stops = find_runs(bins)
    span = np.ptp(values) + 1.0 if len(values) else 1.0
    ordered = np.sort(values + bins * span) - bins * span  # within each bin, by one sort
    middle = (starts + stops - 1) // 2
    return np.array([times_s[middle], (ordered[middle] + ordered[(starts + stops) // 2]) / 2])


def group_times(times_s: np.ndarray, max_gap_s: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and last time of each group, split at gaps above `max_gap_s`."""
    starts, stops = find_runs(np.cumsum(np.diff(times_s, prepend=times_s[:1]) > max_gap_s))
    return times_s[starts], times_s[stops - 1]


def get_median_interval_s(times_s: np.ndarray) -> float:
    return float(np.median(np.diff(times_s))) if len(times_s) > 1 else 0.0
