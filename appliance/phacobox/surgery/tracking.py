"""Tracks each landmark through time.

The detected class of an instrument alternates between similar classes. So tips are linked into
chains by position and heading, and each chain then votes on its class.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from phacobox.constants import ANATOMY, DETECTION_THRESHOLD, INSTRUMENTS, STEPS
from phacobox.surgery.steps.timeline import Step, get_step_indices, is_whole_operation
from phacobox.surgery.time_series import to_complex

# Limits for linking two detections; distances are in frame widths.
MAX_DISTANCE, MAX_DISTANCE_PER_S, MAX_ROTATION_DEG = 0.06, 0.25, 45.0
MAX_ABSENCE_S = 0.4
MAX_FRAMES_ABSENT = 50
MAX_INSTRUMENTS = 4  # in one frame
# The sleeved instruments are often confused, and these steps determine which is in use.
SLEEVED_CLASSES = ("phaco", "irrigation_aspiration", "lens_injector")
STEP_HANDPIECES = {
    "phaco": "phaco",
    "irrigation_aspiration": "irrigation_aspiration",
    "remove_viscoelastic": "irrigation_aspiration",
}
STEP_PRIOR_WEIGHT = (
    0.8  # the fraction of another sleeved class's votes that moves to the expected one
)
CONFUSABLE_CLASSES = (
    ("cannula", "second_instrument", "forceps"),
    SLEEVED_CLASSES,
    ("blade", "lens_injector"),
)
_CONFUSABLE = np.array(
    [
        [a == b or any({a, b} <= {*group} for group in CONFUSABLE_CLASSES) for a in INSTRUMENTS]
        for b in INSTRUMENTS
    ],
    np.float32,
)


@dataclass(frozen=True)
class LandmarkTrack:
    """The frames in which one landmark was seen."""

    frame: np.ndarray  # rows of Observations.frames
    time_s: np.ndarray
    point: np.ndarray  # (n, 2) displayed pixels, as detected
    angle_deg: np.ndarray


def track_landmarks(frames: np.ndarray, steps: Sequence[Step] = ()) -> dict[str, LandmarkTrack]:
    times_s, scores = frames["time_s"].copy(), frames["score"].astype(np.float32)
    points, angles = frames["point"].copy(), frames["angle_deg"].copy()

    def build_track(rows: np.ndarray, labels: np.ndarray | int) -> LandmarkTrack:
        return LandmarkTrack(
            rows, times_s[rows], points[rows, labels], angles[rows, labels].astype(float)
        )

    tracks = {
        name: build_track(np.flatnonzero(scores[:, label] >= DETECTION_THRESHOLD), label)
        for label, name in enumerate(ANATOMY)
    }
    tools = slice(len(ANATOMY), None)
    rows, kinds = np.nonzero(scores[:, tools] >= DETECTION_THRESHOLD)
    if len(rows):
        labels, tips = kinds + len(ANATOMY), to_complex(points)
        tip = tips[rows, labels]
        heading = angles[rows, labels].astype(np.float32)
        votes = scores[rows, tools] * (tips[rows, tools] == tip[:, None])  # with secondary classes
        # An edited video can cut to another instrument in the same position, so chains end with
        # their step, and join only detections that could be of one class.
        steps_started = np.searchsorted([step.start_s for step in steps], times_s, "right")
        candidate_classes = np.packbits(votes @ _CONFUSABLE > 0, axis=1)[:, 0]
        chains = _link_detections(
            times_s, steps_started, rows, tip / frames["size"][rows, 0], heading, candidate_classes
        )
        if is_whole_operation(step.step for step in steps):  # the steps of a clip are unreliable
            _apply_step_prior(votes, get_step_indices(steps, times_s)[rows])
        assigned = _assign_classes(rows, chains, votes)
        for kind, name in enumerate(INSTRUMENTS):
            tracks[name] = build_track(rows[assigned == kind], labels[assigned == kind])
    return {name: track for name, track in tracks.items() if len(track.frame)}


def _link_detections(
    times_s: np.ndarray,
    steps_started: np.ndarray,
    rows: np.ndarray,
    tip: np.ndarray,
    heading: np.ndarray,
    candidate_classes: np.ndarray,
) -> np.ndarray:
    """Return the chain index of each detection. `rows` is sorted."""
    count = len(rows)
    first_of_row = np.searchsorted(rows, np.arange(len(times_s)))
    previous, has_successor = np.arange(count), np.zeros(count, bool)
    pending = np.arange(count)
    for lag in range(1, MAX_FRAMES_ABSENT):
        pending = pending[(previous[pending] == pending) & (rows[pending] >= lag)]
        elapsed_s = times_s[rows[pending]] - times_s[rows[pending] - lag]
        recent = elapsed_s <= MAX_ABSENCE_S
        recent &= steps_started[rows[pending]] == steps_started[rows[pending] - lag]
        pending, elapsed_s = pending[recent], elapsed_s[recent]
        if not len(pending):
            break
        earlier_row = rows[pending] - lag
        options = np.minimum(
            first_of_row[earlier_row] + np.arange(MAX_INSTRUMENTS)[:, None], count - 1
        )
        slot, pending_index = np.nonzero((rows[options] == earlier_row) & ~has_successor[options])
        later, earlier = pending[pending_index], options[slot, pending_index]
        moved = np.abs(tip[later] - tip[earlier]) / (
            MAX_DISTANCE + MAX_DISTANCE_PER_S * elapsed_s[pending_index]
        )
        turned = (180 - np.abs(180 - np.abs(heading[later] - heading[earlier]))) / MAX_ROTATION_DEG
        cost = moved**2 + turned**2 + (candidate_classes[later] & candidate_classes[earlier] == 0)
        best_later, best_earlier = np.ones((2, count))
        np.minimum.at(best_later, later, cost)
        np.minimum.at(best_earlier, earlier, cost)
        mutual = (cost < 1) & (cost == best_later[later]) & (cost == best_earlier[earlier])
        previous[later[mutual]], has_successor[earlier[mutual]] = earlier[mutual], True
    while ((ancestor := previous[previous]) != previous).any():
        previous = ancestor
    return np.asarray((np.cumsum(previous == np.arange(count)) - 1)[previous])


def _apply_step_prior(votes: np.ndarray, step: np.ndarray) -> None:
    sleeved = [INSTRUMENTS.index(name) for name in SLEEVED_CLASSES]
    for name, handpiece in STEP_HANDPIECES.items():
        moved = votes[:, sleeved] * (step == STEPS.index(name))[:, None] * STEP_PRIOR_WEIGHT
        votes[:, sleeved] -= moved
        votes[:, INSTRUMENTS.index(handpiece)] += moved.sum(axis=1)


def _assign_classes(rows: np.ndarray, chains: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """Return each detection's index in INSTRUMENTS. In a frame, the higher score takes a class."""
    totals = np.stack([np.bincount(chains, kind) for kind in votes.T], axis=1)
    mean_votes = totals / (np.bincount(chains)[:, None] + 1)  # a mean, less for a short chain
    ranking = np.argsort(-mean_votes, axis=1)
    assigned, pending = np.full(len(rows), -1), np.arange(len(rows))
    taken = np.zeros((rows[-1] + 1) * len(INSTRUMENTS), bool)
    for choice in range(len(INSTRUMENTS)):
        kind = ranking[chains[pending], choice]
        slot, score = rows[pending] * len(INSTRUMENTS) + kind, mean_votes[chains[pending], kind]
        order = np.argsort(slot - score / 2, kind="stable")
        wins = order[(np.diff(slot[order], prepend=-1) > 0) & ~taken[slot[order]]]
        assigned[pending[wins]], taken[slot[wins]] = kind[wins], True
        pending = pending[assigned[pending] < 0]
    return assigned
