"""The evidence that frames give for each phase: instrument class, behaviour and lens state."""

import math

import numpy as np

from phacobox.constants import DETECTION_THRESHOLD, INSTRUMENTS
from phacobox.surgery.detections import INSTRUMENT_COLUMNS, get_tip_offsets, is_at_eye
from phacobox.surgery.steps.lens_state import to_logits
from phacobox.surgery.steps.priors import Priors
from phacobox.surgery.time_series import to_complex

# The main instrument of a frame is the first of these that it shows.
CLASS_PRIORITY = (
    "phaco",
    "irrigation_aspiration",
    "lens_injector",
    "blade",
    "sponge",
    "forceps",
    "cannula",
    "second_instrument",
)
NO_INSTRUMENT = len(INSTRUMENTS)
ZONE_EDGES = (0.5, 0.72)  # of the central, middle and peripheral zones, in limbus radii

# One row per frame or tick. A distribution is all zero where it was not observed.
FEATURE_DTYPE = np.dtype([
    ("classes", "f4", NO_INSTRUMENT + 1),  # of the main instrument, then no instrument
    ("behaviour", "f4", len(ZONE_EDGES) + 3),  # the main tip's zone, then alone and paired
    ("lens_state", "f4", 3),
])  # fmt: skip

# The probability that an instrument is given another class for a whole interval. These exceed the
# measured rates, to allow for other hospitals: a pale sleeve resembles an injector.
CONFUSIONS = {
    "blade": {"lens_injector": 0.1, "forceps": 0.1, "cannula": 0.08},
    "forceps": {"cannula": 0.2, "second_instrument": 0.1},
    "second_instrument": {"cannula": 0.22, "forceps": 0.1},
    "sponge": {"lens_injector": 0.1, "blade": 0.1},
    "cannula": {"second_instrument": 0.12, "forceps": 0.1},
    "phaco": {"irrigation_aspiration": 0.18, "lens_injector": 0.1, "second_instrument": 0.04},
    "irrigation_aspiration": {"phaco": 0.18, "lens_injector": 0.1, "cannula": 0.06},
    "lens_injector": {"blade": 0.08, "phaco": 0.08, "irrigation_aspiration": 0.08},
}
ANY_CLASS_PROBABILITY = 0.1
# The same for a single frame: misclassified, missed, and detected where there is no instrument.
FRAME_CONFUSION, FRAME_MISS, FRAME_FALSE_POSITIVE = 0.6, 0.1, 0.08

# Errors in behaviour persist, so each second of the same behaviour counts less than the last.
BEHAVIOUR_WEIGHT, SATURATION_S, MEMORY_S, IDLE_MEMORY_S = 0.5, 2.0, 60.0, 2.0


def extract_features(frames: np.ndarray) -> np.ndarray:
    features, rows = np.zeros(len(frames), FEATURE_DTYPE), np.arange(len(frames))
    scores = frames["score"][:, INSTRUMENT_COLUMNS].astype(np.float32) * is_at_eye(frames)
    is_seen = scores >= DETECTION_THRESHOLD
    main = np.argmax(np.where(is_seen, _PRIORITY, scores), axis=1)
    tips = to_complex(frames["point"])[:, INSTRUMENT_COLUMNS]
    # The secondary classes of a detection have the same tip.
    is_main = (tips == tips[rows, main, None]) | (np.arange(NO_INSTRUMENT) == main[:, None])
    presence = np.interp(scores[rows, main], [0.15, 0.6], [0, 1])
    classes = scores * is_main
    classes *= (presence / np.maximum(classes.sum(axis=1), 1e-6))[:, None]
    features["classes"] = np.column_stack([classes, 1 - presence])

    radii = np.abs(get_tip_offsets(frames)[rows, main])
    zones = np.eye(len(ZONE_EDGES) + 1)[np.digitize(radii, ZONE_EDGES)]
    is_paired = (is_seen & ~is_main).any(axis=1)
    behaviour = np.column_stack([zones * np.isfinite(radii)[:, None], ~is_paired, is_paired])
    features["behaviour"] = behaviour * is_seen.any(axis=1, keepdims=True)

    features["lens_state"] = to_logits(frames["lens_state"])
    return features


def average_features(features: np.ndarray, ticks: np.ndarray, tick_count: int) -> np.ndarray:
    """Return the mean of `features` in each tick; zero in a tick with no frame."""
    columns = features.view(np.float32).reshape(len(features), -1).T
    sums = np.column_stack([np.bincount(ticks, column, tick_count) for column in columns])
    means = sums / np.maximum(np.bincount(ticks, minlength=tick_count), 1)[:, None]
    return means.astype(np.float32).view(FEATURE_DTYPE)[:, 0]


def compute_class_likelihood(features: np.ndarray) -> np.ndarray:
    """Return, by tick, the likelihood of each apparent class and of no instrument."""
    is_unobserved = ~features["classes"].any(axis=1, keepdims=True)
    return np.asarray(features["classes"] @ _FRAME_CONFUSION.T + is_unobserved, np.float32)


class BehaviourScorer:
    """Scores the ticks of one recording, in order."""

    def __init__(self, priors: Priors, tick_s: float) -> None:
        table = np.array([[*p.zones, 1 - p.paired, p.paired] for p in priors.values()])
        # Relative to the mean over phases, which stands for a false positive in idle time.
        self._table = np.pad(np.log(table / table.mean(axis=0)), ((0, len(priors) + 1), (0, 0))).T
        self._tick_s = tick_s
        self._recent_s = np.zeros(len(self._table))
        self._unobserved_s = 0.0

    def compute_log_likelihood(self, features: np.ndarray) -> np.ndarray:
        weights = np.zeros(features["behaviour"].shape)
        totals, idle = features["classes"].sum(axis=1), features["classes"][:, NO_INSTRUMENT]
        for tick, behaviour in enumerate(features["behaviour"]):
            self._unobserved_s += self._tick_s
            if totals[tick]:  # the tick has a frame
                elapsed_s, self._unobserved_s = self._unobserved_s, 0.0
                self._recent_s *= math.exp(-elapsed_s * (1 / MEMORY_S + idle[tick] / IDLE_MEMORY_S))
                duration_s = behaviour * min(elapsed_s, 1.0)
                weights[tick] = duration_s / (1 + self._recent_s / SATURATION_S)
                self._recent_s += duration_s
        return np.asarray(BEHAVIOUR_WEIGHT * weights @ self._table)


def _build_confusion_matrix() -> np.ndarray:
    matrix = np.array([[CONFUSIONS[a].get(b, 0.0) for b in INSTRUMENTS] for a in INSTRUMENTS])
    matrix += ANY_CLASS_PROBABILITY / len(INSTRUMENTS)
    return np.asarray(matrix + np.diag(1 - matrix.sum(axis=1)))


def _build_frame_confusion() -> np.ndarray:
    similar = (CONFUSION_MATRIX + CONFUSION_MATRIX.T) / 2
    named = (1 - FRAME_CONFUSION) * np.eye(NO_INSTRUMENT) + FRAME_CONFUSION * similar
    matrix = np.full((NO_INSTRUMENT + 1,) * 2, FRAME_FALSE_POSITIVE / NO_INSTRUMENT)
    matrix[:-1, :-1] = (1 - FRAME_MISS) * named / named.sum(axis=1, keepdims=True)
    matrix[:, -1] = [*[FRAME_MISS] * NO_INSTRUMENT, 1 - FRAME_FALSE_POSITIVE]
    return matrix


_PRIORITY = np.array([2 * len(INSTRUMENTS) - CLASS_PRIORITY.index(name) for name in INSTRUMENTS])
CONFUSION_MATRIX = _build_confusion_matrix()  # true class by apparent class
_FRAME_CONFUSION = _build_frame_confusion()  # apparent class by detected class
