"""Simulates the segmentation model's output for a timeline, with an unseen microscope's errors."""

from dataclasses import dataclass

import numpy as np

from phacobox.constants import ANATOMY, INSTRUMENTS, LIMBUS
from phacobox.surgery.observations import create_empty_frames
from phacobox.surgery.steps.priors import PHASES
from phacobox.surgery.time_series import find_runs
from tools.steps.timelines import RATE

MISSED = len(INSTRUMENTS)
CENTRE, RADIUS_PX = complex(480, 270), 180.0
ERROR_DURATIONS_S = (0.3, 0.3, 0.3, 1.0, 1.0, 3.0, 15.0)  # each lasts about one of these
MAX_APPROACH_S = 1.0  # an instrument is seen before it touches the eye, and after
# The median distance of a tip from the limbus centre, in limbus radii, in the `train` frames.
TIP_RADII = {
    "wounds": 0.87,
    "first_fill": 0.55,
    "capsulorhexis": 0.42,
    "hydrodissection": 0.53,
    "nucleus": 0.25,
    "cortex": 0.35,
    "second_fill": 0.55,
    "wider_wound": 0.87,
    "lens": 0.7,
    "lens_position": 0.41,
    "viscoelastic": 0.3,
    "closure": 0.88,
}
# On left-out frames, the lens state separates an empty capsule from an IOL only weakly.
LENS_SIMILARITY = np.array([[1, 0, 0], [0, 0.68, 0.32], [0, 0.32, 0.68]])
THIN = ("forceps", "second_instrument", "cannula")
SLEEVED = ("phaco", "irrigation_aspiration", "lens_injector")


@dataclass(frozen=True)
class ErrorRates:
    """Means over microscopes. Each simulated case draws its own rates around them."""

    misclassified: float
    missed: float
    false_positive: float  # per frame
    static_probability: float  # that a case has a static false instrument
    lens_gain: float  # the logit of the true lens state; 0 for no lens state output
    lens_bias: float  # the standard deviation of a case's offset to each logit


def simulate_frames(
    samples: np.ndarray,
    rates: ErrorRates,
    rng: np.random.Generator,
    microscope_rng: np.random.Generator,
    fps: float = 1.0,
) -> np.ndarray:
    """`microscope_rng` draws the confusion between classes, and `rng` everything else."""
    indices = np.arange(0, len(samples), round(RATE / fps))
    frames = create_empty_frames(len(indices))
    frames["time_s"], frames["size"] = indices / RATE, (960, 540)
    centres = CENTRE + 25 * (
        _drift(len(frames), 8 * fps, rng) + 1j * _drift(len(frames), 8 * fps, rng)
    )
    frames["score"][:, : LIMBUS + 1] = rng.random((len(frames), 1)) > rates.missed / 10
    frames["point"][:, : LIMBUS + 1] = np.column_stack([centres.real, centres.imag])[:, None]
    frames["axes"] = np.array([1.2, 2])[:, None] * RADIUS_PX

    def detect(rows: np.ndarray, classes: np.ndarray, tips: np.ndarray) -> None:
        is_seen = classes != MISSED
        rows, labels, tips = rows[is_seen], classes[is_seen] + len(ANATOMY), tips[is_seen]
        frames["score"][rows, labels] = rng.uniform(0.55, 1, len(rows))
        frames["point"][rows, labels] = np.column_stack([tips.real, tips.imag])

    every_row = np.arange(len(frames))
    clutter = np.append(rng.dirichlet([1, 2, 1, 0.2, 2, 0.3, 0.3, 0.5]), 0)
    rate = min(rates.false_positive * rng.lognormal(-0.2, 0.6), 0.5)
    classes = _draw_intervals(
        clutter * rate + np.eye(MISSED + 1)[-1] * (1 - rate), every_row, fps, rng
    )
    offsets = rng.uniform(0.2, 1.5, len(frames)) * np.exp(2j * np.pi * rng.random(len(frames)))
    detect(every_row, classes, centres + RADIUS_PX * offsets)
    for _ in range(rng.binomial(2, rates.static_probability / 2)):
        rate, label = rng.uniform(0.1, 0.9), rng.choice(MISSED + 1, p=clutter)
        probabilities = np.bincount([label, MISSED], [rate, 1 - rate])
        offset = rng.uniform(0.65, 1.45) * np.exp(2j * np.pi * rng.random())
        jitter = rng.normal(0, 5, len(frames)) + 1j * rng.normal(0, 5, len(frames))
        anchor = centres if abs(offset) < 1 else CENTRE  # an iris hook, or a speculum
        detect(
            every_row,
            _draw_intervals(probabilities, every_row, fps, rng),
            anchor + RADIUS_PX * offset + jitter,
        )

    confusion, radius_errors = (
        _draw_confusion(rates, microscope_rng),
        rng.normal(0, 0.08, len(PHASES)),
    )
    for hand in ("second", "main"):
        for start, stop in zip(*find_runs(samples[["phase", hand]]), strict=True):
            phase, instrument = samples["phase"][start], samples[hand][start]
            early, late = rng.integers(0, round(MAX_APPROACH_S * RATE), 2)
            # A cut leaves no approach.
            early *= samples["phase"][start - 1] < 0
            late *= samples["phase"][stop % len(samples)] < 0
            rows = np.arange(*np.searchsorted(indices, [start - early, stop + late]))
            if instrument < 0 or not len(rows):
                continue
            radii = TIP_RADII[PHASES[phase]] + radius_errors[phase] + 0.15 * (hand == "second")
            radii += 0.15 * _drift(len(rows), 3 * fps, rng)
            is_at_wound = (indices[rows] < start + RATE / 2) | (indices[rows] >= stop - RATE / 2)
            is_at_wound |= _draw_intervals([1 - rates.missed, rates.missed], rows, fps, rng) == 1
            radii[is_at_wound] = rng.uniform(0.6, 1.2, is_at_wound.sum())
            bearings = rng.uniform(0, 7) + 0.7 * _drift(len(rows), 4 * fps, rng)
            classes = _draw_intervals(confusion[instrument], rows, fps, rng)
            detect(rows, classes, centres[rows] + RADIUS_PX * radii * np.exp(1j * bearings))
    if rates.lens_gain:
        frames["lens_state"] = _simulate_lens_state(samples["phase"][indices], rates, fps, rng)
    return frames


def _draw_confusion(rates: ErrorRates, rng: np.random.Generator) -> np.ndarray:
    """Return one microscope's probabilities of each class, then of a miss, for each instrument."""
    similar = np.array(
        [
            [
                (a != b) * (1 + 20 * any({a, b} <= {*g} for g in (THIN, SLEEVED)))
                for b in INSTRUMENTS
            ]
            for a in INSTRUMENTS
        ]
    )
    means = rates.misclassified * similar / similar.sum(axis=1, keepdims=True)
    means += (1 - rates.misclassified) * np.eye(MISSED)
    # With so low a concentration, an instrument often has one wrong class for the whole case.
    classes = np.array([rng.dirichlet(1.5 * row) for row in means])
    missed = rng.beta(8 * rates.missed, 8 * (1 - rates.missed), (MISSED, 1))
    return np.hstack([classes * (1 - missed), missed])


def _simulate_lens_state(
    phases: np.ndarray, rates: ErrorRates, fps: float, rng: np.random.Generator
) -> np.ndarray:
    rows, progress = np.arange(len(phases)), np.zeros(len(phases))
    for phase, start in (("nucleus", rng.uniform(0.3, 0.9)), ("lens", 0.4)):
        during = np.flatnonzero(phases == PHASES.index(phase))
        if len(during):
            progress += np.interp(rows, [np.quantile(during, start), during[-1] + 1], [0, 1])
    states = np.maximum(1 - np.abs(progress[:, None] - np.arange(3)), 0)
    logits = states @ LENS_SIMILARITY @ np.diag(rates.lens_gain * rng.uniform(0.1, 1.9, 3))
    # The errors are of the case, of the phase, slow and fast.
    logits += rng.normal(0, rates.lens_bias, 3)
    logits += rng.normal(0, rates.lens_bias / 2, (len(PHASES) + 1, 3))[phases]
    for duration_s in (20, 1):
        logits += 0.6 * np.column_stack(
            [_drift(len(rows), duration_s * fps, rng) for _ in range(3)]
        )
    return np.asarray(np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True))


def _drift(count: int, period: float, rng: np.random.Generator) -> np.ndarray:
    """Return noise of about unit variance that changes every `period` values."""
    knots = rng.normal(0, 1.2, int(count / period) + 2)
    return np.interp(np.arange(count) / period, np.arange(len(knots)), knots)


def _draw_intervals(
    probabilities: np.ndarray | list[float], rows: np.ndarray, fps: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a value for each row, drawn again after each of a series of random intervals."""
    ends = np.cumsum(rng.exponential(rng.choice(ERROR_DURATIONS_S, 2 * len(rows) + 9))) * fps
    values = rng.choice(len(probabilities), len(ends) + 1, p=probabilities)
    return np.asarray(values[np.searchsorted(ends, np.arange(len(rows)))])
