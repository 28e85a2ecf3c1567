"""A continuous-time hidden Markov model of an operation.

A state has two parts. Its *progress* is a pace, a phase and a stage: STAGES of work give the phase
a typical duration, and an idle gap leads to the next phase. Its *appearance* is the class that the
network currently gives the main instrument, or none. An appearance persists, so a misclassification
that lasts for a minute counts as one error, and a change of class suggests a change of phase.
"""

import math

import numpy as np

from phacobox.constants import INSTRUMENTS, STEPS
from phacobox.surgery.steps.emissions import CONFUSION_MATRIX, NO_INSTRUMENT
from phacobox.surgery.steps.priors import Priors

STAGES = 4
# A typical duration of x seconds becomes factor × x ** power: (work factor, idle factor, power).
# The paces are an edited video, a sped-up video, an experienced surgeon and a beginner.
PACES = ((1.0, 0.3, 0.5), (0.45, 0.3, 1.0), (1.0, 1.0, 1.0), (2.5, 1.6, 1.0))
PACE_PROBABILITIES = (0.1, 0.2, 0.5, 0.2)
PACE_CHANGE_PROBABILITY = 0.12  # to each neighbouring pace, between phases
LATE_START_PROBABILITY = 0.2
PREPARATION_S = 30.0  # mean time before the first phase
# Mean time until an instrument changes class, until it is lost, and that a false positive lasts.
CLASS_CHANGE_S, DROPOUT_S, FALSE_POSITIVE_S = 30.0, 40.0, 1.5
FALSE_POSITIVE_INTERVAL_S = 60.0
INITIAL_MISS_PROBABILITY = 0.05
CONFUSION_PRIOR_COUNT = 2.0  # weight of CONFUSION_MATRIX, in observed phases
CHANGE_SHARPNESS = 1.5
PROBABILITY_FLOOR = 1e-16
IDLE = len(STEPS)


class StepModel:
    """A *column* groups states by evidence: each phase's work, each phase's gap, preparation."""

    def __init__(self, priors: Priors, tick_s: float) -> None:
        self.priors, self.tick_s = priors, tick_s
        pace, phase, stage = np.indices((len(PACES), len(priors), STAGES + 1)).reshape(3, -1)
        self.columns = np.append(phase + len(priors) * (stage == STAGES), 2 * len(priors))
        self.column_matrix = np.eye(2 * len(priors) + 1, dtype=np.float32)[self.columns]
        steps = [STEPS.index(prior.step) for prior in priors.values()] + [IDLE] * (len(priors) + 1)
        self.step_matrix = np.eye(IDLE + 1, dtype=np.float32)[steps]  # column by step

        transition = _compute_matrix_exponential(_build_rate_matrix(priors) * tick_s)
        transition[transition < 1e-12] = 0  # subnormal numbers are slow to multiply
        is_within = self.columns[:, None] == self.columns
        self.within = (transition * is_within).astype(np.float32)
        self.between = (transition * ~is_within).astype(np.float32)

        durations_s = np.array([prior.duration_s for prior in priors.values()])
        late_start = durations_s[phase] ** 0.5 * np.take(PACE_PROBABILITIES, pace)
        late_start *= LATE_START_PROBABILITY / late_start.sum()
        self.start = np.append(late_start, 1 - LATE_START_PROBABILITY).astype(np.float32)


class ForwardFilter:
    """The distribution of the current state, by appearance and progress.

    `classes` is the probability of each apparent class in each phase.
    """

    def __init__(self, model: StepModel, classes: np.ndarray) -> None:
        self.model = model
        self._persistence, self._change, self._entry = (
            np.ascontiguousarray(table[model.columns].T, np.float32)
            for table in _build_appearances(model, classes)
        )
        self.belief = model.start * self._entry

    def advance(self, class_likelihood: np.ndarray, column_likelihood: np.ndarray) -> float:
        """Advance one tick, and return the likelihood of its evidence."""
        model = self.model
        moved = self.belief @ model.within
        belief = moved * self._persistence
        belief += (_ONES @ (moved - belief)) * self._change
        belief += (_ONES @ self.belief @ model.between) * self._entry
        belief *= class_likelihood[:, None] * column_likelihood[model.columns]
        total = float(belief.sum())
        self.belief = belief / total + PROBABILITY_FLOOR
        return total

    def smooth(
        self, class_likelihood: np.ndarray, column_likelihood: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the posterior by tick and column, and the log likelihood."""
        model, tick_count = self.model, len(class_likelihood)
        beliefs, totals = np.empty((tick_count, *self.belief.shape), np.float32), []
        for tick in range(tick_count):
            totals.append(self.advance(class_likelihood[tick], column_likelihood[tick]))
            beliefs[tick] = self.belief
        backward, within = np.ones_like(self.belief), np.ascontiguousarray(model.within.T)
        for tick in range(tick_count - 1, 0, -1):
            backward *= class_likelihood[tick, :, None] * column_likelihood[tick, model.columns]
            backward = backward / backward.max() + PROBABILITY_FLOOR
            changed = _ONES @ (backward * self._change)
            entered = model.between @ (_ONES @ (backward * self._entry))
            backward = (changed + self._persistence * (backward - changed)) @ within + entered
            beliefs[tick - 1] *= backward
        posterior = _ONES @ beliefs @ model.column_matrix
        return posterior / posterior.sum(axis=1, keepdims=True), float(np.log(totals).sum())


def estimate_classes(priors: Priors, observed: np.ndarray | None = None) -> np.ndarray:
    """Return the probability of each apparent class in each phase.

    `observed` is the distribution of classes in each phase of this case. A misclassification is
    systematic within a case, so each phase learns from the *other* phases with its instrument.
    """
    instruments, detected = (
        np.array([[counts.get(name, 0.0) for name in INSTRUMENTS] for counts in table])
        for table in (
            [p.instruments for p in priors.values()],
            [p.detected for p in priors.values()],
        )
    )
    confusion = CONFUSION_PRIOR_COUNT * CONFUSION_MATRIX[None]
    if observed is not None:
        joint = instruments[:, :, None] * CONFUSION_MATRIX
        counts = joint / joint.sum(axis=1, keepdims=True) * observed[:, None]
        confusion = confusion + counts.sum(axis=0) - counts
    classes = (instruments[:, :, None] * confusion / confusion.sum(axis=2, keepdims=True)).sum(1)
    classes = CONFUSION_PRIOR_COUNT * classes + detected
    return np.asarray(classes / classes.sum(axis=1, keepdims=True))


def _build_appearances(model: StepModel, classes: np.ndarray) -> list[np.ndarray]:
    """Return, by column and appearance: P(it lasts a tick), P(it is next), P(it is first)."""
    rows = []
    for prior, phase_classes in zip(model.priors.values(), classes, strict=True):
        loss_rate = prior.pause_count / prior.duration_s + 1 / DROPOUT_S
        rate = loss_rate + 1 / CLASS_CHANGE_S
        rates = np.append(np.full(NO_INSTRUMENT, rate), 1 / prior.pause_s / (1 - loss_rate / rate))
        rows.append((rates, phase_classes, loss_rate / rate, INITIAL_MISS_PROBABILITY))
    idle = 1 - FALSE_POSITIVE_S / FALSE_POSITIVE_INTERVAL_S
    idle_rates = np.full(NO_INSTRUMENT + 1, 1 / FALSE_POSITIVE_S)
    rows += [(idle_rates, classes.mean(axis=0), idle, idle)] * (len(classes) + 1)
    rates, named, *absent = map(np.array, zip(*rows, strict=True))
    # Most changes within a phase return to its usual class.
    usual = named**CHANGE_SHARPNESS / (named**CHANGE_SHARPNESS).sum(axis=1, keepdims=True)
    change, entry = (
        np.column_stack([c * (1 - p[:, None]), p])
        for c, p in zip((usual, named), absent, strict=True)
    )
    return [np.exp(-rates * model.tick_s), change, entry]


def _build_rate_matrix(priors: Priors) -> np.ndarray:
    """Return the transition rates between progress states, per second."""
    shape = (len(PACES), len(priors), STAGES + 1)
    rates, stages = np.zeros(shape + shape), np.arange(STAGES)
    pace_changes = PACE_CHANGE_PROBABILITY * (np.eye(len(PACES), k=1) + np.eye(len(PACES), k=-1))
    pace_changes += np.diag(1 - pace_changes.sum(axis=1))
    for pace, (work_factor, idle_factor, power) in enumerate(PACES):
        for phase, prior in enumerate(priors.values()):
            duration_s, gap_s = (
                work_factor * prior.duration_s**power,
                idle_factor * prior.gap_s**power,
            )
            rates[pace, phase, stages, pace, phase, stages + 1] = STAGES / duration_s
            transitions = [prior.transitions[name] for name in priors]
            rates[pace, phase, -1, :, :, 0] = np.outer(pace_changes[pace], transitions) / gap_s
    start = np.zeros(shape)
    start[:, 0, 0] = np.divide(PACE_PROBABILITIES, PREPARATION_S)
    square = np.pad(np.vstack([rates.reshape(start.size, -1), start.ravel()]), ((0, 0), (0, 1)))
    return np.asarray(square - np.diag(square.sum(axis=1)))


def _compute_matrix_exponential(rates: np.ndarray) -> np.ndarray:
    """Use scaling and squaring: importing SciPy would take longer than the detection."""
    halvings = max(math.ceil(math.log2(-rates.diagonal().min())), 0) + 2
    return np.linalg.matrix_power(np.eye(len(rates)) + rates / 2**halvings, 2**halvings)


_ONES = np.ones(NO_INSTRUMENT + 1, np.float32)  # a product with this is faster than sum(axis=0)
