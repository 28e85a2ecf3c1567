"""Refines the pupil and limbus: YOLACT's masks prompt SAM 2, and the two are blended."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from phacobox.constants import ANATOMY
from phacobox.util.geometry import Box
from phacobox.vision.sam import ImageEmbedding, SamModel, SamPrompt
from phacobox.vision.sam_tracker import SamTracker
from phacobox.vision.signs.eye_crop import CROP_PX, ComplicationSign, EyeCrop
from phacobox.vision.signs.iris_prolapse import LimbalAnnulus

SAM_WEIGHTS_FILE = Path(__file__).with_name("sam_say.json")
SAM_WEIGHTS: dict[str, float] = json.loads(SAM_WEIGHTS_FILE.read_bytes())["say"]
CROP_SIZE = (CROP_PX, CROP_PX)
MIN_AGREEMENT_IOU = 0.85  # Below this, SAM 2 has drifted or selected another object.
MAX_PROMPTS, MIN_QUALITY = 6, 0.5


class SamRefiner:
    """Takes the frames of one interval in order. Call `reset` between intervals."""

    def __init__(self, sam: SamModel) -> None:
        self.sam = sam
        self._trackers: dict[str, SamTracker] = {}

    def reset(self) -> None:
        self._trackers.clear()

    def refine_masks(self, eye_crop: EyeCrop, embedding: ImageEmbedding) -> EyeCrop:
        """`embedding` and `eye_crop` are of the same region."""
        masks = self.track_anatomy(eye_crop, embedding)
        blended = {x: blend_masks(getattr(eye_crop, x), masks[x], SAM_WEIGHTS[x]) for x in masks}
        return replace(eye_crop, **blended)

    def track_anatomy(self, eye_crop: EyeCrop, embedding: ImageEmbedding) -> dict[str, np.ndarray]:
        """Return SAM 2's masks of the pupil and limbus, where YOLACT has one to prompt with."""
        masks, embedding = {}, replace(embedding, size=CROP_SIZE)  # Prompts use crop coordinates.
        for name in ANATOMY:
            yolact_mask = getattr(eye_crop, name)
            tracker = self._trackers.pop(name, None)
            if not (yolact_mask > eye_crop.occluded).any():
                continue
            mask = yolact_mask
            if tracker:
                mask = _clean_mask(tracker.update(embedding).render_mask(CROP_SIZE), eye_crop)
            if tracker is None or compute_iou(mask, yolact_mask) < MIN_AGREEMENT_IOU:
                tracker = SamTracker(self.sam, embedding, _build_prompt(yolact_mask, eye_crop))
                mask = _clean_mask(tracker.prediction.render_mask(CROP_SIZE), eye_crop)
            self._trackers[name], masks[name] = tracker, mask
        return masks

    def find_prolapses(
        self, eye_crop: EyeCrop, embedding: ImageEmbedding
    ) -> list[ComplicationSign] | None:
        """The paper's automatic mask generator, prompted only on iris-coloured pixels."""
        annulus = LimbalAnnulus.from_eye_crop(eye_crop)
        if annulus is None:
            return None
        signs, embedding = [], replace(embedding, size=CROP_SIZE)
        unexplained = annulus.tissue.copy()
        for _ in range(MAX_PROMPTS):
            point = annulus.find_prompt_point(unexplained)
            if point is None:
                break
            cell, (x, y) = point
            unexplained[max(cell[0] - 2, 0) : cell[0] + 3] = False
            for prediction in self.sam.predict_alternatives(embedding, (x, y)):
                cells = annulus.to_polar(prediction.render_mask(CROP_SIZE).view(np.uint8))
                if prediction.quality >= MIN_QUALITY and (sign := annulus.score_region(cells)):
                    signs.append(sign)
                    unexplained &= ~cells
        return signs


def blend_masks(yolact_mask: np.ndarray, mask: np.ndarray, sam_weight: float) -> np.ndarray:
    """Move YOLACT's edge towards SAM 2's by `sam_weight`, if the masks are of one object."""
    if compute_iou(mask, yolact_mask) < MIN_AGREEMENT_IOU:
        return yolact_mask
    yolact_distance, sam_distance = map(_compute_signed_distance, (yolact_mask, mask))
    return np.asarray((1 - sam_weight) * yolact_distance + sam_weight * sam_distance > 0, np.uint8)


def compute_iou(one: np.ndarray, other: np.ndarray) -> float:
    return int(np.count_nonzero(one & other)) / max(int(np.count_nonzero(one | other)), 1)


def _build_prompt(yolact_mask: np.ndarray, eye_crop: EyeCrop) -> SamPrompt:
    """The paper's two positive clicks and one negative click, plus a bounding box."""
    depth = _compute_signed_distance(yolact_mask)
    clear = eye_crop.occluded == 0
    inside = []
    for target_depth in (depth.max(), 0.2 * depth.max()):
        inside.append(_find_point_at_depth(depth, target_depth, clear & (yolact_mask > 0)))
    outside = _find_point_at_depth(depth, -0.2 * depth.max(), clear)
    return SamPrompt(inside, [outside], Box(*cv2.boundingRect(yolact_mask)))


def _find_point_at_depth(
    depth: np.ndarray, target_depth: float, allowed: np.ndarray
) -> tuple[float, float]:
    y, x = divmod(int(np.where(allowed, np.abs(depth - target_depth), np.inf).argmin()), CROP_PX)
    return x, y


def _clean_mask(mask: np.ndarray, eye_crop: EyeCrop) -> np.ndarray:
    """Fill specular holes and remove instrument pixels, as in YOLACT's masks."""
    outlines, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    filled = np.zeros(CROP_SIZE, np.uint8)
    cv2.drawContours(filled, sorted(outlines, key=len)[-2:], -1, [1], cv2.FILLED)
    return np.asarray(filled > (eye_crop.tools | eye_crop.out_of_frame), np.uint8)


def _compute_signed_distance(mask: np.ndarray) -> np.ndarray:
    """Positive inside the mask, and negative outside."""
    inside, outside = (cv2.distanceTransform(x, cv2.DIST_L2, 5) for x in (mask, 1 - mask))
    return inside - outside
