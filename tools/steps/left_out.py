"""Runs segmentation models on labelled real frames that they were not trained on."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np

from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.constants import ANATOMY, CLASSES, DETECTION_THRESHOLD, INSTRUMENTS, LENS_STATES
from phacobox.datasets.coco_reader import OTHER_INSTRUMENT, parse_coco_images
from phacobox.video.frame import Frame
from phacobox.video.images import read_image
from phacobox.vision.segmenter import Segmenter

CADIS_FPS = 30
TIP_TOLERANCE_PX = 20
MAX_DEGRADED_FRAMES = 50


def _shift_colours(rgb: np.ndarray) -> np.ndarray:
    return np.asarray(cv2.convertScaleAbs((rgb / 255) ** (1.8, 0.9, 0.5), alpha=255))


def _darken(rgb: np.ndarray) -> np.ndarray:
    noise = np.random.default_rng(0).normal(0, 9, rgb.shape)
    return np.asarray(cv2.convertScaleAbs((rgb * 0.25 + noise).clip(0)))


# These stand for worse microscopes than any in the data, to give a range of error rates.
DEGRADATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tinted": _shift_colours,
    "dark": _darken,
    "blurred": lambda rgb: cv2.GaussianBlur(rgb, (0, 0), 6),
}
LABEL_DTYPE = np.dtype([("surgery", "U24"), ("is_wrong", "?"), ("lens_state", "i1")])


@dataclass(frozen=True)
class LeftOutSet:
    name: str
    degradation: str
    frames: np.ndarray  # timed from the start of each surgery, where that is known
    labels: np.ndarray


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory that holds timelines/ and clips/")
    parser.add_argument(
        "--left-out",
        nargs="+",
        action="append",
        default=[],
        metavar="MODEL COCO_DIR [SURGERY]",
        help="a model, and labelled frames that it was not trained on (all, or some surgeries)",
    )
    parser.add_argument("--cache", type=Path, help="keep the models' output in this directory")
    return parser


def observe_left_out(arguments: argparse.Namespace) -> list[LeftOutSet]:
    sets = []
    for model, directory, *surgeries in arguments.left_out:
        segmenter = Segmenter(Path(model), threads=1)
        name = f"{Path(directory).name}, {segmenter.model_name}"
        for degradation in ("", *DEGRADATIONS):
            file = arguments.cache and arguments.cache / f"{name} {degradation}.npz"
            if file and file.exists():
                arrays = dict(np.load(file))
            else:
                arrays = _observe(segmenter, Path(directory), surgeries, degradation)
                if file:
                    np.savez(file, frames=arrays["frames"], labels=arrays["labels"])
            sets.append(LeftOutSet(name, degradation, **arrays))
    return sets


def _observe(
    segmenter: Segmenter, directory: Path, surgeries: list[str], degradation: str
) -> dict[str, np.ndarray]:
    content = (directory / "instances.json").read_bytes()
    times_s = {x["file_name"]: x.get("frame", 0) / CADIS_FPS for x in json.loads(content)["images"]}
    images = parse_coco_images(content, str(directory))
    images = [image for image in images if not surgeries or image.surgery in surgeries]
    images.sort(key=lambda image: (image.surgery, times_s[image.file_name]))
    frames, labels = [], []
    for image in images[:: len(images) // MAX_DEGRADED_FRAMES + 1 if degradation else 1]:
        rgb, time_s = read_image(directory / "images" / image.file_name), times_s[image.file_name]
        rgb = DEGRADATIONS[degradation](rgb) if degradation else rgb
        frame = Frame(av.VideoFrame.from_ndarray(rgb, format="rgb24"), time_s)
        frames.append(FrameAnalyser(segmenter).analyse_frame(frame).record)
        lens_state = LENS_STATES.index(image.lens_state) if image.lens_state in LENS_STATES else -1
        labels.append(
            (image.surgery, _is_wrong(frames[-1][0], list(image.decode_masks())), lens_state)
        )
    return {"frames": np.concatenate(frames), "labels": np.array(labels, LABEL_DTYPE)}


def _is_wrong(record: np.ndarray, masks: list[tuple[str, np.ndarray]]) -> bool:
    """Return whether an instrument is missed, or a tip is not on a mask of its class."""
    seen = [
        name
        for name, score in zip(CLASSES, record["score"], strict=True)
        if score >= DETECTION_THRESHOLD
    ]
    for name in set(seen) - set(ANATOMY):
        left, top = np.maximum(record["point"][CLASSES.index(name)] - TIP_TOLERANCE_PX, 0).astype(
            int
        )
        near_tip = np.s_[top : top + 2 * TIP_TOLERANCE_PX, left : left + 2 * TIP_TOLERANCE_PX]
        if not any(
            label in (name, OTHER_INSTRUMENT) and mask[near_tip].any() for label, mask in masks
        ):
            return True
    return any(label in INSTRUMENTS and label not in seen for label, _ in masks)
