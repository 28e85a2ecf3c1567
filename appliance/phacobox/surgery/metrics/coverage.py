"""The area covered by a path."""

import cv2
import numpy as np

CELLS_PER_RADIUS = 5
MAX_CANVAS_CELLS = 2000  # only an outlier lies outside this
_DISC_OFFSETS = np.arange(2 * CELLS_PER_RADIUS) - (CELLS_PER_RADIUS - 0.5)
_DISC = (np.hypot(*np.meshgrid(_DISC_OFFSETS, _DISC_OFFSETS)) <= CELLS_PER_RADIUS).astype(np.uint8)


def compute_covered_area(
    vertices: np.ndarray, run_ids: np.ndarray, radius: float, frame_size: complex | None = None
) -> float:
    """Return the area within `radius` of the polylines through `vertices`, one per run.

    Area outside a frame of `frame_size` (width + i height) is excluded.
    """
    cell_size = radius / CELLS_PER_RADIUS
    points = np.column_stack([vertices.real, vertices.imag]) / cell_size
    centre = points[len(points) // 2]
    points = np.floor(points.clip(centre - MAX_CANVAS_CELLS / 2, centre + MAX_CANVAS_CELLS / 2))
    origin = points.min(axis=0) - CELLS_PER_RADIUS
    points = (points - origin).astype(np.int32)
    canvas = np.zeros(points.max(axis=0)[::-1] + CELLS_PER_RADIUS + 1, np.uint8)
    canvas[points[:, 1], points[:, 0]] = 1
    cv2.polylines(canvas, np.split(points, np.flatnonzero(np.diff(run_ids)) + 1), False, [1])
    canvas = cv2.dilate(canvas, _DISC)
    if frame_size is not None:
        bounds = np.array([[0, 0], [frame_size.real, frame_size.imag]]) / cell_size - origin
        (left, top), (right, bottom) = np.maximum(bounds, 0).round().astype(int)
        canvas = canvas[top:bottom, left:right]
    return np.count_nonzero(canvas) * cell_size**2
