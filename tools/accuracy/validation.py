"""Scores a model on the validation surgeries of each COCO directory, or on --all its frames."""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from phacobox.constants import (
    ANATOMY,
    CLASS_INDEX,
    CLASSES,
    DETECTION_THRESHOLD,
    LENS_STATES,
    LIMBUS,
)
from phacobox.util.geometry import Box
from phacobox.vision.coco_export import segment_image
from phacobox.vision.segmenter import Detection, Segmenter, select_best_detections
from phacobox_models.dataset import (
    IGNORED,
    UNKNOWN_STATE,
    TrainingExample,
    is_validation_surgery,
    load_coco_examples,
)

FAR_RADII = 2.0  # From the centre of the limbus.
MIN_MATCH_IOU = 0.1
MIN_INSTANCES = 3  # For a class to count towards the mean IoU.
TIP_ERROR_WIDTH_PX = 456
Boxes = dict[tuple[str, str], np.ndarray]  # By surgery and class, as fractions of the image.


class ValidationScores:
    def __init__(self, published_boxes: Boxes) -> None:
        self._published_boxes = published_boxes
        self._areas: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
        self._samples: dict[str, list[float]] = defaultdict(list)
        self._confusion: dict[str, Counter[str]] = defaultdict(Counter)

    def add_frame(self, example: TrainingExample, detections: list[Detection]) -> None:
        labels, (centre, radius) = example.labels, example.eye
        frame = Box(0, 0, labels.shape[1], labels.shape[0])
        found = [
            (d, d.shape.render_mask(frame)) for d in detections if d.score >= DETECTION_THRESHOLD
        ]
        instruments = [(d, mask) for d, mask in found if d.name not in ANATOMY]
        groups = {name: [name] for name in CLASSES} | {"any instrument": CLASSES[len(ANATOMY) :]}
        for group, names in groups.items():
            expected = np.isin(labels, [CLASS_INDEX[name] for name in names])
            expected = labels <= LIMBUS if group == "limbus" else expected
            predicted = np.zeros_like(expected)
            for detection, mask in found:
                predicted |= mask & (labels != IGNORED) & (detection.name in names)
            self._areas[group] += (
                (expected & predicted).sum(),
                (expected | predicted).sum(),
                expected.any(),
            )
        is_far = [
            np.linalg.norm(d.shape.point - centre) > FAR_RADII * radius for d, _ in instruments
        ]
        self._samples["Frames with a tip far from the eye"].append(any(is_far))
        is_instrument = np.isin(labels, [*example.tips, IGNORED])
        is_false = [is_instrument[mask].sum() < 0.1 * mask.sum() for _, mask in instruments]
        self._samples["Frames with a false instrument"].append(any(is_false))
        for label, tip in example.tips.items():
            ious = [_compute_iou(mask, labels == label) for _, mask in instruments]
            match = (
                instruments[int(np.argmax(ious))][0]
                if max(ious, default=0) > MIN_MATCH_IOU
                else None
            )
            self._confusion[CLASSES[label]][match.name if match else "missed"] += 1
            self._samples["Instruments rightly named"].append(
                bool(match and match.name == CLASSES[label])
            )
            if match and match.name in ("phaco", "second_instrument"):
                error = np.linalg.norm(match.shape.point - tip) * TIP_ERROR_WIDTH_PX / frame.width
                self._samples[f"Tip error in px, {match.name}"].append(float(error))
        self._add_anatomy(example, select_best_detections(detections), frame)

    def _add_anatomy(
        self, example: TrainingExample, best: dict[str, Detection], frame: Box
    ) -> None:
        for name in ANATOMY:
            if (box := self._published_boxes.get((example.surgery, name))) is not None:
                mask = (
                    best[name].shape.render_mask(frame) if name in best else np.zeros((1, 1), bool)
                )
                predicted = np.divide(cv2.boundingRect(mask.view(np.uint8)), frame.size * 2)
                iris = example.surgery.split("-")[1]
                self._samples[f"Box IoU, {name}, {iris} iris"].append(
                    _compute_box_iou(predicted, box)
                )
        probabilities = best["pupil"].lens_state if "pupil" in best else None
        if probabilities is not None and example.lens_state != UNKNOWN_STATE:
            self._confusion[LENS_STATES[example.lens_state]][
                LENS_STATES[probabilities.argmax()]
            ] += 1

    def __str__(self) -> str:
        ious = {name: both / either for name, (both, either, count) in self._areas.items() if count}
        common = [ious[name] for name in CLASSES if self._areas[name][2] >= MIN_INSTANCES]
        lines = [f"Mean IoU: {np.mean(common):.3f}"]
        lines += [
            f"IoU, {name}: {iou:.3f} (n={self._areas[name][2]:.0f})" for name, iou in ious.items()
        ]
        lines += [
            f"{name}: {np.mean(x):.3f} (n={len(x)})" for name, x in sorted(self._samples.items())
        ]
        lines += [
            f"{name} predicted as: {dict(x.most_common())}"
            for name, x in sorted(self._confusion.items())
        ]
        return "\n".join(lines)


def score_examples(
    examples: list[TrainingExample], segment: Callable[[np.ndarray], list[Detection]], boxes: Boxes
) -> ValidationScores:
    scores = ValidationScores(boxes)
    for example in examples:
        scores.add_frame(example, segment(example.rgb))
    return scores


def read_published_boxes(file: Path) -> Boxes:
    coco = json.loads(file.read_bytes())
    names, images = ({item["id"]: item for item in coco[key]} for key in ("categories", "images"))
    boxes = {}
    for annotation in coco["annotations"]:
        image, name = images[annotation["image_id"]], names[annotation["category_id"]]["name"]
        boxes[image["surgery"], name] = np.divide(
            annotation["bbox"], [image["width"], image["height"]] * 2
        )
    return boxes


def _compute_iou(mask: np.ndarray, other: np.ndarray) -> float:
    return float((mask & other).sum() / max((mask | other).sum(), 1))


def _compute_box_iou(box: np.ndarray, other: np.ndarray) -> float:
    sides = np.minimum(box[:2] + box[2:], other[:2] + other[2:]) - np.maximum(box[:2], other[:2])
    intersection = sides.clip(0).prod()
    return float(intersection / (box[2:].prod() + other[2:].prod() - intersection))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frames", type=Path, nargs="+", help="COCO directories, one per hospital")
    parser.add_argument("--model", type=Path, help="default: the shipped model")
    parser.add_argument("--boxes", type=Path, help="the published boxes.json of the Chicago frames")
    parser.add_argument(
        "--all", action="store_true", help="for a hospital that the model never saw"
    )
    arguments = parser.parse_args()
    segment = partial(segment_image, segmenter=Segmenter(arguments.model))
    boxes = read_published_boxes(arguments.boxes) if arguments.boxes else {}
    for directory in arguments.frames:
        examples = load_coco_examples([directory])
        examples = [e for e in examples if arguments.all or is_validation_surgery(e.surgery)]
        if not examples:
            parser.error(f"{directory}: no validation surgery; use --all")
        print(f"\n{directory}: {len(examples)} frames\n{score_examples(examples, segment, boxes)}")


if __name__ == "__main__":
    main()
