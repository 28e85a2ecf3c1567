"""Detects the steps of a whole recording, each with its confidence."""

import math
from dataclasses import dataclass

import numpy as np

from phacobox.constants import CLASS_INDEX, DETECTION_THRESHOLD, INSTRUMENTS, STEPS
from phacobox.surgery.calibration import Calibration, load_calibration
from phacobox.surgery.steps.decoder import Decoding, StepDecoder
from phacobox.surgery.steps.emissions import NO_INSTRUMENT
from phacobox.surgery.steps.hmm import IDLE
from phacobox.surgery.steps.priors import Priors, adapt_to_msics, load_default_priors
from phacobox.surgery.steps.timeline import Step
from phacobox.surgery.time_series import find_runs

MAX_PAUSE_S = 30.0  # after a longer pause, a step counts as repeated
MIN_STEP_S = 0.3  # with an instrument in view
MAX_IDLE_PROBABILITIES = (0.8, 0.4)  # of a frame in a step: with a detected instrument, and without
MSICS_MARGIN = 8.0  # in log likelihood: that model has not been fitted on real video
MSICS_MAX_PHACO_FRACTION = 0.03  # of the frames
MSICS_REQUIRED_STEPS = {"capsulorhexis", "nucleus_delivery", "irrigation_aspiration"}
MISMATCH_PRIOR_S = 20.0
MIN_EXPECTED_FRACTION = 0.1  # of a phase, for a class to be expected in it


@dataclass(frozen=True)
class StepDetection:
    steps: list[Step]
    technique: str
    features: dict[str, np.ndarray]  # of each step, for Calibration.step_confidence
    mismatch: float  # the fraction of step time without an instrument of that step


def detect_steps(
    frames: np.ndarray,
    duration_s: float,
    technique: str | None = None,
    priors: Priors | None = None,
    calibration: Calibration | None = None,
) -> StepDetection:
    """With no `technique`, it is phacoemulsification unless MSICS fits far better."""
    decoder = StepDecoder(frames, calibration or load_calibration())
    priors = priors or load_default_priors()
    decoding = decoder.decode(adapt_to_msics(priors) if technique == "msics" else priors)
    phaco_fraction = np.mean(frames["score"][:, CLASS_INDEX["phaco"]] >= DETECTION_THRESHOLD)
    if technique is None and phaco_fraction < MSICS_MAX_PHACO_FRACTION:
        msics = decoder.decode(adapt_to_msics(priors))
        names = {step.step for step in build_steps(decoder, msics, duration_s)}
        is_likelier = msics.log_likelihood > decoding.log_likelihood + MSICS_MARGIN
        if is_likelier and names >= MSICS_REQUIRED_STEPS:
            decoding, technique = msics, "msics"
    steps = build_steps(decoder, decoding, duration_s)
    return StepDetection(steps, technique or "phaco", *_describe_steps(steps, decoder, decoding))


def build_steps(decoder: StepDecoder, decoding: Decoding, duration_s: float) -> list[Step]:
    """Give each frame its likeliest step. A step runs from its first detection to its last."""
    probabilities = (decoding.columns @ decoding.model.step_matrix)[decoder.ticks]
    is_seen = decoder.frame_features["classes"][:, NO_INSTRUMENT] < 0.5
    rows = np.flatnonzero(probabilities[:, IDLE] < np.where(is_seen, *MAX_IDLE_PROBABILITIES))
    labels, times_s = probabilities[rows, :IDLE].argmax(axis=1), decoder.times_s
    ends_s = np.minimum(np.append(times_s[1:], duration_s), times_s + decoder.tick_s)
    is_repeat = np.diff(times_s[rows], prepend=0) > MAX_PAUSE_S
    steps: list[Step] = []
    for start, stop in zip(*find_runs(labels + IDLE * np.cumsum(is_repeat)), strict=True):
        run = rows[start:stop][is_seen[rows[start:stop]]]
        if (ends_s[run] - times_s[run]).sum() < min(MIN_STEP_S, decoder.tick_s) - 1e-6:
            continue
        step = Step(
            STEPS[labels[start]], _floor_to_ms(times_s[run[0]]), _floor_to_ms(ends_s[run[-1]])
        )
        if steps and steps[-1].step == step.step and step.start_s - steps[-1].end_s <= MAX_PAUSE_S:
            step = step._replace(start_s=steps.pop().start_s)
        steps.append(step)
    return steps


def _describe_steps(
    steps: list[Step], decoder: StepDecoder, decoding: Decoding
) -> tuple[dict[str, np.ndarray], float]:
    priors = decoding.model.priors.values()
    probabilities = decoding.columns @ decoding.model.step_matrix
    rows = []
    for name, start_s, end_s in steps:
        frames = slice(*np.searchsorted(decoder.times_s, [start_s, end_s]))
        classes = decoder.frame_features["classes"][frames].mean(axis=0)
        expected = [
            any(
                prior.instruments.get(instrument, 0) >= MIN_EXPECTED_FRACTION
                for prior in priors
                if prior.step == name
            )
            for instrument in INSTRUMENTS
        ]
        by_step = probabilities[decoder.ticks[frames], :IDLE].sum(axis=0)
        posterior = np.clip(by_step[STEPS.index(name)] / by_step.sum(), 0.01, 0.995)
        unexpected = classes[:NO_INSTRUMENT] @ np.logical_not(expected)
        rows.append((posterior, end_s - start_s, unexpected, classes[NO_INSTRUMENT]))
    posterior, duration_s, unexpected, unseen = np.reshape(rows, (-1, 4)).T
    # Few steps are weak evidence, so they are pooled with MISMATCH_PRIOR_S of perfect agreement.
    mismatch = float((unexpected + unseen) @ duration_s / (duration_s.sum() + MISMATCH_PRIOR_S))
    features = {
        "case_mismatch": np.full(len(steps), mismatch),
        "log_step_count": np.full(len(steps), np.log1p(min(len({step.step for step in steps}), 7))),
        "posterior_logit": np.log(posterior / (1 - posterior)),
        "log_duration": np.log(duration_s.clip(1, 60)),
        "unexpected_fraction": unexpected,
        "unseen_fraction": unseen,
    }
    return features, mismatch


def _floor_to_ms(time_s: float) -> float:
    """Round down, so that a frame at `time_s` is not before the result."""
    return math.floor(time_s * 1000) / 1000
