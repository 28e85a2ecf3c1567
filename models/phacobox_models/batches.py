"""Packs scenes into arrays whose shapes depend only on the image size and the scene count."""

import numpy as np

from phacobox.constants import ANATOMY
from phacobox_models.augmentation.scene import Scene

INSTRUMENT_SLOTS = 3
MIN_AREA_PX = 30
MAX_TIP_GAP_PX = 10  # A tip farther from its mask is hidden or outside the image.

Batch = dict[str, np.ndarray]


def build_batch(scenes: list[Scene]) -> Batch:
    """`slots` holds the labels of pupil, limbus and instruments. -1 marks an empty slot or tip.

    A second instrument of the same class has that class's label plus len(INSTRUMENTS).
    """
    slots = np.full((len(scenes), len(ANATOMY) + INSTRUMENT_SLOTS), -1)
    tips = np.full((len(scenes), INSTRUMENT_SLOTS, 2), -1, np.float32)
    for index, scene in enumerate(scenes):
        labels = [*range(len(ANATOMY)), *scene.tips][: slots.shape[1]]
        for slot, label in enumerate(labels):
            if np.count_nonzero(scene.labels == label) >= MIN_AREA_PX:
                slots[index, slot] = label
                if label in scene.tips and _is_tip_visible(scene, label):
                    tips[index, slot - len(ANATOMY)] = scene.tips[label]
    return {
        "rgb": np.stack([scene.rgb for scene in scenes]),
        "labels": np.stack([scene.labels for scene in scenes]),
        "lens_state": np.array([scene.lens_state for scene in scenes]),
        "slots": slots,
        "tips": tips,
    }


def _is_tip_visible(scene: Scene, label: int) -> bool:
    tip = scene.tips[label]
    if not ((tip >= 0) & (tip <= np.subtract(scene.size, 1))).all():
        return False
    left, top = (tip.astype(int) - MAX_TIP_GAP_PX).clip(0)
    right, bottom = tip.astype(int) + MAX_TIP_GAP_PX + 1
    return bool((scene.labels[top:bottom, left:right] == label).any())
