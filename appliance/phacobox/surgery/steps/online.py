"""Estimates the current step of live video from the frames so far."""

import numpy as np

from phacobox.constants import STEPS
from phacobox.surgery.calibration import load_calibration
from phacobox.surgery.steps import emissions
from phacobox.surgery.steps.hmm import IDLE, ForwardFilter, StepModel, estimate_classes
from phacobox.surgery.steps.priors import (
    PHASES,
    Priors,
    adapt_to_live,
    adapt_to_msics,
    load_default_priors,
)

TICK_S = 0.25
MAX_CATCH_UP_TICKS = 1200  # after a gap in the frames
LENS_WEIGHT = 0.2  # a microscope's bias in the lens state is unknown until the case ends
MIN_PROBABILITY = 0.95
CAPSULE, CORTEX = PHASES.index("capsulorhexis"), PHASES.index("cortex")
MIN_RESTART_WORK_S = 5.0  # on a new capsule or nucleus


class OnlineStepDetector:
    """`restart_time_s` is set to the incision of a new operation, once that is certain."""

    def __init__(self, technique: str = "phaco", priors: Priors | None = None) -> None:
        self.step: str | None = None
        self.restart_time_s: float | None = None
        priors = priors or load_default_priors()
        priors = adapt_to_live(adapt_to_msics(priors) if technique == "msics" else priors)
        self._filter = ForwardFilter(StepModel(priors, TICK_S), estimate_classes(priors))
        self._behaviour = emissions.BehaviourScorer(priors, TICK_S)
        self._tick: int | None = None
        self._frames: list[np.ndarray] = []
        self._lens_inserted = False
        self._incision_s: float | None = None
        self._new_work_s = 0.0

    def update(self, row: np.ndarray) -> str | None:
        """Add one FRAME_DTYPE row, and return the current step, or None when idle."""
        row = row.reshape(1)
        tick = int(row["time_s"][0] // TICK_S)
        if self._tick is not None and tick > self._tick:
            self._advance(self._tick * TICK_S, min(tick - self._tick, MAX_CATCH_UP_TICKS))
        self._tick = tick
        self._frames.append(row.copy())
        return self.step

    def _advance(self, time_s: float, tick_count: int) -> None:
        """Process the tick of the buffered frames, and the empty ticks after it."""
        features = emissions.extract_features(np.concatenate(self._frames))
        features = emissions.average_features(features, np.zeros(len(features), int), tick_count)
        self._frames.clear()
        lens = load_calibration().lens_model.compute_log_likelihood(features["lens_state"])
        columns = np.exp(
            self._behaviour.compute_log_likelihood(features) + LENS_WEIGHT * TICK_S * lens
        )
        for tick, classes in enumerate(emissions.compute_class_likelihood(features)):
            self._filter.advance(classes, columns[tick].astype(np.float32))
            if tick == 0:
                self._update_estimate(time_s)

    def _update_estimate(self, time_s: float) -> None:
        model = self._filter.model
        columns = self._filter.belief.sum(axis=0) @ model.column_matrix
        steps = columns @ model.step_matrix
        self.step = None if steps[IDLE] > 0.5 else STEPS[steps[:IDLE].argmax()]

        phases = columns[:-1].reshape(2, -1).sum(axis=0)
        if phases[CORTEX:].sum() > MIN_PROBABILITY and self.step != "wounds":
            self._lens_inserted |= self.step == "inject_lens"
            if self.step not in (None, "inject_anterior_chamber"):
                self._incision_s, self._new_work_s = None, 0.0
        if not self._lens_inserted:
            return
        if self.step == "wounds" and self._incision_s is None:
            self._incision_s = time_s
        is_new_work = phases[CAPSULE:CORTEX].sum() > MIN_PROBABILITY
        if self.step and self._incision_s is not None and is_new_work:
            self._new_work_s += TICK_S
            if self._new_work_s >= MIN_RESTART_WORK_S:
                self.restart_time_s = self._incision_s
                self._lens_inserted, self._incision_s, self._new_work_s = False, None, 0.0
