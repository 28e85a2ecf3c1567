"""Labelled real frames at full size, and short sequences generated from them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from pycocotools import mask as rle

from phacobox.constants import ANATOMY
from phacobox.simulator.signs import MaskedEye
from phacobox.video.frame import Frame
from phacobox.video.images import read_image

VIDEO_FPS = 30
NOT_ROUTINE = ("cadis-19",)  # includes a vitrectomy
IRREGULAR_PUPILS = ("cadis-8",)  # Posterior synechiae, then iris hooks.


@dataclass(frozen=True)
class ReferenceFrame:
    file: Path
    surgery: str
    number: int  # in its surgery's video
    masks: list[tuple[str, Any]]  # class name, RLE

    def load_eye(self) -> MaskedEye:
        rgb = read_image(self.file)
        masks = {name: np.zeros(rgb.shape[:2], bool) for name in (*ANATOMY, "tools")}
        for name, encoded in self.masks:
            masks[name if name in ANATOMY else "tools"] |= rle.decode(encoded) > 0
        return MaskedEye(rgb, **masks)

    def contains_class(self, name: str) -> bool:
        return any(name == shown for shown, _ in self.masks)


def load_reference_frames(directory: Path) -> list[ReferenceFrame]:
    """Load the routine surgeries of a COCO directory, sorted by surgery and time."""
    data = json.loads((directory / "instances.json").read_bytes())
    names = {category["id"]: category["name"] for category in data["categories"]}
    masks = defaultdict(list)
    for annotation in data["annotations"]:
        masks[annotation["image_id"]].append(
            (names[annotation["category_id"]], annotation["segmentation"])
        )
    frames = [
        ReferenceFrame(
            directory / "images" / x["file_name"], x["surgery"], x.get("frame", 0), masks[x["id"]]
        )
        for x in data["images"]
        if x["surgery"] not in NOT_ROUTINE
    ]
    return sorted(frames, key=lambda frame: (frame.surgery, frame.number))


def make_frame(rgb: np.ndarray, time_s: float = 0.0) -> Frame:
    return Frame(av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24"), time_s)


def simulate_camera_motion(
    images: list[np.ndarray], rng: np.random.Generator, fps: float
) -> Iterator[tuple[np.ndarray, float]]:
    """Yield each image as one frame with drift, rotation, zoom and sensor noise."""
    height, width = images[0].shape[:2]
    hertz, phases = rng.uniform(0.1, 0.4, 4), rng.uniform(0, 2 * np.pi, 4)
    noise = rng.normal(0, 2.5, (height + 64, width, 3)).round().astype(np.int16)
    for index, rgb in enumerate(images):
        x, y, rotation, zoom = np.sin(2 * np.pi * hertz * index / fps + phases)
        transform = cv2.getRotationMatrix2D((width / 2, height / 2), 3 * rotation, 1 + 0.03 * zoom)
        transform[:, 2] += 0.03 * height * np.array([x, y])
        moved = cv2.warpAffine(rgb, transform, (width, height), borderMode=cv2.BORDER_REPLICATE)
        grain = noise[rng.integers(64) :][:height]
        yield cv2.add(moved, grain, dtype=cv2.CV_8U), index / fps
