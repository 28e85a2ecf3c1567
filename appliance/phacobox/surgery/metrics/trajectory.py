"""Estimates a trajectory from positions with jitter, outliers and gaps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from phacobox.surgery.time_series import (
    apply_gaussian_filter,
    apply_median_filter,
    find_runs,
    get_median_interval_s,
)

MAX_GAP_S = 0.35  # a longer gap starts a new run
MIN_RUN_S = 0.25  # a shorter run is a false detection
SMOOTHING_S = 0.07  # keeps 99% of a movement at 1 Hz and 90% at 2 Hz
SPEED_WINDOW_S = 0.2
MIN_GRID_INTERVAL_S, MAX_GRID_INTERVAL_S = 1 / 60, 1 / 20
MEDIAN_WINDOW_S = 0.27
OUTLIER_JITTERS, OUTLIER_SPEED_FACTOR = 3.0, 0.3
JUMP_JITTERS, JUMP_SPEED_FACTOR = 6.0, 2.0
DEAD_BAND_JITTERS = 2.5
MAX_DEAD_BAND_FACTOR = 5.0  # times `min_move`; a noisier run would read as static, so is dropped


@dataclass(frozen=True)
class Trajectory:
    """A low-pass filtered path, evenly sampled within each run of continuous tracking."""

    time_s: np.ndarray
    position: np.ndarray  # x + iy
    run_ids: np.ndarray  # changes wherever tracking was lost
    dead_band: np.ndarray  # the same throughout a run
    interval_s: float

    @cached_property
    def vertices(self) -> np.ndarray:
        """The sample indices of the polyline: one each time that it leaves the dead band."""
        starts, stops = find_runs(self.run_ids)
        arc_length = np.cumsum(np.abs(np.diff(self.position, prepend=self.position[:1])))
        next_candidate = np.searchsorted(arc_length, arc_length + self.dead_band, "right").tolist()
        positions, vertices = self.position.tolist(), []
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            anchor, sample, band = (
                positions[start],
                next_candidate[start],
                float(self.dead_band[start]),
            )
            vertices.append(start)
            while sample < stop:
                if abs(positions[sample] - anchor) > band:
                    vertices.append(sample)
                    anchor, sample = positions[sample], next_candidate[sample]
                else:
                    sample += 1
            if vertices[-1] not in (start, stop - 1):
                vertices.append(stop - 1)
        return self._restore_reversals(np.array(vertices, int))

    def _restore_reversals(self, vertices: np.ndarray) -> np.ndarray:
        """Move each vertex at a reversal to the extreme point, which the dead band cut off."""
        corners = self.position[vertices]
        segments = np.diff(corners)
        reversals = 1 + np.flatnonzero(
            ((segments[:-1] * segments[1:].conj()).real < 0)
            & (self.run_ids[vertices[:-2]] == self.run_ids[vertices[2:]])
        )
        spans = vertices[reversals + 1] - vertices[reversals]
        samples = vertices[reversals, None] + (
            spans[:, None] * np.linspace(0, 1, 12, False)
        ).astype(int)
        positions = self.position[samples]
        detours = np.abs(positions - corners[reversals - 1, None]) + np.abs(
            positions - corners[reversals + 1, None]
        )
        vertices[reversals] = samples[np.arange(len(reversals)), detours.argmax(axis=1)]
        return vertices

    @cached_property
    def distances(self) -> np.ndarray:
        """The distance that each sample adds to the path."""
        distance, vertices = np.zeros(len(self.run_ids)), self.vertices
        distance[vertices[1:]] = np.abs(np.diff(self.position[vertices])) * (
            np.diff(self.run_ids[vertices]) == 0
        )
        return distance

    @cached_property
    def speed(self) -> np.ndarray:
        """The speed over SPEED_WINDOW_S around each sample; zero at the ends of a run."""
        half = max(round(SPEED_WINDOW_S / 2 / self.interval_s), 1)
        moved = np.abs(self.position[2 * half :] - self.position[: -2 * half])
        moved *= self.run_ids[2 * half :] == self.run_ids[: -2 * half]
        speed = np.zeros(len(self.run_ids))
        speed[half:-half] = moved / (2 * half * self.interval_s)
        return speed

    def select_vertices(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the vertices among `samples`, and the index of the subpath of each."""
        is_start = np.append(True, (np.diff(samples) > 1) | (np.diff(self.run_ids[samples]) > 0))
        is_vertex = is_start | (self.distances[samples] > 0)
        return samples[is_vertex], np.cumsum(is_start)[is_vertex]


def build_trajectory(
    times_s: np.ndarray, positions: np.ndarray, min_move: float, part: np.ndarray | None = None
) -> Trajectory:
    """A displacement below `min_move` is noise. A change of `part` starts a new run."""
    is_finite = np.isfinite(positions)
    part = np.zeros(len(is_finite)) if part is None else part
    times_s, positions, part = (
        times_s[is_finite],
        positions[is_finite].astype(complex),
        part[is_finite],
    )
    inliers = _find_inliers(times_s, positions, min_move)
    times_s, positions, part = times_s[inliers], positions[inliers], part[inliers]
    # The first pass drops short runs, so that the second can join the runs around them.
    for _ in range(2):
        run_ids = _label_runs(times_s, positions, part, min_move)
        starts, stops = find_runs(run_ids)
        is_long_enough = (times_s[stops - 1] - times_s[starts] >= MIN_RUN_S) & (stops - starts > 2)
        kept = is_long_enough[run_ids]
        times_s, positions, part, run_ids = (
            times_s[kept],
            positions[kept],
            part[kept],
            run_ids[kept],
        )
    if not len(run_ids):
        return Trajectory(times_s, positions, run_ids, np.zeros(0), MAX_GRID_INTERVAL_S)
    return _smooth_trajectory(times_s, positions, run_ids, min_move)


def _find_inliers(times_s: np.ndarray, positions: np.ndarray, min_move: float) -> np.ndarray:
    """Return False for each position that is far from the running median."""
    if len(times_s) < 5:
        return np.ones(len(times_s), bool)
    stride = int(
        np.clip(round(MEDIAN_WINDOW_S / 4 / max(get_median_interval_s(times_s), 1e-3)), 1, 8)
    )
    median = apply_median_filter(apply_median_filter(positions), stride)
    deviation = np.abs(positions - median)
    # A median lags at a reversal, in proportion to the speed.
    padded = np.pad(median, 3 * stride, "edge")
    before, after = padded[: -6 * stride], padded[6 * stride :]
    displacement = np.abs(median - before) + np.abs(after - median)
    return np.asarray(
        deviation
        < OUTLIER_SPEED_FACTOR * displacement
        + max(OUTLIER_JITTERS * np.median(deviation), min_move / 2)
    )


def _label_runs(
    times_s: np.ndarray, positions: np.ndarray, part: np.ndarray, min_move: float
) -> np.ndarray:
    """Return the run index of each sample. A gap, or a jump in velocity, ends a run."""
    if len(times_s) < 3:
        return np.arange(len(times_s))
    elapsed_s, moved = np.maximum(np.diff(times_s), 1e-3), np.diff(positions)
    velocity = moved / elapsed_s
    residual = np.abs(moved - apply_median_filter(velocity) * elapsed_s)
    typical_move = apply_median_filter(np.abs(velocity)) * elapsed_s
    limit = JUMP_SPEED_FACTOR * typical_move + max(
        JUMP_JITTERS * float(np.median(residual)), min_move
    )
    breaks = (elapsed_s > MAX_GAP_S) | (residual > limit) | (np.diff(part) != 0)
    return np.cumsum(np.append(False, breaks))


def _smooth_trajectory(
    times_s: np.ndarray, positions: np.ndarray, run_ids: np.ndarray, min_move: float
) -> Trajectory:
    # All runs are filtered in one array, with enough padding to keep them independent.
    interval_s = float(
        np.clip(get_median_interval_s(times_s), MIN_GRID_INTERVAL_S, MAX_GRID_INTERVAL_S)
    )
    sigma = SMOOTHING_S / interval_s
    starts, stops = find_runs(run_ids)
    lengths = np.floor((times_s[stops - 1] - times_s[starts]) / interval_s + 1e-3).astype(int) + 1
    grid_run = np.repeat(np.arange(len(starts)), lengths)
    within = np.arange(len(grid_run)) - (np.cumsum(lengths) - lengths)[grid_run]
    grid_s = np.minimum(
        times_s[starts][grid_run] + within * interval_s, times_s[stops - 1][grid_run]
    )
    sampled = np.interp(grid_s, times_s, positions)
    slots = np.arange(len(grid_run)) + grid_run * round(3 * sigma + 1)

    def apply_filter(values: np.ndarray) -> np.ndarray:
        spaced = np.zeros(slots[-1] + 1, values.dtype)
        spaced[slots] = values
        return np.asarray(apply_gaussian_filter(spaced, sigma)[slots])

    weight = apply_filter(np.ones(len(slots)))
    smoothed = apply_filter(sampled) / weight
    smoothed += apply_filter(sampled - smoothed) / weight  # restores the amplitude of curves
    jitter = np.sqrt(np.bincount(grid_run, np.abs(sampled - smoothed) ** 2) / lengths)
    band = np.maximum(DEAD_BAND_JITTERS * jitter, min_move)[grid_run]
    kept = band <= MAX_DEAD_BAND_FACTOR * min_move
    return Trajectory(grid_s[kept], smoothed[kept], grid_run[kept], band[kept], interval_s)
