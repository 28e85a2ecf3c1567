"""Prior statistics of an operation: the order, duration and instruments of its phases.

Phases are finer than steps, so that the model can tell the occurrences of a step apart.
"""

from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

PRIORS_FILE = Path(__file__).with_name("priors.json")  # written by tools/steps/fit.py

# The phases in their usual order, and the step that each is reported as.
PHASE_STEPS = {
    "wounds": "wounds",
    "stain": "inject_anterior_chamber",
    "first_fill": "inject_anterior_chamber",
    "main_wound": "wounds",
    "capsulorhexis": "capsulorhexis",
    "hydrodissection": "hydrodissection",
    "nucleus": "phaco",
    "cortex": "irrigation_aspiration",
    "second_fill": "inject_anterior_chamber",
    "wider_wound": "wounds",
    "lens": "inject_lens",
    "lens_position": "inject_lens",
    "viscoelastic": "remove_viscoelastic",
    "closure": "close_wounds",
}
PHASES = tuple(PHASE_STEPS)
NEXT_PATIENT_PROBABILITY = 0.02  # in live video, of an incision after a final phase


@dataclass(frozen=True)
class PhasePrior:
    step: str
    duration_s: float  # including pauses
    pause_count: float  # mean number of times that the instruments are withdrawn
    pause_s: float
    gap_s: float  # idle time before the next phase
    instruments: dict[str, float]  # fraction of the time that each class is the main instrument
    paired: float  # fraction of the time with a second instrument
    zones: list[float]  # fraction of the time that the main tip is in each radial zone
    transitions: dict[str, float]  # probability of each next phase
    # Learned on a unit: the number of its corrected cases in which each class was detected.
    detected: dict[str, float] = field(default_factory=dict)


Priors = dict[str, PhasePrior]
PRIORS_ADAPTER = TypeAdapter(Priors)

# Duration and instruments from the textbook description: there is no MSICS video to fit on.
MSICS_PHASES = {
    "wounds": (75.0, {"blade": 0.7, "forceps": 0.2, "sponge": 0.1}),
    "nucleus": (35.0, {"cannula": 0.35, "second_instrument": 0.25, "forceps": 0.4}),
    "cortex": (70.0, {"cannula": 0.55, "irrigation_aspiration": 0.35, "forceps": 0.1}),
    "lens": (12.0, {"forceps": 0.8, "lens_injector": 0.2}),
    "viscoelastic": (25.0, {"cannula": 0.6, "irrigation_aspiration": 0.4}),
}


@cache
def load_default_priors() -> Priors:
    return PRIORS_ADAPTER.validate_json(PRIORS_FILE.read_bytes())


def add_transition(priors: Priors, source: str, target: str, probability: float) -> Priors:
    """Return `priors` with `probability` moved from all transitions of `source` to `target`."""
    transitions = {name: (1 - probability) * p for name, p in priors[source].transitions.items()}
    transitions[target] += probability
    return priors | {source: replace(priors[source], transitions=transitions)}


def adapt_to_msics(priors: Priors) -> Priors:
    priors = priors | {
        name: replace(priors[name], duration_s=duration_s, instruments=instruments, detected={})
        for name, (duration_s, instruments) in MSICS_PHASES.items()
    }
    priors["nucleus"] = replace(priors["nucleus"], step="nucleus_delivery", paired=0.5)
    # The tunnel is opened to its full width after the capsulorhexis.
    priors = add_transition(priors, "capsulorhexis", "main_wound", 0.3)
    priors = add_transition(priors, "capsulorhexis", "wider_wound", 0.3)
    return add_transition(priors, "wider_wound", "hydrodissection", 0.5)


def adapt_to_live(priors: Priors) -> Priors:
    """Allow a new operation to follow the last phases, as it does in live video."""
    for name in ("viscoelastic", "closure"):
        priors = add_transition(priors, name, "wounds", NEXT_PATIENT_PROBABILITY)
    return priors
