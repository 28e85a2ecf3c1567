"""What happens when in a simulated operation. Positions are millimetres from the eye's centre."""

from dataclasses import dataclass

import numpy as np

IDLE_FRACTION = 0.14  # of each step's slot, at its end
WITHDRAWN_MM = 14.0
INSERTION_S = 0.5

# Step, its share of the case, and its tools as (class, degrees to the handle, depth, sweep).
# Depth is the tip's distance from the centre, towards the handle; sweep is how far it roams.
STEP_PLAN = (
    ("wounds", 0.07, (("blade", 90, 4.4, 0.5), ("forceps", 155, 6.8, 0.2))),
    ("inject_anterior_chamber", 0.06, (("cannula", 100, 0.3, 0.8),)),
    ("capsulorhexis", 0.15, (("forceps", 88, 0.0, 1.9),)),
    ("hydrodissection", 0.07, (("cannula", 95, -0.8, 1.0),)),
    ("phaco", 0.27, (("phaco", 85, 0.5, 1.1), ("second_instrument", 160, 1.6, 0.8))),
    ("irrigation_aspiration", 0.14, (("irrigation_aspiration", 92, 0.0, 1.8),)),
    ("inject_lens", 0.08, (("lens_injector", 90, 2.6, 0.5),)),
    ("remove_viscoelastic", 0.09, (("irrigation_aspiration", 88, 0.2, 1.3),)),
    ("close_wounds", 0.07, (("cannula", 115, 4.6, 0.4),)),
)


@dataclass(frozen=True)
class SimulatedInstrument:
    name: str
    tip_mm: np.ndarray
    handle_deg: float


@dataclass(frozen=True)
class SimulatedScene:
    drift_mm: np.ndarray  # of the eye, from the middle of the picture
    cataract_fraction: float  # 1 for a whole cataract, 0 once it is removed
    tools: tuple[SimulatedInstrument, ...]
    has_iol: bool = False


class Scenario:
    """One operation. `unsteadiness` scales the hand's wandering: about 1 for an expert."""

    def __init__(self, seed: int = 0, duration_s: float = 90.0, unsteadiness: float = 1.0) -> None:
        rng = np.random.default_rng(seed)
        fractions = np.array([fraction for _, fraction, _ in STEP_PLAN]) * rng.uniform(
            0.85, 1.15, len(STEP_PLAN)
        )
        edges = np.concatenate([[0], np.cumsum(fractions)]) * duration_s / fractions.sum()
        self.duration_s = duration_s
        self.steps = [
            (name, float(start), float(end - IDLE_FRACTION * (end - start)))
            for (name, _, _), start, end in zip(STEP_PLAN, edges[:-1], edges[1:], strict=True)
        ]
        self._unsteadiness = unsteadiness
        self._hertz = rng.uniform(0.7, 1.3, (3, 3, 2)) * np.array([0.13, 0.31, 0.8])[:, None]
        self._phases = rng.uniform(0, 2 * np.pi, (3, 3, 2))

    def get_scene(self, time_s: float) -> SimulatedScene:
        tools = []
        for (_, start, end), (_, _, held) in zip(self.steps, STEP_PLAN, strict=True):
            if not start <= time_s < end:
                continue
            entering = max(0.0, 1 - min(time_s - start, end - time_s) / INSERTION_S)
            for hand, (name, handle_deg, depth, sweep) in enumerate(held, start=1):
                offset = self._get_offset(hand, time_s) * sweep
                tip = (
                    get_unit_vector(handle_deg) * (depth + entering**2 * WITHDRAWN_MM / 2) + offset
                )
                tools.append(SimulatedInstrument(name, tip, handle_deg - 5 * float(offset[0])))
        _, phaco_start, phaco_end = next(step for step in self.steps if step[0] == "phaco")
        cataract_fraction = float(np.interp(time_s, [phaco_start, phaco_end], [1, 0]))
        _, start, end = next(step for step in self.steps if step[0] == "inject_lens")
        drift_mm, has_iol = self._get_offset(0, time_s / 2) * 0.6, time_s > (start + end) / 2
        return SimulatedScene(drift_mm, cataract_fraction, tuple(tools), has_iol)

    def _get_offset(self, index: int, time_s: float) -> np.ndarray:
        sizes = np.array([0.7, 0.25 * self._unsteadiness, 0.05 * self._unsteadiness**2])
        return np.asarray(
            sizes @ np.sin(2 * np.pi * self._hertz[index] * time_s + self._phases[index])
        )


def get_unit_vector(degrees: float) -> np.ndarray:
    """A direction in picture axes: 0 is right, 90 is down."""
    return np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
