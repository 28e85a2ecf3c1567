"""Runs the step model over a whole recording, and adapts it to that recording."""

from dataclasses import dataclass

import numpy as np

from phacobox.surgery.calibration import Calibration
from phacobox.surgery.steps import emissions
from phacobox.surgery.steps.hmm import ForwardFilter, StepModel, estimate_classes
from phacobox.surgery.steps.lens_state import LensStateModel
from phacobox.surgery.steps.priors import Priors
from phacobox.surgery.time_series import close_video_gaps, get_median_interval_s

TICKS_S = {240: 0.25, 600: 0.5, 2400: 1.0, np.inf: 2.0}  # by maximum duration
FULL_WEIGHT_S = 4.0  # a phase seen for this long is one observation of its instrument's class


@dataclass
class Decoding:
    model: StepModel
    columns: np.ndarray  # the posterior probability of each column at each tick
    log_likelihood: float


class StepDecoder:
    def __init__(self, frames: np.ndarray, calibration: Calibration) -> None:
        self.times_s, self._lens_model = frames["time_s"], calibration.lens_model
        self.gapless_times_s = close_video_gaps(self.times_s)
        self.tick_s = choose_tick_s(self.gapless_times_s)
        self.ticks = (self.gapless_times_s / self.tick_s + 1e-3).astype(int)  # of each frame
        self.frame_features = emissions.extract_features(frames)
        self.features = emissions.average_features(
            self.frame_features, self.ticks, self.ticks[-1] + 1
        )

    def decode(self, priors: Priors, constraint: np.ndarray | float = 1.0) -> Decoding:
        """Decode twice: the first pass estimates this recording's systematic errors.

        `constraint` multiplies the likelihood of each tick and column.
        """
        model, features = StepModel(priors, self.tick_s), self.features
        class_likelihood = emissions.compute_class_likelihood(features)
        behaviour = emissions.BehaviourScorer(priors, self.tick_s).compute_log_likelihood(features)
        interval_s = min(max(get_median_interval_s(self.times_s), self.tick_s), 3.0)

        def smooth(classes: np.ndarray, lens_model: LensStateModel) -> Decoding:
            lens = interval_s * lens_model.compute_log_likelihood(features["lens_state"])
            likelihood = (np.exp(behaviour + lens) * constraint).astype(np.float32)
            return Decoding(
                model, *ForwardFilter(model, classes).smooth(class_likelihood, likelihood)
            )

        lens_model = self._lens_model.match_recording(features["lens_state"])
        first = smooth(estimate_classes(priors), lens_model)
        second = smooth(
            estimate_classes(priors, self.count_classes(first)),
            lens_model.adapt(features["lens_state"], first.columns, interval_s),
        )
        second.log_likelihood = first.log_likelihood  # only this one compares between priors
        return second

    def count_classes(self, decoding: Decoding) -> np.ndarray:
        """Return the distribution of detected classes in each phase, scaled down if it is short."""
        work = decoding.columns[:, : len(decoding.model.priors)]
        seconds = self.tick_s * work.T @ self.features["classes"][:, : emissions.NO_INSTRUMENT]
        return np.asarray(seconds / np.maximum(seconds.sum(axis=1, keepdims=True), FULL_WEIGHT_S))


def choose_tick_s(times_s: np.ndarray) -> float:
    min_tick_s = 0.9 * min(get_median_interval_s(times_s), 1.0)
    return next(s for limit_s, s in TICKS_S.items() if times_s[-1] < limit_s and s >= min_tick_s)
