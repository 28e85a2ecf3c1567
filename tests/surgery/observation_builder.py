"""Observations made up to order, so that the surgical logic is tested without a network."""

import numpy as np

from phacobox.constants import CLASS_INDEX, LIMBUS, PUPIL
from phacobox.simulator.scenario import Scenario
from phacobox.surgery.findings import find
from phacobox.surgery.observations import Observations, ObservationSource, create_empty_frames

PX_PER_MM = 40
CENTRE = complex(479.5, 269.5)

# A routine case at its real pace: a step, its start and end, and the tools in use.
ROUTINE = [
    ("wounds", 10, 13, ["blade", "forceps"]),
    ("wounds", 18, 22, ["blade"]),
    ("inject_anterior_chamber", 27, 31, ["cannula"]),
    ("capsulorhexis", 37, 68, ["cannula"]),
    ("hydrodissection", 74, 86, ["cannula"]),
    ("phaco", 100, 195, ["phaco", "second_instrument"]),
    ("irrigation_aspiration", 212, 265, ["irrigation_aspiration"]),
    ("inject_anterior_chamber", 272, 277, ["cannula"]),
    ("inject_lens", 300, 310, ["lens_injector"]),
    ("inject_lens", 315, 324, ["second_instrument"]),
    ("remove_viscoelastic", 330, 362, ["irrigation_aspiration"]),
    ("close_wounds", 370, 376, ["cannula"]),
    ("close_wounds", 380, 388, ["cannula"]),
]
# A unit's own habits: no viscoelastic, a quick needle rhexis and a long hydrodissection.
UNUSUAL = [
    *ROUTINE[:2],
    ("capsulorhexis", 27, 37, ["cannula"]),
    ("hydrodissection", 41, 90, ["cannula"]),
    *ROUTINE[5:],
]


class SyntheticCase:
    """A centred eye in a 960×540 picture, to which a test adds movement and tools."""

    def __init__(self, duration_s, fps=30):
        self.duration_s = duration_s
        self.times_s = np.arange(round(duration_s * fps)) / fps
        self.frames = create_empty_frames(len(self.times_s))
        self.frames["time_s"], self.frames["focus"] = self.times_s, 0.5
        self.frames["size"], self.frames["picture"] = (960, 540), (0, 0, 960, 540)
        self.set_eye(CENTRE)

    def set_eye(self, centre, zoom=1.0, pupil_mm=7.0):
        for name, label, mm in (("pupil", PUPIL, pupil_mm), ("limbus", LIMBUS, 11.7)):
            self.show(name, centre, angle_deg=0)
            self.frames["axes"][:, label] = np.reshape(mm * PX_PER_MM * zoom, (-1, 1))
        return self

    def show(self, name, position, when=True, angle_deg=270, score=0.9):
        when, label = np.broadcast_to(when, self.times_s.shape), CLASS_INDEX[name]
        position = np.broadcast_to(position, self.times_s.shape)[when]
        self.frames["score"][when, label] = score
        self.frames["point"][when, label] = np.column_stack([position.real, position.imag])
        self.frames["angle_deg"][when, label] = angle_deg
        return self

    def hide(self, name, when):
        self.frames["score"][when, CLASS_INDEX[name]] = 0
        self.frames["point"][when, CLASS_INDEX[name]] = np.nan
        return self

    def add_steps(self, plan, sweep_px=40):
        for step, start_s, end_s, tools in plan:
            position = CENTRE + 5.2j * PX_PER_MM * (step in ("wounds", "close_wounds"))
            for hand, name in enumerate(tools):
                tip = position - 30 * hand + sweep_px * np.exp(1j * self.times_s)
                self.show(name, tip, self.select_interval(start_s, end_s), (270, 340)[hand])
        return self

    def set_lens_state(self, change_times_s, bias=(0, 0, 0)):
        """Change to an empty capsule, then to an IOL. `bias` is added to the logits."""
        states = np.eye(3)[np.searchsorted(change_times_s, self.times_s)]
        weights = np.exp(2.5 * states + bias)
        self.frames["lens_state"] = weights / weights.sum(axis=1, keepdims=True)
        return self

    def select_interval(self, start_s, end_s):
        return (self.times_s >= start_s) & (self.times_s < end_s)

    def add_jitter(self, px, seed=0):
        self.frames["point"] += np.random.default_rng(seed).normal(
            0, px, self.frames["point"].shape
        )
        return self

    def build_observations(self, **source):
        return Observations(
            ObservationSource(self.duration_s, "test-model", "none", **source), self.frames
        )

    def compute_findings(self, *arguments, **options):
        return find(self.build_observations(), *arguments, **options)

    def measure_landmark(self, landmark, step="all", **options):
        rows = self.compute_findings(**options).metrics
        return next(row for row in rows if (row.step, row.landmark) == (step, landmark))

    def measure_whole_case(self):
        return self.compute_findings().step_metrics[0]


def replace_instruments(plan, **replacements):
    """Return `plan` as a network would see it that gives each instrument another class."""
    return [(*step[:3], [replacements.get(name, name) for name in step[3]]) for step in plan]


def build_from_scenario(scenario: Scenario, fps=10):
    """What a faultless network would see of a simulated operation."""
    case = SyntheticCase(scenario.duration_s, fps)
    for row, time_s in enumerate(case.times_s):
        for tool in scenario.get_scene(time_s).tools:
            tip = CENTRE + complex(*tool.tip_mm) * PX_PER_MM
            case.show(
                tool.name, tip, np.arange(len(case.times_s)) == row, (tool.handle_deg + 180) % 360
            )
    return case
