"""Simulated trials: real timelines of a hospital left out of the priors, with simulated errors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from phacobox.constants import STEPS
from phacobox.surgery.calibration import Calibration
from phacobox.surgery.detections import remove_static_detections
from phacobox.surgery.steps.detection import StepDetection, detect_steps
from phacobox.surgery.steps.priors import Priors
from phacobox.surgery.steps.timeline import Step, get_step_indices
from tools.steps.noise_model import ErrorRates, simulate_frames
from tools.steps.priors import fit_priors
from tools.steps.timelines import RATE, SurgeryTimeline, get_steps
from tools.steps.variations import edit_recording, speed_up_recording, vary_technique

ERROR_LEVELS = {
    "familiar": ErrorRates(0.05, 0.03, 0.02, 0.1, 4.0, 0.7),
    "unseen": ErrorRates(0.15, 0.08, 0.04, 0.5, 2.5, 1.0),
    "severe": ErrorRates(0.28, 0.14, 0.1, 1.0, 1.5, 1.3),
}
RECORDINGS = ("whole", "edited", "sped up", "clip")
CLIP_S = 60
TOLERANCE_S = 0.7  # an instrument is in view shortly before it touches the eye


@dataclass(frozen=True)
class Trial:
    group: str
    frames: np.ndarray
    truth: list[Step]
    priors: Priors

    @property
    def times_s(self) -> np.ndarray:
        return self.frames["time_s"]

    @property
    def duration_s(self) -> float:
        return float(self.times_s[-1]) + 1

    def detect_steps(self, calibration: Calibration) -> StepDetection:
        frames = remove_static_detections(self.frames)
        return detect_steps(frames, self.duration_s, None, self.priors, calibration)

    def compute_precisions(self, steps: list[Step]) -> np.ndarray:
        """Return the fraction of each step's frames that are within TOLERANCE_S of that step."""
        labels = np.array(
            [get_step_indices(self.truth, self.times_s + s) for s in (-TOLERANCE_S, 0, TOLERANCE_S)]
        )
        spans = [slice(*np.searchsorted(self.times_s, step[1:])) for step in steps]
        return np.array(
            [
                (labels[:, span] == STEPS.index(step.step)).any(axis=0).mean()
                for step, span in zip(steps, spans, strict=True)
            ]
        )


def generate_trials(
    timelines: list[SurgeryTimeline],
    level: str,
    count: int,
    seed: int,
    recordings: Sequence[str] = RECORDINGS,
    fps: float = 1,
) -> Iterator[Trial]:
    """Yield `count` trials of each of `recordings`, from each source in turn."""
    rng = np.random.default_rng([seed, list(ERROR_LEVELS).index(level)])
    hospitals = {timeline.hospital for timeline in timelines}
    priors = {h: fit_priors([t for t in timelines if t.hospital != h]) for h in hospitals}
    sources = sorted({timeline.source for timeline in timelines})
    for recording, index in product(recordings, range(count)):
        candidates = [t for t in timelines if t.source == sources[index % len(sources)]]
        timeline = candidates[rng.integers(len(candidates))]
        samples = timeline.samples if level == "familiar" else vary_technique(timeline.samples, rng)
        if recording == "edited":
            samples = edit_recording(samples, rng)
        elif recording == "sped up":
            samples = speed_up_recording(samples, rng)
        frames = simulate_frames(samples, ERROR_LEVELS[level], rng, rng, fps)
        if recording == "clip":
            start_s = rng.choice(np.flatnonzero(samples["phase"][::RATE] >= 0))
            frames["time_s"] -= start_s
            frames = frames[(frames["time_s"] >= 0) & (frames["time_s"] < CLIP_S)]
            samples = samples[start_s * RATE :][: CLIP_S * RATE]
        yield Trial(f"{level}, {recording}", frames, get_steps(samples), priors[timeline.hospital])


def generate_unit_trials(
    timelines: list[SurgeryTimeline], count: int, seed: int
) -> Iterator[Trial]:
    """Yield cases of one unit: they share a hospital, a technique and a microscope's confusions."""
    rng = np.random.default_rng(seed)
    hospital = ("Brest", "Klagenfurt")[seed % 2]
    priors = fit_priors([t for t in timelines if t.hospital != hospital])
    candidates = [t for t in timelines if t.hospital == hospital]
    for index in rng.choice(len(candidates), count, replace=False):
        samples = vary_technique(candidates[index].samples, np.random.default_rng([seed, 1]))
        frames = simulate_frames(
            samples, ERROR_LEVELS["severe"], rng, np.random.default_rng([seed, 2])
        )
        yield Trial("unit", frames, get_steps(samples), priors)
