"""Computes the outline, landmark and orientation of a mask, in frame coordinates."""

from dataclasses import dataclass

import cv2
import numpy as np

from phacobox.util.geometry import Box, Size
from phacobox.vision.yolact import PROTOTYPE_STRIDE, YolactInstance

# Distances are in the network's input pixels.
EDGE_PX = 2
TIP_ON_MASK_PX = 10
SHAFT_PX = 45  # The distal length that sets the direction of a bent instrument.
MIN_COMPONENT_FRACTION = 0.08  # Of the area of the largest component.
CIRCLE_PRIOR = 0.004  # Regularises an ellipse towards a circle when its visible arc is short.


@dataclass(frozen=True)
class InstanceShape:
    contours: list[np.ndarray]  # The outer contour of each component, largest first.
    point: np.ndarray  # An ellipse's centre, or an instrument's tip.
    angle_deg: float  # The long axis (0 to 180) or an instrument's direction; 0 is right, 90 down.
    axes: tuple[float, float] | None  # an ellipse's long and short diameters
    cut_off: bool  # It touches the edge of the image.
    logits: np.ndarray
    from_logits: np.ndarray  # 3x3

    def render_mask(self, box: Box, size: Size | None = None) -> np.ndarray:
        """Return the mask within `box` of the frame, as a boolean image of `size`."""
        size = size or box.size
        transform = np.linalg.inv(box.from_raster(size)) @ self.from_logits
        return cv2.warpAffine(self.logits, transform[:2], size, borderValue=[-1]) > 0


def measure_shape(
    instance: YolactInstance, content_box: Box, input_size: Size
) -> InstanceShape | None:
    """`content_box` is the part of the frame that was segmented. None for an empty mask."""
    trimmed = _remove_small_components(instance.logits)
    if trimmed is None:
        return None
    logits, corner = trimmed
    left, top = (corner + instance.origin) * PROTOTYPE_STRIDE
    upsampled = cv2.resize(logits, None, fx=PROTOTYPE_STRIDE, fy=PROTOTYPE_STRIDE)
    inside = (upsampled > 0).view(np.uint8)
    inside[: max(-top, 0)] = inside[input_size[1] - top :] = 0
    inside[:, : max(-left, 0)] = inside[:, input_size[0] - left :] = 0
    input_contours, _ = cv2.findContours(
        inside, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE, offset=(int(left), int(top))
    )
    if sum(len(contour) for contour in input_contours) < 16:
        return None
    input_contours = sorted(input_contours, key=len, reverse=True)
    outline = np.concatenate(input_contours).reshape(-1, 2)
    from_input = content_box.from_raster(input_size)
    scale, shift = from_input.diagonal()[:2], from_input[:2, 2]

    hull = cv2.convexHull(outline).reshape(-1, 2)
    at_edge = ((hull < EDGE_PX) | (hull >= np.subtract(input_size, EDGE_PX))).any(axis=1)
    axes = None
    if instance.tip is None:
        arc = hull[~at_edge] if (~at_edge).sum() >= 5 else hull
        point, axes, angle_deg = fit_ellipse(arc * scale + shift)
    else:
        tip, heading = _locate_tip(outline, instance.tip)
        point, angle_deg = tip * scale + shift, _to_degrees(heading * scale)
    region = Box(left, top, upsampled.shape[1], upsampled.shape[0])
    from_logits = from_input @ region.from_raster((logits.shape[1], logits.shape[0]))
    to_frame = from_input[:2]
    contours = [
        cv2.transform(p.astype(np.float32), to_frame).reshape(-1, 2) for p in input_contours
    ]
    return InstanceShape(contours, point, angle_deg, axes, bool(at_edge.any()), logits, from_logits)


def fit_ellipse(points: np.ndarray) -> tuple[np.ndarray, tuple[float, float], float]:
    """Return centre, diameters and angle. Unlike OpenCV's fit, this is stable on a short arc."""
    centroid = points.mean(axis=0)
    spread = max(float(np.abs(points - centroid).max()), 1.0)
    x, y = ((points - centroid) / spread).T
    terms = np.array([x * x - y * y, 2 * x * y, x, y, np.ones_like(x)])
    prior = np.diag([CIRCLE_PRIOR, CIRCLE_PRIOR, 1e-9, 1e-9, 1e-9]) * len(x)
    a, b, c, d, e = np.linalg.solve(terms @ terms.T + prior, terms @ -(x * x + y * y))
    anisotropy = float(np.hypot(a, b))
    if anisotropy > 0.95:  # So thin that the best conic is not an ellipse.
        a, b, anisotropy = a * 0.95 / anisotropy, b * 0.95 / anisotropy, 0.95
    centre = np.array([b * d - (1 - a) * c, b * c - (1 + a) * d]) / (2 * (1 - anisotropy**2))
    level = max(-e - (c * centre[0] + d * centre[1]) / 2, 0.0)
    long, short = (2 * spread * float(np.sqrt(level / (1 + side * anisotropy))) for side in (-1, 1))
    return centroid + centre * spread, (long, short), _to_degrees(np.array([-a, -b])) / 2


def _locate_tip(outline: np.ndarray, tip: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distances = np.hypot(*(outline - tip).T)
    if distances.min() > 2 * TIP_ON_MASK_PX:  # The heat map found another instrument's tip.
        tip = outline[distances.argmin()].astype(float)
        distances = np.hypot(*(outline - tip).T)
    return tip, tip - outline[distances < SHAFT_PX].mean(axis=0)


def _to_degrees(direction: np.ndarray) -> float:
    return float(np.degrees(np.arctan2(direction[1], direction[0])) % 360)


def _remove_small_components(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the large components, cropped with a margin of one cell, and the crop's origin."""
    inside = (logits > 0).view(np.uint8)
    count, labels = cv2.connectedComponents(inside)
    if count == 1:
        return None
    if count > 2:
        areas = np.bincount(labels.ravel())
        is_small = areas < MIN_COMPONENT_FRACTION * areas[1:].max()
        is_small[0] = False
        logits = np.where(is_small[labels], -logits, logits)
        inside = (logits > 0).view(np.uint8)
    left, top, width, height = cv2.boundingRect(inside)
    padded = cv2.copyMakeBorder(logits, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
    return padded[top : top + height + 2, left : left + width + 2], np.array([left - 1, top - 1])
