"""A frame's masks: merging, occlusion and run-length encoding."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from pycocotools import mask as rle

from phacobox.constants import ANATOMY, CLASSES
from phacobox.datasets.coco_reader import OTHER_INSTRUMENT
from phacobox.util.geometry import Size

LABELS = (*CLASSES, OTHER_INSTRUMENT)
Masks = dict[str, np.ndarray]  # boolean images, by label


def merge_by_label(labelled_masks: Iterable[tuple[str, np.ndarray]]) -> Masks:
    """Return the union of each label's masks, such as an instrument and its handle."""
    masks: Masks = {}
    for label, mask in labelled_masks:
        masks[label] = masks[label] | mask if label in masks else mask
    return masks


def apply_occlusion(masks: Mapping[str, np.ndarray]) -> Masks:
    """The training convention: the limbus includes the pupil, and instruments occlude both."""
    anatomy = [("limbus", masks[name]) for name in ANATOMY if name in masks]
    visible = merge_by_label([*masks.items(), *anatomy])
    tools = [mask for label, mask in masks.items() if label not in ANATOMY]
    if tools:
        uncovered = ~np.logical_or.reduce(tools)
        visible |= {name: visible[name] & uncovered for name in ANATOMY if name in visible}
    return {label: visible[label] for label in LABELS if label in visible and visible[label].any()}


def encode_mask(mask: np.ndarray) -> dict[str, Any]:
    encoded = rle.encode(np.asfortranarray(mask).view(np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def encode_runs(mask: np.ndarray) -> list[int]:
    """Return row-major run lengths for the browser, starting with background."""
    changes = np.flatnonzero(np.diff(mask.ravel(), prepend=False))
    return list(np.diff([0, *changes, mask.size]).tolist())


def decode_runs(runs: list[int], size: Size) -> np.ndarray:
    if sum(runs) != size[0] * size[1] or min(runs) < 0:
        raise ValueError("the runs do not fill the image")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size[::-1])


def compute_mask_iou(mask: np.ndarray, other: np.ndarray) -> float:
    return int(np.count_nonzero(mask & other)) / max(int(np.count_nonzero(mask | other)), 1)
