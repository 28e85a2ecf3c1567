"""Propagates a finished frame's masks to the neighbouring frames, with SAM 2's tracker."""

from collections.abc import Iterator

import cv2
import numpy as np

from phacobox.constants import ANATOMY
from phacobox.datasets.coco_reader import OTHER_INSTRUMENT
from phacobox.datasets.masks import Masks, compute_mask_iou
from phacobox.errors import InputError
from phacobox.labelling.frame_store import (
    JPEG_QUALITY,
    FrameStore,
    StoredFrame,
    encode_masks,
    require_frame_capacity,
)
from phacobox.storage.labels import FrameLabel
from phacobox.util.geometry import Box
from phacobox.video.images import encode_jpeg
from phacobox.video.seek import make_interval_reader
from phacobox.vision.coco_export import segment_image
from phacobox.vision.sam import ImageEmbedding, SamModel, SamPrompt
from phacobox.vision.sam_tracker import SamTracker
from phacobox.vision.segmenter import Segmenter, select_best_detections

PROPAGATED = "propagated"  # The `why` of a draft that this module creates.
INTERVAL_S, FRAMES_PER_DIRECTION = 0.5, 2
MIN_UNCORRECTED_IOU = 0.9
MAX_AREA_RATIO = 2.5  # A larger change between frames means that the tracker lost the object.


def propagate_masks(
    frame_store: FrameStore,
    frame: StoredFrame,
    sam: SamModel,
    embedding: ImageEmbedding,
    segmenter: Segmenter,
) -> Iterator[StoredFrame]:
    """Store and yield drafts on both sides of `frame`. They replace those from an earlier call."""
    label = frame.label
    video = frame.case_id and frame_store.store.get_case_directory(frame.case_id).find_video()
    if not (video and label.shown):
        raise InputError("this frame has no video")
    require_frame_capacity(existing := frame_store.list_frames(), 2 * FRAMES_PER_DIRECTION)
    read_interval, box = make_interval_reader([video], [0.0]), Box(*label.shown)
    for direction in (-1, 1):
        tracker = MaskPropagator(sam, embedding, segmenter, frame.read_rgb(), frame.decode_masks())
        for index in range(1, FRAMES_PER_DIRECTION + 1):
            time_s = label.time_s + direction * index * INTERVAL_S
            neighbour = next(read_interval(time_s, time_s + INTERVAL_S / 2), None)
            if not neighbour or neighbour.size != label.frame_size:
                break
            masks = tracker.update(rgb := neighbour.to_rgb(label.size, box))
            if masks is None:
                break
            for old in existing:
                is_near = abs(old.label.time_s - neighbour.time_s) < INTERVAL_S / 2
                if old.owner == frame.owner and is_near and is_propagated_draft(old.label):
                    frame_store.discard_frame(old)
            draft = FrameLabel(
                **label.model_dump(include={"size", "shown", "frame_size"}),
                masks=encode_masks(masks),
                why=PROPAGATED,
                time_s=neighbour.time_s,
            )
            yield frame_store.add_frame(frame.owner, draft, encode_jpeg(rgb, JPEG_QUALITY))


def is_propagated_draft(label: FrameLabel) -> bool:
    return label.state == "proposed" and label.why == PROPAGATED


class MaskPropagator:
    """SAM 2 degrades a correct pupil or limbus, so `segmenter` supplies the uncorrected ones."""

    def __init__(
        self,
        sam: SamModel,
        embedding: ImageEmbedding,
        segmenter: Segmenter,
        rgb: np.ndarray,
        masks: Masks,
    ) -> None:
        self._sam, self._segmenter, self._masks = sam, segmenter, masks
        predicted = self._predict_masks(rgb)
        self._reviewed_classes = {*predicted, *masks, *ANATOMY}
        self._trackers = {
            name: SamTracker(sam, embedding, _build_prompt(mask), mask)
            for name, mask in masks.items()
            if name not in predicted.keys() & ANATOMY
            or compute_mask_iou(mask, predicted[name]) < MIN_UNCORRECTED_IOU
        }

    def update(self, rgb: np.ndarray) -> Masks | None:
        """Return None if an object is lost, since training would take it for background."""
        embedding, predicted = self._sam.encode_image(rgb), self._predict_masks(rgb)
        masks = {
            name: predicted[name] for name in predicted.keys() & self._masks.keys() & {*ANATOMY}
        }
        for name, tracker in self._trackers.items():
            masks[name] = tracker.update(embedding).render_mask(embedding.size)
        for name in self._masks.keys() - {OTHER_INSTRUMENT}:
            ratio = np.count_nonzero(masks.get(name, 0)) / max(self._masks[name].sum(), 1)
            if not 1 / MAX_AREA_RATIO <= ratio <= MAX_AREA_RATIO:
                return None
        self._masks = masks.copy()
        tracked = np.any([masks[name] for name in masks.keys() - ANATOMY], axis=0)
        for name in predicted.keys() - self._reviewed_classes:  # It may have just entered the view.
            masks[OTHER_INSTRUMENT] = predicted[name] & ~tracked | masks.get(
                OTHER_INSTRUMENT, False
            )
        return masks

    def _predict_masks(self, rgb: np.ndarray) -> Masks:
        box = Box(0, 0, rgb.shape[1], rgb.shape[0])
        detections = select_best_detections(segment_image(rgb, self._segmenter))
        return {name: detection.shape.render_mask(box) for name, detection in detections.items()}


def _build_prompt(mask: np.ndarray) -> SamPrompt:
    pixels = np.ascontiguousarray(mask).view(np.uint8)
    x, y = cv2.minMaxLoc(cv2.distanceTransform(pixels, cv2.DIST_L2, 3))[3]
    return SamPrompt([(x, y)], box=Box(*cv2.boundingRect(pixels)))
