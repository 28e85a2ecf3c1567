"""Compares a fine-tuned model with its base, on data that it was not trained on."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phacobox.constants import ANATOMY, CLASSES, DETECTION_THRESHOLD, LIMBUS, PUPIL
from phacobox.util.geometry import Box
from phacobox.vision.coco_export import segment_image
from phacobox.vision.segmenter import Segmenter
from phacobox_models.dataset import IGNORED, TrainingExample

MIN_SURGERIES, HELD_OUT_STRIDE = 3, 4
MIN_MATCH_IOU = 0.25
IOU_MARGINS = {"Pupil IoU": 0.02, "Limbus IoU": 0.02, "Instrument IoU": 0.05}
MIN_ERROR_MARGIN = 2


class Measure(NamedTuple):
    name: str
    old: float
    new: float
    margin: float  # The smallest change that counts as an improvement. Negative if lower is better.

    @property
    def gain(self) -> float:
        return (self.new - self.old) / self.margin


@dataclass(frozen=True)
class ModelComparison:
    surgery_count: int
    measures: list[Measure]

    @property
    def is_worse(self) -> bool:
        return any(measure.gain <= -1 for measure in self.measures)

    @property
    def is_better(self) -> bool:
        return not self.is_worse and any(measure.gain >= 1 for measure in self.measures)

    def __str__(self) -> str:
        if not self.measures:
            return (
                "There were too few surgeries to tell whether the new model is better. Label "
                "frames from three or more, so that some can be held out."
            )
        verdict = "worse" if self.is_worse else "not measurably better"
        return "\n".join([
            f"On {self.surgery_count} held-out surger{'y' if self.surgery_count == 1 else 'ies'}, "
            f"the new model is {'better' if self.is_better else f'{verdict}: keep the old one'}.\n",
            "| Measure | Old | New |\n|---|---|---|",
            *(f"| {x.name} | {round(x.old, 3):g} | {round(x.new, 3):g} |" for x in self.measures),
        ])  # fmt: skip


class FrameScore(NamedTuple):
    errors: Counter[str]  # Instruments that are "missed", "misnamed" or "false".
    areas: np.ndarray  # Intersection and union, in the order of IOU_MARGINS.


def select_held_out(surgeries: list[str]) -> list[str]:
    """Return a quarter of `surgeries`, spread over their order; none if there are too few."""
    return surgeries[1::HELD_OUT_STRIDE] if len(surgeries) >= MIN_SURGERIES else []


def compare_on_frames(
    old: Segmenter, new: Segmenter, examples: list[TrainingExample]
) -> list[Measure]:
    if not examples:
        return []
    scores = [[score_frame(segmenter, x) for x in examples] for segmenter in (old, new)]
    errors = np.array([[score.errors.total() for score in of_model] for of_model in scores])
    # The standard error of the paired difference, if the models are equally good.
    margin = max(float(np.linalg.norm(errors[1] - errors[0])), MIN_ERROR_MARGIN)
    areas = np.array([sum(score.areas for score in of_model) for of_model in scores])
    ious = (areas[..., 0] / areas[..., 1].clip(min=1)).T.tolist()
    return [Measure("Instrument errors", int(errors[0].sum()), int(errors[1].sum()), -margin)] + [
        Measure(name, pair[0], pair[1], IOU_MARGINS[name])
        for name, pair in zip(IOU_MARGINS, ious, strict=True)
    ]


def score_frame(segmenter: Segmenter, example: TrainingExample) -> FrameScore:
    """Match each labelled instrument with the accepted detection that overlaps it most.

    An unmatched detection is false, unless most of it lies on ignored pixels.
    """
    labels, is_scored = example.labels, example.labels != IGNORED
    box = Box(0, 0, labels.shape[1], labels.shape[0])
    unions, instruments = np.zeros((len(IOU_MARGINS), *labels.shape), bool), []
    for detection in segment_image(example.rgb, segmenter):
        if detection.score >= DETECTION_THRESHOLD:
            mask = detection.shape.render_mask(box)
            unions[min(CLASSES.index(detection.name), len(ANATOMY))] |= mask & is_scored
            if detection.name not in ANATOMY:
                instruments.append((detection.name, mask))
    errors: Counter[str] = Counter()
    for label in example.tips:
        expected = labels == label
        ious = [(x & expected).sum() / (x & is_scored | expected).sum() for _, x in instruments]
        if max(ious, default=0) < MIN_MATCH_IOU:
            errors["missed"] += 1
        else:
            errors["misnamed"] += instruments.pop(int(np.argmax(ious)))[0] != CLASSES[label]
    errors["false"] = sum(
        2 * int(is_scored[mask].sum()) > int(mask.sum()) for _, mask in instruments
    )
    expected = np.stack([labels == PUPIL, labels <= LIMBUS, np.isin(labels, list(example.tips))])
    return FrameScore(errors, np.stack([unions & expected, unions | expected], 1).sum(axis=(2, 3)))
