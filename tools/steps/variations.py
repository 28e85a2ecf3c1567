"""Variations of a real timeline: other techniques, and edited or sped-up recordings."""

import numpy as np

from phacobox.constants import INSTRUMENTS
from phacobox.surgery.steps.priors import PHASES
from phacobox.surgery.time_series import find_runs
from tools.steps.timelines import ASPIRATION, RATE, create_samples


def vary_technique(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply each of several techniques at random, and a surgeon's own pace for each phase."""

    def insert_after(phase: str, *bouts: tuple[float, str, str]) -> np.ndarray:
        parts = [
            part
            for duration_s, name, instruments in bouts
            for part in (
                create_samples(rng.lognormal(1.2, 0.5)),
                create_samples(duration_s * rng.lognormal(0, 0.4), name, instruments),
            )
        ]
        end = np.flatnonzero(samples["phase"] == PHASES.index(phase)).max(initial=0) + 1
        return np.concatenate([samples[:end], *parts, samples[end:]])

    def replace_instruments(phase: str, instruments: str) -> None:
        samples[samples["phase"] == PHASES.index(phase)] = create_samples(0, phase, instruments)

    samples = samples.copy()
    replace_instruments("capsulorhexis", rng.choice(["cannula", "forceps", "cannula+forceps"]))
    aspiration = rng.choice(ASPIRATION)
    for phase in ("cortex", "viscoelastic"):
        replace_instruments(phase, aspiration)
    fill, incision = (5, "first_fill", "cannula"), (5, "wounds", "blade")
    for probability, phase, bouts in (
        (0.3, "wounds", [fill] * 3),  # air, stain and washout
        (0.4, "first_fill", [incision]),
        (0.1, "capsulorhexis", [incision]),
        (0.15, "hydrodissection", [fill]),
        (0.2, "hydrodissection", [(8, "hydrodissection", "second_instrument")]),  # rotation
        (0.15, "cortex", [(10, "cortex", "cannula")]),  # polishing
        (0.1, "second_fill", [(4, "wider_wound", "blade")]),
    ):
        if rng.random() < probability:
            samples = insert_after(phase, *bouts)
    for probability, phase in ((0.15, "second_fill"), (0.3, "lens_position")):
        if rng.random() < probability:
            samples = samples[samples["phase"] != PHASES.index(phase)]
    if rng.random() < 0.2:  # a second instrument steadies the eye
        is_alone = (
            (samples["second"] < 0)
            & (samples["phase"] >= 0)
            & (samples["phase"] < PHASES.index("hydrodissection"))
        )
        samples["second"][is_alone] = INSTRUMENTS.index("second_instrument")
    return _resample(samples, rng.lognormal(0, 0.35, len(PHASES) + 1)[samples["phase"]])


def edit_recording(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cut most idle time, shorten long intervals, and sometimes omit a short phase."""
    is_kept, power = np.ones(len(samples), bool), rng.uniform(0.5, 1)
    for start, stop in zip(*find_runs(samples["phase"]), strict=True):
        if samples["phase"][start] < 0:
            kept_s = rng.choice([0, 0, 0.5, 1.5, 3])
        else:
            kept_s = 6 * ((stop - start) / RATE / 6) ** power * rng.lognormal(0, 0.3)
        half = round(kept_s * RATE / 2)
        is_kept[start + half : max(stop - half, 0)] = False
    for phase in ("wounds", "first_fill", "hydrodissection", "second_fill", "closure"):
        if rng.random() < 0.15:
            is_kept &= samples["phase"] != PHASES.index(phase)
    return samples[is_kept]


def speed_up_recording(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Play all phases, or some, at two or three times the speed."""
    is_fast = rng.random(len(PHASES) + 1) < rng.choice([0.5, 1])
    return _resample(samples, np.where(is_fast, rng.choice([2, 3]), 1)[samples["phase"]])


def _resample(samples: np.ndarray, speeds: np.ndarray) -> np.ndarray:
    elapsed = np.cumsum(1 / speeds)
    return samples[np.searchsorted(elapsed, np.arange(1, int(elapsed[-1])))]
