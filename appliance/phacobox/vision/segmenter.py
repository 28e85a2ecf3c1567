"""Segments the eye and the instruments in one image."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

import phacobox_models
from phacobox.constants import ANATOMY, DETECTION_THRESHOLD, INSTRUMENTS, LIMBUS, PUPIL
from phacobox.errors import InputError
from phacobox.util.geometry import Box, Size
from phacobox.util.parallel import get_cpu_count
from phacobox.vision import backends, yolact
from phacobox.vision.landmarks import InstanceShape, measure_shape

SHIPPED_MODEL = Path(phacobox_models.__file__).parent / "weights"
MODEL_FILE, GPU_MODEL_FILE = "model.int8.onnx", "model.fp16.onnx"
INPUT_PIXELS = 512 * 288
MAX_CALLERS = 4  # With more threads, the GIL limits throughput.
MIN_CLASS_PROBABILITY = 0.03
STABILITY_LOGIT, MIN_MASK_STABILITY = 3.0, 0.5  # Real limbus masks score 0.68 or more.
PAIRED_INSTRUMENTS = {"forceps"}  # A suture is tied with one in each hand.


@dataclass(frozen=True)
class Detection:
    """A score below DETECTION_THRESHOLD is tentative, such as an instrument's second class."""

    name: str
    score: float
    shape: InstanceShape
    lens_state: np.ndarray | None = None  # On the pupil: a probability for each of LENS_STATES.


class Segmenter:
    """Safe to call from `callers` threads at once, which share `threads` cores."""

    def __init__(
        self,
        model: Path | None = None,
        backend: str | None = None,
        callers: int | None = None,
        threads: int | None = None,
    ) -> None:
        self.model_name, file = compute_model_name(model), (model or SHIPPED_MODEL) / MODEL_FILE
        backend = backend or backends.list_backends()[0]
        if backend not in backends.list_backends():
            raise InputError(f"the {backend} backend is not installed on this machine")
        # CUDA has no int8 kernels for this graph. Older model directories have only the int8 file.
        gpu_file = file.with_name(GPU_MODEL_FILE)
        if backend == "onnxruntime" and backends.has_cuda() and gpu_file.is_file():
            file = gpu_file
        threads = threads or get_cpu_count()
        self.callers = callers or min(threads, MAX_CALLERS)
        cv2.setNumThreads(0)  # The callers already use all cores.
        try:
            self._backend = backends.BACKENDS[backend](file, self.callers, threads)
        except Exception as error:  # Neither runtime has a base class for its errors.
            raise InputError(f"{file}: {backend} cannot load this model: {error}") from error
        self.backend_name = self._backend.name

    def segment(self, rgb: np.ndarray, content_box: Box) -> list[Detection]:
        """`rgb` is `content_box` at its input size. Sorted by score, in frame coordinates."""
        detections = []
        assigned_classes: set[str] = set()
        prototypes, cells = self._backend.infer(rgb)
        instances = yolact.decode_instances(prototypes, cells)
        for instance in sorted(instances, key=_compute_confidence, reverse=True):
            shape = measure_shape(instance, content_box, (rgb.shape[1], rgb.shape[0]))
            if shape and not (instance.anchor == LIMBUS and _is_unstable_mask(shape.logits)):
                lens_state = yolact.decode_lens_state(cells) if instance.anchor == PUPIL else None
                named = [
                    Detection(name, score, shape, lens_state)
                    for name, score in _rank_classes(instance, assigned_classes)
                ]
                assigned_classes.add(named[0].name)
                detections += named
        return sorted(detections, key=lambda detection: -detection.score)


def compute_model_name(model: Path | None) -> str:
    """Return the name, derived from its checksum, that results record for `model`."""
    file = (model or SHIPPED_MODEL) / MODEL_FILE
    if not file.is_file():
        raise InputError(f"{file.parent}: not a model directory: it has no {MODEL_FILE}")
    return f"yolact-int8-{hashlib.sha256(file.read_bytes()).hexdigest()[:12]}"


def compute_input_size(image_size: Size) -> Size:
    """Scale to INPUT_PIXELS in area, keeping the aspect ratio, in multiples of 32."""
    aspect = min(max(image_size[0] / image_size[1], 1 / 3), 3)
    width, height = math.sqrt(INPUT_PIXELS * aspect), math.sqrt(INPUT_PIXELS / aspect)
    return round(width / 32) * 32, round(height / 32) * 32


def select_best_detections(detections: list[Detection]) -> dict[str, Detection]:
    """Return the best confident detection of each class. `detections` is sorted by score."""
    return {x.name: x for x in reversed(detections) if x.score >= DETECTION_THRESHOLD}


def _is_unstable_mask(logits: np.ndarray) -> bool:
    """A concentric pattern can score as an eye, but its mask has no sharp edge."""
    strict_area = np.count_nonzero(logits > STABILITY_LOGIT)
    loose_area = np.count_nonzero(logits > -STABILITY_LOGIT)
    return bool(strict_area < MIN_MASK_STABILITY * loose_area)


def _compute_confidence(instance: yolact.YolactInstance) -> float:
    probabilities = instance.class_probabilities
    return instance.presence * (1.0 if probabilities is None else float(probabilities.max()))


def _rank_classes(
    instance: yolact.YolactInstance, assigned_classes: set[str]
) -> list[tuple[str, float]]:
    if instance.class_probabilities is None:
        return [(ANATOMY[instance.anchor], instance.presence)]
    # Two hands rarely hold the same instrument, so a class already assigned has a low prior.
    priors = [0.1 if name in assigned_classes - PAIRED_INSTRUMENTS else 1.0 for name in INSTRUMENTS]
    weights = instance.class_probabilities * priors
    ranked = sorted(zip((weights / weights.sum()).tolist(), INSTRUMENTS, strict=True), reverse=True)
    (probability, name), *others = ranked
    # On validation frames, a presence well below 1 is usually a false positive.
    presence = instance.presence**2
    # An uncertain class must not suppress the detection, so the top class keeps most of the score.
    alternatives = [(x, presence * p * 0.99) for p, x in others[:2] if p > MIN_CLASS_PROBABILITY]
    return [(name, presence * probability**0.5), *alternatives]
