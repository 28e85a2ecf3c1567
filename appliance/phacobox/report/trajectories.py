"""SVG paths of trajectories and of dwell-time heat maps."""

import cv2
import numpy as np

from phacobox.report import svg
from phacobox.surgery.metrics.trajectory import Trajectory
from phacobox.surgery.time_series import to_complex

UNITS_PER_MM, RADIUS_MM = 20, 8
FRAME_WIDTH = 456
MAX_VERTICES = 1500
HEAT_CELL, HEAT_BLUR_MM = 2, 0.35  # a cell is in drawing units
HEAT_LEVELS = (0.03, 0.12, 0.3, 0.55, 0.8)  # of the peak


def draw_trajectory(motion: Trajectory, samples: np.ndarray, units: float) -> str:
    vertices, segment_ids = motion.select_vertices(samples)
    stride = len(vertices) // MAX_VERTICES + 1
    return svg.format_path(motion.position[vertices[::stride]] * units, segment_ids[::stride])


def draw_dots(points: np.ndarray) -> str:
    """Draw `points` unconnected, for frames that are too far apart to join."""
    points = points[:: len(points) // MAX_VERTICES + 1]
    return svg.format_path(points, np.arange(len(points)))


def draw_heat_map(tips_mm: np.ndarray, seconds: np.ndarray) -> list[str]:
    """Return a filled path for each of HEAT_LEVELS."""
    radius = RADIUS_MM * UNITS_PER_MM
    side = 2 * radius // HEAT_CELL
    inside = (np.abs(tips_mm.real) < RADIUS_MM - 0.01) & (np.abs(tips_mm.imag) < RADIUS_MM - 0.01)
    cells = (tips_mm[inside] * UNITS_PER_MM + complex(radius, radius)) / HEAT_CELL
    flat = cells.imag.astype(int) * side + cells.real.astype(int)
    counts = np.bincount(flat, seconds[inside], side * side).reshape(side, side).astype(np.float32)
    dwell = cv2.GaussianBlur(counts, (0, 0), HEAT_BLUR_MM * UNITS_PER_MM / HEAT_CELL)
    dwell = cv2.resize(dwell, None, fx=HEAT_CELL, fy=HEAT_CELL)
    levels = []
    for level in HEAT_LEVELS if dwell.any() else ():
        above = (dwell > level * dwell.max()).view(np.uint8)
        contours, _ = cv2.findContours(above, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        rings = (
            to_complex(cv2.approxPolyDP(contour, 0.7, True)[:, 0] - radius) for contour in contours
        )
        levels.append("".join(svg.format_path(ring, closed=True) for ring in rings))
    return levels
