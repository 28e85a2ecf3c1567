"""Turns the network's prototypes and per-cell predictions into instances.

Every cell of a coarse grid has three anchors: pupil, limbus and instrument. Where YOLACT keeps the
best cell and suppresses its neighbours, here the neighbours vote: a thin instrument is recognised
by the few cells near its tip, and averaging stabilises the mask from frame to frame.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from phacobox.constants import ANATOMY, INSTRUMENTS, LENS_STATES, PUPIL

PROTOTYPES = 32
PROTOTYPE_STRIDE = 4
CELL_STRIDE = 16
BOX_UNIT_PX = 64.0
ANCHORS = len(ANATOMY) + 1
INSTRUMENT_ANCHOR = len(ANATOMY)

# Channels of one anchor. Mixing coefficients end with a bias.
PRESENCE = 0
BOX = slice(1, 5)
MASK = slice(BOX.stop, BOX.stop + PROTOTYPES + 1)
ANCHOR_CHANNELS = MASK.stop
# Further channels of the instrument anchor, which comes last.
KIND = slice(ANCHOR_CHANNELS, ANCHOR_CHANNELS + len(INSTRUMENTS))
TIP = slice(KIND.stop, KIND.stop + PROTOTYPES)
# The last channels of a cell, which the pupil's voters predict. Older models lack them.
LENS_STATE = slice(INSTRUMENT_ANCHOR * ANCHOR_CHANNELS + TIP.stop, None)
CELL_CHANNELS = LENS_STATE.start + len(LENS_STATES)

MIN_VOTE_LOGIT = -0.85  # A presence of 0.3.
MAX_INSTRUMENTS = 4
SAME_BOX_IOU = 0.6
BOX_MARGIN_PX = 16
TIP_KERNEL = np.ones((5, 5), np.uint8)  # The maximum distance of a tip from its mask.
TOP_CELL_COUNT = 3  # Presence is the mean of the top cells, so one outlier scores low.


@dataclass(frozen=True)
class YolactInstance:
    anchor: int
    presence: float
    origin: tuple[int, int]  # of `logits`, in prototype cells
    logits: np.ndarray  # the mask inside its box
    class_probabilities: np.ndarray | None = None  # a probability for each of INSTRUMENTS
    tip: np.ndarray | None = None  # in input pixels


def decode_instances(prototypes: np.ndarray, cells: np.ndarray) -> list[YolactInstance]:
    """`prototypes` is (height / 4, width / 4, PROTOTYPES); `cells` is (rows, columns, channels)."""
    instances = []
    for anchor in range(ANCHORS):
        first = anchor * ANCHOR_CHANNELS
        rows, columns = np.nonzero(cells[:, :, first + PRESENCE] > MIN_VOTE_LOGIT)
        if not len(rows):
            continue
        last = None if anchor == INSTRUMENT_ANCHOR else first + ANCHOR_CHANNELS
        voters = cells[rows, columns, first:last]
        centres = (np.column_stack([columns, rows, columns, rows]) + 0.5) * CELL_STRIDE
        voters[:, BOX] = centres + voters[:, BOX] * (BOX_UNIT_PX * np.array([-1, -1, 1, 1]))
        voters[:, PRESENCE] = 1 / (1 + np.exp(-voters[:, PRESENCE]))
        if anchor == INSTRUMENT_ANCHOR:
            instances += _decode_instruments(prototypes, voters, rows, columns)
        else:
            same = _compute_box_iou(voters[:, BOX], voters[voters[:, PRESENCE].argmax(), BOX]) > 0.4
            if same.any():
                instances.append(_aggregate_votes(anchor, prototypes, voters[same]))
    return instances


def decode_lens_state(cells: np.ndarray) -> np.ndarray | None:
    """A probability for each of LENS_STATES. None without a pupil, or if the model lacks them."""
    voters = cells[cells[:, :, PUPIL * ANCHOR_CHANNELS + PRESENCE] > MIN_VOTE_LOGIT, LENS_STATE]
    return _softmax(voters.mean(axis=0)) if voters.size else None


def _softmax(logits: np.ndarray) -> np.ndarray:
    scores = np.exp(logits - logits.max())
    return np.asarray(scores / scores.sum())


def _decode_instruments(
    prototypes: np.ndarray, voters: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> list[YolactInstance]:
    step = CELL_STRIDE // PROTOTYPE_STRIDE
    height, width, _ = prototypes.shape
    blocks = prototypes.reshape(height // step, step, width // step, step, -1)
    under_voters = blocks[rows, :, columns].reshape(len(voters), step * step, -1)

    def find_covered(coefficients: np.ndarray) -> np.ndarray:
        return np.asarray((under_voters @ coefficients[:-1]).max(axis=1) + coefficients[-1] > 0)

    instances: list[tuple[YolactInstance, np.ndarray]] = []
    unassigned = np.ones(len(voters), bool)
    while unassigned.any() and len(instances) < MAX_INSTRUMENTS:
        leader = np.where(unassigned, voters[:, PRESENCE], 0).argmax()
        overlap = _compute_box_iou(voters[:, BOX], voters[leader, BOX])
        on_mask = find_covered(voters[leader, MASK]) & (overlap > 0.2)
        same = unassigned & (on_mask | (overlap > SAME_BOX_IOU))
        same[leader] = True
        unassigned &= ~same
        instance = _aggregate_votes(INSTRUMENT_ANCHOR, prototypes, voters[same])
        # The two ends of a long instrument predict different boxes, but their masks overlap.
        for index, (earlier, earlier_voters) in enumerate(instances):
            if _is_same_instrument(instance, earlier):
                both = same | earlier_voters
                instances[index] = (
                    _aggregate_votes(INSTRUMENT_ANCHOR, prototypes, voters[both]),
                    both,
                )
                break
        else:
            instances.append((instance, same))
    return [instance for instance, _ in instances]


def _aggregate_votes(anchor: int, prototypes: np.ndarray, voters: np.ndarray) -> YolactInstance:
    weights = voters[:, PRESENCE] ** 2
    mean_vote = weights @ voters / weights.sum()
    presence = float(np.sort(voters[:, PRESENCE])[-TOP_CELL_COUNT:].sum()) / TOP_CELL_COUNT
    height, width, _ = prototypes.shape
    # The cells nearest to a side predict it best, and farthest out.
    low, high = voters[:, BOX].min(axis=0).tolist(), voters[:, BOX].max(axis=0).tolist()
    left, right = _compute_span(low[0], high[2], width)
    top, bottom = _compute_span(low[1], high[3], height)
    inside = prototypes[top:bottom, left:right]
    logits = inside @ mean_vote[MASK][:-1] + mean_vote[MASK][-1]
    if anchor != INSTRUMENT_ANCHOR:
        return YolactInstance(anchor, presence, (left, top), logits)
    peak = _locate_peak(inside @ mean_vote[TIP] + np.minimum(cv2.dilate(logits, TIP_KERNEL), 0))
    tip = (np.array([left, top]) + peak + 0.5) * PROTOTYPE_STRIDE - 0.5
    return YolactInstance(anchor, presence, (left, top), logits, _softmax(mean_vote[KIND]), tip)


def _compute_span(low: float, high: float, cells: int) -> tuple[int, int]:
    start = min(max(int((low - BOX_MARGIN_PX) / PROTOTYPE_STRIDE), 0), cells - 1)
    return start, min(max(int((high + BOX_MARGIN_PX) / PROTOTYPE_STRIDE), start) + 1, cells)


def _locate_peak(logits: np.ndarray, radius: int = 10) -> np.ndarray:
    """Return the centroid around the maximum. A wide `radius` stops two peaks alternating."""
    _, highest, _, (x, y) = cv2.minMaxLoc(logits)
    left, top = max(x - radius, 0), max(y - radius, 0)
    moments = cv2.moments(np.exp(logits[top : y + radius + 1, left : x + radius + 1] - highest))
    return np.array([left + moments["m10"] / moments["m00"], top + moments["m01"] / moments["m00"]])


def _is_same_instrument(instance: YolactInstance, other: YolactInstance) -> bool:
    y, x = np.nonzero(instance.logits > 0)
    x, y = x + instance.origin[0] - other.origin[0], y + instance.origin[1] - other.origin[1]
    inside = (x >= 0) & (y >= 0) & (x < other.logits.shape[1]) & (y < other.logits.shape[0])
    assert instance.class_probabilities is not None and other.class_probabilities is not None
    same_class = instance.class_probabilities.argmax() == other.class_probabilities.argmax()
    min_overlap = 0.1 if same_class else 0.5
    return bool((other.logits[y[inside], x[inside]] > 0).sum() >= min_overlap * len(x))


def _compute_box_iou(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    sides = np.maximum(np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2]), 0)
    intersection = sides[:, 0] * sides[:, 1]
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    union = areas + (box[2] - box[0]) * (box[3] - box[1]) - intersection
    return np.asarray(intersection / np.maximum(union, 1))
