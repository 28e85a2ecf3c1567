"""Identifies an eye by its perilimbal vessels, which surgery does not change."""

from dataclasses import dataclass

import cv2
import numpy as np

from phacobox.constants import ANATOMY
from phacobox.util.geometry import Box
from phacobox.vision.segmenter import Detection

LIMBUS_RADIUS_PX, SIDE_PX = 80, 288
ANNULUS_RADII = (1.05, 1.8)  # in limbus radii
MAX_KEYPOINTS, MIN_KEYPOINTS = 300, 60
MAX_SHIFT, INLIER_DISTANCE = 0.6, 0.04  # in limbus radii
MIN_INLIERS = 20  # See tools/score_vessels.py.
GLARE_LEVEL = 235

_RADII = np.hypot(*(np.indices((SIDE_PX, SIDE_PX)) - SIDE_PX / 2)) / LIMBUS_RADIUS_PX
_ANNULUS_MASK = ((ANNULUS_RADII[0] < _RADII) & (ANNULUS_RADII[1] > _RADII)).astype(np.uint8)


@dataclass(frozen=True)
class VesselFeatures:
    points: np.ndarray  # Keypoints, in limbus radii from its centre.
    descriptors: np.ndarray  # Upright ORB descriptors.

    def count_inliers(self, other: "VesselFeatures") -> int:
        """Count the keypoint matches that fit one similarity transform."""
        own_bits, other_bits = (
            np.unpackbits(v.descriptors, axis=1) - np.float32(0.5) for v in (self, other)
        )
        similarity = own_bits @ other_bits.T
        x, y = (self.points[:, [axis]] - other.points[:, axis] for axis in (0, 1))
        similarity[x * x + y * y > MAX_SHIFT**2] = -1
        best = similarity.argmax(axis=1)
        is_mutual = similarity.argmax(axis=0)[best] == np.arange(len(best))
        paired = is_mutual & (similarity.max(axis=1) > 0)
        if paired.sum() < 4:
            return 0
        fit, inliers = cv2.estimateAffinePartial2D(
            self.points[paired],
            other.points[best[paired]],
            ransacReprojThreshold=INLIER_DISTANCE,
            maxIters=300,
            refineIters=0,
        )
        return 0 if fit is None else int(inliers.sum())

    def matches(self, other: "VesselFeatures") -> bool:
        return self.count_inliers(other) >= MIN_INLIERS


def extract_vessel_features(
    rgb: np.ndarray, content_box: Box, detections: dict[str, Detection]
) -> VesselFeatures | None:
    """`rgb` is an image of `content_box`. None if too little sclera is visible."""
    limbus, size = detections["limbus"].shape, (rgb.shape[1], rgb.shape[0])
    assert limbus.axes
    zoom = 2 * LIMBUS_RADIUS_PX / max(limbus.axes[0], 1.0)
    centring = np.column_stack([zoom * np.eye(2), SIDE_PX / 2 - zoom * limbus.point])
    transform, square = centring @ content_box.from_raster(size), (SIDE_PX, SIDE_PX)
    unoccluded: np.ndarray = np.ones(rgb.shape[:2], np.uint8)
    for name, detection in detections.items():
        if name not in ANATOMY:
            unoccluded[detection.shape.render_mask(content_box, size)] = 0
    eye = cv2.warpAffine(rgb, transform, square, borderMode=cv2.BORDER_REPLICATE)
    unoccluded = cv2.warpAffine(unoccluded, transform, square, flags=cv2.INTER_NEAREST)
    unoccluded[eye[..., 2] >= GLARE_LEVEL] = 0
    usable = cv2.erode(unoccluded, np.ones((7, 7), np.uint8)) & _ANNULUS_MASK
    sampled = usable[::2, ::2] > 0
    if not sampled.any():
        return None
    # Blood absorbs green more than red. Logarithms cancel the illumination.
    red, green = (cv2.log(eye[..., channel] + np.float32(8)) for channel in (0, 1))
    blood = 2 * green - red
    detail = cv2.GaussianBlur(blood, (0, 0), 0.8) - cv2.GaussianBlur(blood, (0, 0), 4)
    median_detail = np.median(np.abs(detail[::2, ::2][sampled]))
    grey = (128 + 100 * np.tanh(detail / (5 * (median_detail + 1e-3)))).astype(np.uint8)
    orb = cv2.ORB.create(MAX_KEYPOINTS, nlevels=1, edgeThreshold=10, patchSize=25, fastThreshold=10)
    keypoints = orb.detect(grey, usable)
    for keypoint in keypoints:
        keypoint.angle = 0  # The eye barely rotates, and upright descriptors discriminate better.
    keypoints, descriptors = orb.compute(grey, keypoints)
    if len(keypoints) < MIN_KEYPOINTS:
        return None
    pixels = np.array([keypoint.pt for keypoint in keypoints], np.float32)
    points = (pixels - SIDE_PX / 2) / LIMBUS_RADIUS_PX
    return VesselFeatures(points, descriptors)
