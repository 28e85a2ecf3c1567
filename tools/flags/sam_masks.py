"""Fits the mask blend: python -m tools.flags.sam_masks DATA_DIR SAM_DIR [--fit]

`--fit` chooses SAM 2's weight on the validation surgeries and writes it to the package. Then both
models' masks, and their blend, are scored on the scoring sets.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.analysis.verification.sam_rescoring import crop_eye_image
from phacobox.constants import ANATOMY
from phacobox.vision.sam import SAM_PX, SamModel
from phacobox.vision.segmenter import Segmenter
from phacobox.vision.signs.eye_crop import compute_eye_box
from phacobox.vision.signs.sam_refinement import (
    CROP_SIZE,
    SAM_WEIGHTS,
    SAM_WEIGHTS_FILE,
    SamRefiner,
    blend_masks,
    compute_iou,
)
from phacobox_models.dataset import VALIDATION_SURGERIES
from tools.flags.frames import ReferenceFrame, load_reference_frames, make_frame

CANDIDATE_WEIGHTS = (0.0, 0.25, 0.5, 0.75, 1.0)
# Only round pupils can be scored, and SAM 2 is meant for the others, so a tie favours it.
TIE_MARGIN = 0.003
MaskTriple = tuple[np.ndarray, np.ndarray, np.ndarray]  # true, YOLACT's, SAM 2's


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sam", type=Path)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument(
        "--every", type=int, default=1, help="score every Nth `test` frame; 0: none"
    )
    arguments = parser.parse_args()
    segmenter, sam, frames = (
        Segmenter(callers=1),
        SamModel(arguments.sam),
        arguments.data / "frames",
    )
    sam_weight = dict(SAM_WEIGHTS)
    if arguments.fit:
        validation_frames = [
            x for x in load_reference_frames(frames / "train") if x.surgery in VALIDATION_SURGERIES
        ]
        masks = list(predict_masks(validation_frames, segmenter, sam))
        for name in ANATOMY:
            scores = {
                x: _compute_mean_iou([both[name] for both in masks], x) for x in CANDIDATE_WEIGHTS
            }
            sam_weight[name] = max(
                x for x in CANDIDATE_WEIGHTS if scores[x] >= max(scores.values()) - TIE_MARGIN
            )
            print(f"validation {name}, IoU by SAM 2's weight:", scores, "chosen:", sam_weight[name])
        fitted = {
            "model": segmenter.model_name,
            "sam": sam.name,
            "frames": len(masks),
            "say": sam_weight,
        }
        SAM_WEIGHTS_FILE.write_text(json.dumps(fitted, indent=1) + "\n")
    for subset, every in (("test", arguments.every), ("other-site", 1)) if arguments.every else ():
        masks = list(predict_masks(load_reference_frames(frames / subset)[::every], segmenter, sam))
        for name in ANATOMY:
            predicted = [both[name] for both in masks]
            yolact, alone = (np.mean([compute_iou(x[0], x[i]) for x in predicted]) for i in (1, 2))
            print(
                f"{subset} {name}, {len(masks)} frames: YOLACT {yolact:.3f}, SAM 2 {alone:.3f}, "
                f"blend {_compute_mean_iou(predicted, sam_weight[name]):.3f}"
            )


def predict_masks(
    frames: list[ReferenceFrame], segmenter: Segmenter, sam: SamModel
) -> Iterator[dict[str, MaskTriple]]:
    """Yield for each frame with a detected eye. The frames are far apart, so each is prompted."""
    for frame in frames:
        eye = frame.load_eye()
        analysis = FrameAnalyser(segmenter).analyse_frame(make_frame(eye.rgb))
        box, rgb = (
            compute_eye_box(analysis.detections, analysis.content_box),
            crop_eye_image(analysis, SAM_PX),
        )
        if analysis.eye_crop is None or box is None or rgb is None:
            continue
        predicted = SamRefiner(sam).track_anatomy(analysis.eye_crop, sam.encode_image(rgb))
        to_view = np.linalg.inv(box.from_raster(CROP_SIZE))[:2]
        yield {
            name: (
                cv2.warpAffine(getattr(eye, name).view(np.uint8), to_view, CROP_SIZE),
                getattr(analysis.eye_crop, name),
                predicted.get(name, np.zeros(CROP_SIZE, np.uint8)),
            )
            for name in ANATOMY
        }


def _compute_mean_iou(masks: list[MaskTriple], sam_weight: float) -> float:
    return round(
        float(
            np.mean(
                [compute_iou(true, blend_masks(ours, sam, sam_weight)) for true, ours, sam in masks]
            )
        ),
        4,
    )


if __name__ == "__main__":
    main()
