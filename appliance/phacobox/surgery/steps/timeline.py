"""A case's steps as a list of intervals. What lies between them is idle time."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from phacobox.constants import STEPS, WHOLE_CASE
from phacobox.errors import InputError

MAX_STEPS = 1000
MIN_OPERATION_STEPS = 5  # different steps

STEP_TITLES = {
    WHOLE_CASE: "Whole case",
    "wounds": "Incisions",
    "inject_anterior_chamber": "Chamber injection",
    "capsulorhexis": "Capsulorhexis",
    "hydrodissection": "Hydrodissection",
    "phaco": "Phaco",
    "nucleus_delivery": "Nucleus delivery",
    "irrigation_aspiration": "Cortex removal",
    "inject_lens": "Lens insertion",
    "remove_viscoelastic": "Viscoelastic removal",
    "close_wounds": "Wound closure",
}


class Step(NamedTuple):
    step: str
    start_s: float
    end_s: float


def validate_steps(steps: Iterable[tuple[str, float, float]]) -> list[Step]:
    """Return `steps` in order of time. Raise InputError if they are invalid or overlap."""
    ordered = sorted((Step(name, float(a), float(b)) for name, a, b in steps), key=lambda s: s[1:])
    if len(ordered) > MAX_STEPS:
        raise InputError(f"{len(ordered)} steps are more than the limit of {MAX_STEPS}")
    for name, start_s, end_s in ordered:
        if name not in STEPS:
            raise InputError(f"{name!r} is not a step; the steps are {', '.join(STEPS)}")
        if not 0 <= start_s < end_s < math.inf:
            raise InputError(
                f"{name} runs from {start_s:g} s to {end_s:g} s; "
                "a step starts at 0 s or later, and ends after it starts"
            )
    for first, second in pairwise(ordered):
        if second.start_s < first.end_s:
            raise InputError(
                f"{second.step} starts at {second.start_s:g} s, "
                f"before {first.step} ends at {first.end_s:g} s"
            )
    return ordered


def is_whole_operation(names: Iterable[str]) -> bool:
    """Return False for a clip, or for a few marked steps."""
    return len(set(names)) >= MIN_OPERATION_STEPS


def compute_accuracy(
    expected: Sequence[Step], actual: Sequence[Step], times_s: np.ndarray
) -> float:
    """Return the fraction of `times_s` in an `expected` step that `actual` gives the same step."""
    labels = get_step_indices(expected, times_s)
    is_right = (labels == get_step_indices(actual, times_s))[labels >= 0]
    return float(is_right.sum() / max(len(is_right), 1))


def get_step_indices(steps: Sequence[Step], times_s: np.ndarray) -> np.ndarray:
    """Return, for each of `times_s`, its step's index in STEPS, or -1 when idle."""
    starts = np.array([-np.inf, *(step.start_s for step in steps)])
    ends = np.array([-np.inf, *(step.end_s for step in steps)])
    names = np.array([-1, *(STEPS.index(step.step) for step in steps)])
    latest = np.searchsorted(starts, times_s, side="right") - 1
    return np.where(times_s < ends[latest], names[latest], -1)
