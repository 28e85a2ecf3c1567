"""Refines a mask by clicks. SAM 2 predicts the object, and only the clicked error changes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from phacobox.util.geometry import Box
from phacobox.vision.sam import ImageEmbedding, SamModel, SamPrompt

SEED_POINT_COUNT = 2
MAX_DISTANCE_RATIO = 3  # A change's distance from the old edge, over that of its click.
SAME_OBJECT_IOU = 0.5
IGNORED_CLICK_COST = 0.5
MIN_COMPONENT_FRACTION = 0.1  # Of the area of the largest component.


class MaskClick(NamedTuple):
    x: int
    y: int
    adds: bool


def apply_click(
    sam: SamModel,
    embedding: ImageEmbedding,
    mask: np.ndarray,
    clicks: Sequence[MaskClick],
    is_round: bool,
) -> np.ndarray:
    """The last of `clicks` is the new one. `mask` is unchanged if SAM 2 finds no edge there."""
    click = clicks[-1]
    if mask[click.y, click.x] == click.adds:
        return mask
    # Ignore earlier clicks that have since been painted over.
    clicks = [*(old for old in clicks[:-1] if mask[old.y, old.x] == old.adds), click]
    candidates = []
    for prompt in _generate_prompts(mask, clicks):
        prediction = sam.predict_mask(embedding, prompt)
        predicted = prediction.render_mask(embedding.size)
        predicted = _fill_convex_hull(predicted) if is_round else predicted
        if predicted[click.y, click.x] == click.adds:
            agreement = np.count_nonzero(predicted & mask) / np.count_nonzero(predicted | mask)
            ignored = sum(predicted[y, x] != adds for x, y, adds in clicks)
            candidates.append(
                (
                    agreement + prediction.quality - IGNORED_CLICK_COST * ignored,
                    agreement,
                    predicted,
                )
            )
    if not candidates:
        return mask
    _, agreement, predicted = max(candidates, key=lambda candidate: candidate[0])
    if not mask.any():
        return predicted
    changeable = mask != click.adds
    correction = changeable & (predicted != mask)
    if (
        click.adds or is_round or agreement < SAME_OBJECT_IOU
    ):  # Otherwise the whole spur is removed.
        from_edge = cv2.distanceTransform(changeable.view(np.uint8), cv2.DIST_L2, 3)
        correction &= from_edge <= MAX_DISTANCE_RATIO * float(from_edge[click.y, click.x]) + 2
    components = cv2.connectedComponents(correction.view(np.uint8))[1]
    return np.asarray(mask ^ (components == components[click.y, click.x]))


def _generate_prompts(mask: np.ndarray, clicks: list[MaskClick]) -> Iterator[SamPrompt]:
    """The exported decoder has no mask input, so describe `mask` by points and by a box."""
    inside, outside = ([(x, y) for x, y, adds in clicks if adds == side] for side in (True, False))
    if not mask.any():
        yield SamPrompt(inside[-1:])
        return
    yield SamPrompt([*inside, *_select_seed_points(mask, clicks)], outside)
    grown = mask.copy()
    grown[clicks[-1].y, clicks[-1].x] = True
    yield SamPrompt(inside, outside, Box(*cv2.boundingRect(grown.view(np.uint8))))
    if any(click.adds for click in clicks[:-1]):
        yield SamPrompt(inside, outside)


def _select_seed_points(mask: np.ndarray, clicks: Sequence[MaskClick]) -> list[tuple[float, float]]:
    """Return points deep inside the mask, far from each other and from the clicks."""
    step = max(max(mask.shape) // 480, 1)
    small = np.pad(mask[::step, ::step], 1).view(np.uint8)
    depth = cv2.distanceTransform(small, cv2.DIST_L2, 3)[1:-1, 1:-1]
    rows, columns = np.nonzero(depth)
    if not len(rows):
        return []
    depths, positions = depth[rows, columns], step * (columns + 1j * rows)
    selected = [complex(x, y) for x, y, _ in clicks]
    for _ in range(SEED_POINT_COUNT):
        distances = np.min([abs(positions - point) for point in selected], axis=0)
        selected.append(positions[np.argmax(depths * np.sqrt(distances))])
    return [(point.real, point.imag) for point in selected[-SEED_POINT_COUNT:]]


def _fill_convex_hull(mask: np.ndarray) -> np.ndarray:
    """SAM 2 excludes the glare and instruments that overlie a pupil."""
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return mask
    min_area = MIN_COMPONENT_FRACTION * max(map(cv2.contourArea, contours))
    corners = cv2.convexHull(
        np.concatenate([x for x in contours if cv2.contourArea(x) >= min_area])
    )
    return cv2.fillConvexPoly(np.zeros(mask.shape, np.uint8), corners, [1]).view(bool)
