"""Labelled frames, read from COCO directories or rendered by the simulator."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from phacobox.constants import ANATOMY, CLASS_INDEX, CLASSES, LENS_STATES, LIMBUS
from phacobox.datasets.coco_reader import LabelledFrame, read_labelled_frames
from phacobox.simulator.renderer import BACKGROUND_LABEL, EyeRenderer
from phacobox.simulator.scenario import Scenario, SimulatedScene
from phacobox.vision.segmenter import INPUT_PIXELS

IGNORED = 254  # A label that is neither a target nor background.
UNKNOWN_STATE = -1
STORED_SCALE = 1.25  # Relative to the network's input, so that zooming in finds real detail.
SIMULATED = "simulated"
VALIDATION_SURGERIES = ("cadis-3", "cadis-20", "cadis-21")


@dataclass(frozen=True)
class TrainingExample:
    rgb: np.ndarray
    labels: np.ndarray  # A class index, BACKGROUND_LABEL or IGNORED. LIMBUS marks the iris ring.
    tips: dict[int, np.ndarray]
    surgery: str = ""
    source_classes: dict[str, str] = field(default_factory=dict)
    lens_state: int = UNKNOWN_STATE  # An index into LENS_STATES.
    weight: float = 1.0  # Scales the probability of sampling it.

    @cached_property
    def eye(self) -> tuple[np.ndarray, float]:
        """The centre and radius of the limbus, or of the image if it shows no eye."""
        hull = find_convex_hull(self.labels <= LIMBUS)
        if hull is None:
            return np.array(self.labels.shape[::-1]) / 2, min(self.labels.shape) / 2
        centre, radius = cv2.minEnclosingCircle(hull)
        return np.array(centre), max(radius, 10)


def is_validation_surgery(surgery: str) -> bool:
    """A third of Chicago is held out in blocks, since consecutive frames can show the same eye."""
    if match := re.fullmatch(r"chicago-\w+-(\d{3})", surgery):
        return int(match[1]) // 12 % 3 == 0
    return surgery in VALIDATION_SURGERIES


def load_coco_examples(directories: list[Path]) -> list[TrainingExample]:
    return [build_example(frame) for path in directories for frame in read_labelled_frames(path)]


def simulate_examples(
    patient_count: int = 80, frames_per_patient: int = 8
) -> list[TrainingExample]:
    examples = []
    for seed in range(1000, 1000 + patient_count):  # The demo and the tests use lower seeds.
        scenario, renderer = Scenario(seed), EyeRenderer(seed)
        times_s = np.random.default_rng(seed).uniform(0, scenario.duration_s, frames_per_patient)
        for scene in map(scenario.get_scene, times_s):
            frame, state = renderer.render(scene), _get_simulated_lens_state(scene)
            tips = {CLASS_INDEX[n]: tip for n, tip in frame.points.items() if n not in ANATOMY}
            examples.append(TrainingExample(frame.rgb, frame.labels, tips, SIMULATED, {}, state))
    return examples


def find_convex_hull(mask: np.ndarray) -> np.ndarray | None:
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.convexHull(np.concatenate(contours)) if contours else None


def find_entry_point(mask: np.ndarray, eye_centre: np.ndarray) -> np.ndarray:
    """Where `mask` touches the image's edge, or else its pixel farthest from `eye_centre`."""
    pixels = cv2.findNonZero(mask.view(np.uint8)).reshape(-1, 2)
    at_edge = ((pixels < 3) | (pixels >= np.array(mask.shape[::-1]) - 3)).any(axis=1)
    if at_edge.any():
        return np.asarray(pixels[at_edge].mean(axis=0))
    return np.asarray(pixels[np.linalg.norm(pixels - eye_centre, axis=1).argmax()], float)


def _get_simulated_lens_state(scene: SimulatedScene) -> int:
    if 0 < scene.cataract_fraction < 0.1:
        return UNKNOWN_STATE
    return LENS_STATES.index(
        "cataract" if scene.cataract_fraction else "iol" if scene.has_iol else "empty"
    )


def build_example(frame: LabelledFrame) -> TrainingExample:
    height, width = frame.rgb.shape[:2]
    labels = np.full((height, width), BACKGROUND_LABEL, np.uint8)
    for name, mask in sorted(frame.masks, key=lambda m: (m[0] != "limbus", m[0] != "pupil")):
        labels[mask] = CLASS_INDEX.get(name, IGNORED)
    scale = STORED_SCALE * np.sqrt(INPUT_PIXELS / (width * height))
    size = (round(width * scale), round(height * scale))
    example = TrainingExample(
        cv2.resize(frame.rgb, size, interpolation=cv2.INTER_AREA),
        cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT),
        {},
        frame.surgery,
        frame.source_classes,
        LENS_STATES.index(frame.lens_state) if frame.lens_state in LENS_STATES else UNKNOWN_STATE,
    )
    for label in range(len(ANATOMY), len(CLASSES)):
        if (mask := example.labels == label).any():
            example.tips[label] = _find_tip(mask, example.eye[0], CLASSES[label] == "forceps")
    return example


def _find_tip(mask: np.ndarray, eye_centre: np.ndarray, has_jaws: bool) -> np.ndarray:
    """The far end of `mask`; with `has_jaws`, the point midway between the ends of the jaws."""
    pixels = cv2.findNonZero(mask.view(np.uint8)).reshape(-1, 2)
    distances = np.linalg.norm(pixels - find_entry_point(mask, eye_centre), axis=1)
    ends = pixels[distances >= distances.max() - (8 if has_jaws else 2)]
    return np.asarray((ends.min(axis=0) + ends.max(axis=0)) / 2 if has_jaws else ends.mean(axis=0))
