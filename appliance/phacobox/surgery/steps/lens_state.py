"""The state of the lens as evidence: it separates cortex removal from viscoelastic removal."""

from dataclasses import dataclass

import numpy as np

from phacobox.surgery.steps.priors import PHASES

# The fraction of time with the cataract present, the capsule empty and the IOL in, for each column
# of the step model.
_NUCLEUS, _LENS = PHASES.index("nucleus"), PHASES.index("lens")
_AFTER_PHASE = np.repeat(np.eye(3), [_NUCLEUS, _LENS - _NUCLEUS, len(PHASES) - _LENS], axis=0)
STATE_FRACTIONS = np.vstack([_AFTER_PHASE, _AFTER_PHASE, _AFTER_PHASE[0]])
STATE_FRACTIONS[[_NUCLEUS, _LENS]] = (0.75, 0.25, 0), (0, 0.6, 0.4)

TYPICAL_FRACTIONS = (0.47, 0.28, 0.25)  # of a whole operation
BLOCK_COUNT = 10  # averaging in blocks separates changes of state from noise
LOG_OFFSET = 0.03  # added to a probability before its logarithm is taken
OUTLIER_PROBABILITY = 0.15
OBSERVATIONS_PER_S = 0.15  # consecutive frames repeat each other's errors
PRIOR_S = 15.0  # the weight of the default means, against those of one recording
MIN_VARIANCE = 0.3


@dataclass(frozen=True)
class LensStateModel:
    """A Gaussian for the network's logits in each true state."""

    means: list[list[float]]
    variance: float

    def compute_log_likelihood(self, logits: np.ndarray) -> np.ndarray:
        """Return the log likelihood per second, by row of `logits` and of STATE_FRACTIONS."""
        distances = np.square(logits[:, None] - self.means).sum(axis=2) / (2 * self.variance)
        likelihood = np.exp(distances.min(axis=1, keepdims=True) - distances)
        mixed = np.log(likelihood @ STATE_FRACTIONS.T + OUTLIER_PROBABILITY)
        return np.asarray(OBSERVATIONS_PER_S * mixed * logits.any(axis=1, keepdims=True))

    def match_recording(self, logits: np.ndarray) -> "LensStateModel":
        """Shift and shrink the means, so that a typical operation would vary as `logits` do.

        A microscope's constant bias then gives no evidence, and neither does a constant output.
        """
        observed = logits[logits.any(axis=1)]
        if not len(observed):
            return self
        blocks = np.array_split(observed, min(BLOCK_COUNT, len(observed)))
        spread = np.var([block.mean(axis=0) for block in blocks], axis=0).sum()
        offsets = self.means - np.dot(TYPICAL_FRACTIONS, self.means)
        gain = min(np.sqrt(spread / np.dot(TYPICAL_FRACTIONS, np.square(offsets)).sum()), 1)
        return LensStateModel((observed.mean(axis=0) + gain * offsets).tolist(), self.variance)

    def adapt(self, logits: np.ndarray, columns: np.ndarray, interval_s: float) -> "LensStateModel":
        """Refit to one recording, given the posterior probability of its `columns`.

        This removes a microscope's bias, and mutes the output where it does not separate states.
        """
        weights = columns @ (STATE_FRACTIONS == 1) * logits.any(axis=1, keepdims=True) * interval_s
        seconds, sums = weights.sum(axis=0)[:, None], weights.T @ logits
        bias = (sums - seconds * self.means).sum(axis=0) / (seconds.sum() + PRIOR_S)
        means = (sums + PRIOR_S * (self.means + bias)) / (seconds + PRIOR_S)
        squares = (weights * np.square(logits[:, None] - means).sum(axis=2)).sum() / 2
        variance = (squares + PRIOR_S * self.variance) / (seconds.sum() + PRIOR_S)
        return LensStateModel(means.tolist(), float(variance) + MIN_VARIANCE)


def to_logits(probabilities: np.ndarray) -> np.ndarray:
    """Return centred log probabilities, which are zero where `probabilities` is NaN."""
    logits = np.log(probabilities.astype(np.float32) + LOG_OFFSET)
    return np.asarray(np.nan_to_num(logits - logits.mean(axis=1, keepdims=True)))
