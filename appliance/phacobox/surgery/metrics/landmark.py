"""How far, how fast and how smoothly each landmark moved."""

import numpy as np

from phacobox.constants import ANATOMY, TYPICAL_LIMBUS_MM
from phacobox.surgery.eye_geometry import EyeGeometry
from phacobox.surgery.metrics.coverage import compute_covered_area
from phacobox.surgery.metrics.definitions import LandmarkMetrics
from phacobox.surgery.metrics.intervals import FrameTiming, MetricPeriod, supports_total
from phacobox.surgery.metrics.smoothness import MIN_FPS, compute_smoothness
from phacobox.surgery.metrics.trajectory import build_trajectory
from phacobox.surgery.time_series import to_complex
from phacobox.surgery.tracking import LandmarkTrack

PAPER_WIDTH_PX = 456
COVERED_RADIUS = 5 / PAPER_WIDTH_PX  # of the frame's width
COVERED_RADIUS_MM = 0.25
# The network's landmarks drift this much on a static eye, or when they cross its grid.
MIN_EYE_MOVE_MM, MIN_TIP_MOVE_MM = 0.15, 0.35
MIN_TRACKED_S = 0.8


class LandmarkMeter:
    """The trajectories of one landmark, and their metrics over any period.

    `in_frame` is in frame widths, so that all resolutions agree. `on_eye` is a tip's trajectory in
    millimetres from the limbus centre.
    """

    def __init__(
        self,
        name: str,
        track: LandmarkTrack,
        eye: EyeGeometry,
        timing: FrameTiming,
        sizes: np.ndarray,
    ) -> None:
        self.name, self._timing = name, timing
        self._is_seen = np.zeros(len(sizes), bool)
        self._is_seen[track.frame] = True
        # The dead band scales with white-to-white, so that this changes only the unit of length.
        min_move_mm = MIN_EYE_MOVE_MM if name in ANATOMY else MIN_TIP_MOVE_MM
        min_move_mm *= eye.limbus_mm / TYPICAL_LIMBUS_MM
        min_move = min_move_mm * float(
            np.median(eye.px_per_mm[track.frame] / sizes[track.frame, 0])
        )

        is_new = timing.is_new[track.frame]
        rows, times_s, points = track.frame[is_new], track.time_s[is_new], track.point[is_new]
        width, height = sizes[rows].T.astype(float)
        self.in_frame = build_trajectory(
            times_s, to_complex(points) / width, min_move, width + 1j * height
        )
        self.on_eye = None
        if name not in ANATOMY:
            self.on_eye = build_trajectory(times_s, eye.to_eye_mm(rows, points), min_move_mm)
        sample_rows = rows[np.searchsorted(times_s, self.in_frame.time_s, "right") - 1]
        self._width, self._height = sizes[sample_rows].T.astype(float)
        self._width_mm = self._width / eye.px_per_mm[sample_rows]

    def measure(self, period: MetricPeriod) -> LandmarkMetrics:
        timing, row = self._timing, LandmarkMetrics(period.name, self.name)
        row.seen_pct = timing.get_percentage(period, self._is_seen)
        if not timing.supports_motion(period):
            return row
        # The eye should be visible throughout, and an instrument only while it is in use.
        expected_s = (
            timing.get_covered_s(period, self._is_seen) if self.on_eye else period.duration_s
        )

        def is_supported(tracked_s: float) -> bool:
            return tracked_s >= MIN_TRACKED_S and supports_total(tracked_s, expected_s)

        samples = period.select_indices(self.in_frame.time_s)
        row.tracked_s = len(samples) * self.in_frame.interval_s
        if is_supported(row.tracked_s):
            self._measure_in_frame(row, samples)
        if on_eye := self.on_eye:
            samples = period.select_indices(on_eye.time_s)
            if is_supported(len(samples) * on_eye.interval_s):
                row.path_on_eye_mm = on_eye.distances[samples].sum()
                row.max_speed_on_eye_mm_s = on_eye.speed[samples].max()
                vertices, run_ids = on_eye.select_vertices(samples)
                positions = on_eye.position[vertices]
                row.covered_area_on_eye_mm2 = compute_covered_area(
                    positions, run_ids, COVERED_RADIUS_MM
                )
                rows = period.select_indices(timing.times_s)
                if np.median(timing.image_durations_s[rows]) * MIN_FPS <= 1.02:
                    row.smoothness = compute_smoothness(on_eye, samples)
        return row

    def _measure_in_frame(self, row: LandmarkMetrics, samples: np.ndarray) -> None:
        width, width_mm = self._width[samples], self._width_mm[samples]
        distances, speed = self.in_frame.distances[samples], self.in_frame.speed[samples]
        row.path_px, row.path_mm = distances @ width, distances @ width_mm
        row.max_speed_px_s, row.max_speed_mm_s = (speed * width).max(), (speed * width_mm).max()

        vertices, run_ids = self.in_frame.select_vertices(samples)
        positions, middle = self.in_frame.position[vertices], samples[len(samples) // 2]
        frame_size = 1 + 1j * self._height[middle] / self._width[middle]
        area = compute_covered_area(positions, run_ids, COVERED_RADIUS, frame_size)
        row.covered_area_pct = 100 * area / frame_size.imag
        row.covered_area_px2 = area * self._width[middle] ** 2
        from_centre_mm = (positions - frame_size / 2) * self._width_mm[vertices]
        row.covered_area_mm2 = compute_covered_area(from_centre_mm, run_ids, COVERED_RADIUS_MM)
