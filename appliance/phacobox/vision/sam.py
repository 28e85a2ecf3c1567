"""SAM 2.1 on ONNX Runtime: `encode_image` once per image, then `predict_mask` per prompt."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from phacobox.errors import InputError
from phacobox.util.files import compute_sha256
from phacobox.util.geometry import Box, Size
from phacobox.util.parallel import get_cpu_count
from phacobox.video.frame import resize_antialiased
from phacobox.vision.backends import has_cuda, open_session

SAM_PX = 512
MASK_PX, CELLS = SAM_PX // 4, SAM_PX // 16
QUANTISED = ("encoder", "attention", "memory")  # The decoder is small, and determines the edges.
GRAPHS = (*QUANTISED, "decoder")
INT8, FLOAT = "int8", "float"
PADDING, OUTSIDE, INSIDE, TOP_LEFT, BOTTOM_RIGHT = range(-1, 4)  # The labels of prompt points.
ABSENT_LOGIT = -1024.0
STABLE_DELTA, STABILITY_THRESHOLD = 0.05, 0.98

Point = tuple[float, float]


def get_graph_path(directory: Path, graph: str, precision: str) -> Path:
    return directory / f"{graph}.{precision}.onnx"


@dataclass(frozen=True)
class SamPrompt:
    """Coordinates are in the encoded image."""

    inside: Sequence[Point] = ()
    outside: Sequence[Point] = ()
    box: Box | None = None


@dataclass(frozen=True)
class ImageEmbedding:
    size: Size
    fine: np.ndarray
    middle: np.ndarray
    features: np.ndarray
    without_memory: np.ndarray


@dataclass(frozen=True)
class SamPrediction:
    logits: np.ndarray  # MASK_PX square, over the whole image.
    quality: float  # The model's estimate of its IoU.
    present: bool
    pointer: np.ndarray  # SAM 2's object pointer, for the tracker's memory.

    def render_mask(self, size: Size) -> np.ndarray:
        return cv2.resize(self.logits, size) > 0


class SamModel:
    def __init__(self, directory: Path, threads: int = 0, precision: str | None = None) -> None:
        """By default int8 on the CPU, and float on a GPU, which lacks these int8 operators."""
        precision = precision or (FLOAT if has_cuda() else INT8)
        self.name = directory.name
        self._sessions, self._files = {}, []
        for graph in GRAPHS:
            file = get_graph_path(directory, graph, precision if graph in QUANTISED else FLOAT)
            self._files.append(file)
            try:
                self._sessions[graph] = open_session(file, threads or get_cpu_count())
            except Exception as error:  # ONNX Runtime has no common base class for its errors
                raise InputError(f"{file}: missing, or not a model that can be run") from error

    @cached_property
    def identity(self) -> str:
        """A hash of the graphs in use."""
        return hashlib.sha256("".join(map(compute_sha256, self._files)).encode()).hexdigest()[:24]

    def encode_image(self, rgb: np.ndarray) -> ImageEmbedding:
        """`rgb` is resized to SAM_PX square, so crop it to the region of interest first."""
        outputs = self.run_graph("encoder", rgb=resize_antialiased(rgb, (SAM_PX, SAM_PX)))
        return ImageEmbedding((rgb.shape[1], rgb.shape[0]), *outputs)

    def predict_mask(self, embedding: ImageEmbedding, prompt: SamPrompt) -> SamPrediction:
        return self.decode_mask(embedding, embedding.without_memory, prompt)

    def predict_alternatives(self, embedding: ImageEmbedding, point: Point) -> list[SamPrediction]:
        """Return three masks for an ambiguous click, best first."""
        predictions = self._decode_all_masks(
            embedding, embedding.without_memory, SamPrompt([point])
        )[1:]
        return sorted(predictions, key=lambda prediction: -prediction.quality)

    def decode_mask(
        self, embedding: ImageEmbedding, features: np.ndarray, prompt: SamPrompt
    ) -> SamPrediction:
        single, *alternatives = self._decode_all_masks(embedding, features, prompt)
        best = max(alternatives, key=lambda prediction: prediction.quality)
        if prompt.box or len(prompt.inside) + len(prompt.outside) > 1:
            strict_area = (single.logits > STABLE_DELTA).sum()
            loose_area = (single.logits > -STABLE_DELTA).sum()
            chosen = single if strict_area >= STABILITY_THRESHOLD * loose_area else best
            return SamPrediction(chosen.logits, chosen.quality, chosen.present, single.pointer)
        return best

    def run_graph(self, graph: str, **inputs: np.ndarray) -> list[np.ndarray]:
        return list(self._sessions[graph].run(None, inputs))

    def _decode_all_masks(
        self, embedding: ImageEmbedding, features: np.ndarray, prompt: SamPrompt
    ) -> list[SamPrediction]:
        labelled_points = [(point, INSIDE) for point in prompt.inside]
        labelled_points += [(point, OUTSIDE) for point in prompt.outside]
        if prompt.box:
            left, top, width, height = prompt.box
            labelled_points[:0] = [
                ((left, top), TOP_LEFT),
                ((left + width, top + height), BOTTOM_RIGHT),
            ]
        labelled_points += [((0, 0), PADDING)] * (1 if labelled_points else 2)
        points = np.array([x for x, _ in labelled_points]) * SAM_PX / np.array(embedding.size)
        logits, qualities, pointers, presence = self.run_graph(
            "decoder",
            fine=embedding.fine,
            middle=embedding.middle,
            features=features,
            points=points.astype(np.float32),
            labels=np.array([label for _, label in labelled_points], np.int64),
        )
        present = bool(presence[0] > 0)
        if not present:
            logits[:] = ABSENT_LOGIT
        outputs = zip(logits, qualities.tolist(), pointers, strict=True)
        return [
            SamPrediction(mask, quality, present, pointer) for mask, quality, pointer in outputs
        ]
