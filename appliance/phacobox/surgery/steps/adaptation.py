"""Adapts the step priors to one unit, from the cases whose steps a teacher has corrected."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

from phacobox.constants import INSTRUMENTS
from phacobox.surgery.calibration import load_calibration
from phacobox.surgery.detections import remove_static_detections
from phacobox.surgery.steps.decoder import StepDecoder
from phacobox.surgery.steps.detection import build_steps
from phacobox.surgery.steps.hmm import IDLE, StepModel
from phacobox.surgery.steps.priors import PhasePrior, Priors
from phacobox.surgery.steps.timeline import Step, compute_accuracy, get_step_indices

MIN_CASES = 3
MIN_GAIN = 0.005  # in the fraction of held-out frames that get the right step
PRIOR_CASES = 2.0  # the weight of the default priors
CONTRADICTION_LIKELIHOOD = 0.01  # of a tick in a step other than the teacher's


class CorrectedCase:
    """The statistics of each phase of one case, found by decoding within the given `steps`."""

    def __init__(self, frames: np.ndarray, steps: list[Step], priors: Priors) -> None:
        self._steps = steps
        self._decoder = decoder = StepDecoder(remove_static_detections(frames), load_calibration())
        tick_times_s = (np.arange(len(decoder.features)) + 0.5) * decoder.tick_s
        gapless_s = decoder.gapless_times_s
        tick_times_s += np.interp(tick_times_s, gapless_s, decoder.times_s - gapless_s)
        labels = get_step_indices(steps, tick_times_s) % (IDLE + 1)
        is_allowed = StepModel(priors, decoder.tick_s).step_matrix.T[labels] > 0
        decoding = decoder.decode(priors, np.where(is_allowed, 1, CONTRADICTION_LIKELIHOOD))
        columns = decoding.columns.argmax(axis=1)
        self.classes = decoder.count_classes(decoding)
        # By phase: the distribution of the tip's zone, then of being alone or paired.
        behaviour = decoding.columns[:, : len(priors)].T @ decoder.features["behaviour"]
        self.behaviour = behaviour / np.maximum(behaviour[:, -2:].sum(axis=1, keepdims=True), 1)
        names = list(priors)
        self.visits = [
            (names[column], len(list(ticks)) * decoder.tick_s)
            for column, ticks in groupby(columns[columns < len(priors)].tolist())
        ]

    def compute_accuracy(self, priors: Priors) -> float:
        decoder = self._decoder
        steps = build_steps(decoder, decoder.decode(priors), decoder.times_s[-1] + decoder.tick_s)
        return compute_accuracy(self._steps, steps, decoder.times_s)


@dataclass(frozen=True)
class Adaptation:
    """The accuracies are of each case, with that case left out of the adaptation."""

    case_count: int
    default_accuracy: float
    adapted_accuracy: float
    priors: Priors | None  # None unless they beat the default priors


def cross_validate(cases: Sequence[CorrectedCase], priors: Priors) -> Adaptation | None:
    if len(cases) < MIN_CASES:
        return None
    accuracies = [
        [
            case.compute_accuracy(p)
            for p in (priors, adapt_priors(priors, [c for c in cases if c is not case]))
        ]
        for case in cases
    ]
    default, adapted = np.mean(accuracies, axis=0).tolist()
    is_better = adapted >= default + MIN_GAIN
    return Adaptation(
        len(cases), default, adapted, adapt_priors(priors, cases) if is_better else None
    )


def adapt_priors(priors: Priors, cases: Sequence[CorrectedCase]) -> Priors:
    return {name: _adapt_phase(priors, index, cases) for index, name in enumerate(priors)}


def _adapt_phase(priors: Priors, index: int, cases: Sequence[CorrectedCase]) -> PhasePrior:
    name, prior = list(priors.items())[index]
    durations_s = [s for case in cases for phase, s in case.visits if phase == name]
    weights = [PRIOR_CASES] + [1] * len(durations_s)
    successors = [b[0] for case in cases for a, b in pairwise(case.visits) if a[0] == name]
    behaviour = PRIOR_CASES * np.array([*prior.zones, 1 - prior.paired, prior.paired])
    behaviour += sum(case.behaviour[index] for case in cases)
    detected = np.sum([case.classes[index] for case in cases], axis=0)
    return replace(
        prior,
        duration_s=float(
            np.exp(np.average(np.log([prior.duration_s, *durations_s]), weights=weights))
        ),
        zones=(behaviour[:-2] / behaviour[:-2].sum()).tolist(),
        paired=float(behaviour[-1] / behaviour[-2:].sum()),
        transitions={
            other: (PRIOR_CASES * probability + successors.count(other))
            / (PRIOR_CASES + len(successors))
            for other, probability in prior.transitions.items()
        },
        detected=dict(zip(INSTRUMENTS, detected.tolist(), strict=True)),
    )
