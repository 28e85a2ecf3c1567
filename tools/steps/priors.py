"""Fits the step model's priors on published timelines."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np

from phacobox.constants import INSTRUMENTS
from phacobox.surgery.steps.priors import PHASE_STEPS, PHASES, PhasePrior, Priors, add_transition
from tools.steps.timelines import SurgeryTimeline, get_bouts

# Pseudo-counts, so that what these two hospitals never did stays possible elsewhere.
UNSEEN_TRANSITIONS, UNSEEN_PAUSES = 0.04, 0.15
SKIP_FACTOR, BACKWARD_FACTOR = 0.4, 0.05  # how much less likely each further phase is
DEFAULT_S = 4.0
# Textbook techniques that are rare in the timelines: a phase, the next, and its probability.
OTHER_TECHNIQUES = (
    ("wounds", "stain", 0.25),
    ("stain", "capsulorhexis", 0.3),
    ("stain", "main_wound", 0.3),
    ("first_fill", "main_wound", 0.35),
    ("main_wound", "first_fill", 0.1),
    ("capsulorhexis", "main_wound", 0.08),  # after a needle rhexis through the side port
    ("main_wound", "hydrodissection", 0.12),
    ("capsulorhexis", "first_fill", 0.05),
    ("hydrodissection", "first_fill", 0.08),
    ("first_fill", "nucleus", 0.08),
    ("nucleus", "second_fill", 0.03),
    ("second_fill", "cortex", 0.03),
    ("cortex", "nucleus", 0.02),  # a retained fragment
    ("cortex", "lens", 0.15),  # the lens is inserted under irrigation
    ("lens", "viscoelastic", 0.25),  # and positioned with the aspirator
)
# The main tip's share of each radial zone: round figures, guided by the `train` frames.
CENTRAL_ZONES = [0.75, 0.18, 0.07]
ZONES = {
    "wounds": [0.1, 0.2, 0.7],
    "first_fill": [0.42, 0.25, 0.33],
    "capsulorhexis": [0.67, 0.25, 0.08],
    "hydrodissection": [0.45, 0.37, 0.18],
    "second_fill": [0.5, 0.22, 0.28],
    "wider_wound": [0.1, 0.2, 0.7],
    "lens": [0.25, 0.3, 0.45],
    "lens_position": [0.6, 0.27, 0.13],
    "closure": [0.17, 0.18, 0.65],
}
PAIRED_RANGE = (0.12, 0.75)  # a second instrument may be missed or a false positive


def fit_priors(timelines: list[SurgeryTimeline]) -> Priors:
    """Each source has equal weight. Cataract-101 gives no pauses or gaps, which it omits."""
    by_source = groupby(sorted(timelines, key=lambda t: t.source), key=lambda t: t.source)
    statistics = [_collect_statistics(list(group)) for _, group in by_source]

    def average(phase: str, name: str, default: float = 0.0) -> float:
        values = [source[phase, name] for source in statistics if (phase, name) in source]
        return float(np.mean(values)) if values else default

    priors = {}
    for index, phase in enumerate(PHASES):
        ahead = np.arange(len(PHASES)) - index
        unseen = np.where(
            ahead > 0, SKIP_FACTOR ** (ahead - 1.0), BACKWARD_FACTOR ** (-ahead / 2) / 2
        )
        transitions = [average(phase, f"to {name}") for name in PHASES]
        transitions += UNSEEN_TRANSITIONS * unseen / unseen.sum()
        fractions = {name: average(phase, name, name == "blade") for name in INSTRUMENTS}
        priors[phase] = PhasePrior(
            step=PHASE_STEPS[phase],
            duration_s=average(phase, "duration_s", DEFAULT_S),
            pause_count=average(phase, "bouts", 1) - 1 + UNSEEN_PAUSES,
            pause_s=average(phase, "pause_s", DEFAULT_S),
            gap_s=average(phase, "gap_s", DEFAULT_S),
            instruments={name: value for name, value in fractions.items() if value >= 0.005},
            paired=float(np.clip(average(phase, "paired"), *PAIRED_RANGE)),
            zones=ZONES.get(phase, CENTRAL_ZONES),
            transitions=dict(
                zip(PHASES, (transitions / np.sum(transitions)).tolist(), strict=True)
            ),
        )
    # No timeline has these two phases: air, dye and washout; an incision after the viscoelastic.
    priors["stain"] = replace(
        priors["first_fill"],
        duration_s=24.0,
        pause_count=2.0,
        transitions=priors["stain"].transitions,
    )
    priors["main_wound"] = replace(
        priors["wounds"],
        duration_s=7.0,
        pause_count=0.5,
        transitions=priors["first_fill"].transitions,
    )
    for technique in OTHER_TECHNIQUES:
        priors = add_transition(priors, *technique)
    return priors


def _collect_statistics(timelines: list[SurgeryTimeline]) -> dict[tuple[str, str], float]:
    """Return the mean of each statistic of each phase, over the timelines of one source."""
    values: dict[tuple[str, str], list[float]] = defaultdict(list)
    for timeline in timelines:
        visits = [
            (phase, [bout[1:] for bout in bouts])
            for phase, bouts in groupby(get_bouts(timeline.samples), key=lambda bout: bout[0])
        ]
        # The model has no final state, so it stays in closure.
        for (phase, bouts), (successor, later) in pairwise([*visits, ("closure", [])]):
            values[phase, "duration_s"].append(bouts[-1][1] - bouts[0][0])
            for name in PHASES:
                values[phase, f"to {name}"].append(name == successor)
            if timeline.source != "Cataract-101":
                values[phase, "bouts"].append(len(bouts))
                values[phase, "pause_s"] += [b[0] - a[1] for a, b in pairwise(bouts)]
                values[phase, "gap_s"] += [start_s - bouts[-1][1] for start_s, _ in later[:1]]
        for phase in dict(visits):
            samples = timeline.samples[timeline.samples["phase"] == PHASES.index(phase)]
            values[phase, "paired"].append(np.mean(samples["second"] >= 0))
            counts = Counter(samples["main"].tolist())
            for index, name in enumerate(INSTRUMENTS):
                values[phase, name].append(counts[index] / len(samples))
    # Times and counts are winsorised, so that one complicated case cannot dominate.
    return {
        key: float(np.minimum(each, max(np.quantile(np.array(each, float), 0.9), 1)).mean())
        for key, each in values.items()
        if each
    }
