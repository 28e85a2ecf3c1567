"""Published timelines of real surgeries: the phase and instruments at each tenth of a second."""

import csv
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phacobox.constants import INSTRUMENTS
from phacobox.surgery.steps.detection import MAX_PAUSE_S
from phacobox.surgery.steps.emissions import CLASS_PRIORITY
from phacobox.surgery.steps.priors import PHASE_STEPS, PHASES
from phacobox.surgery.steps.timeline import Step
from phacobox.surgery.time_series import find_runs

RATE = 10  # samples per second
TIME_LAPSE = "12"  # a scoring set
# Indices in PHASES and INSTRUMENTS; -1 is none.
SAMPLE_DTYPE = np.dtype([("phase", "i1"), ("main", "i1"), ("second", "i1")])

ASPIRATING = ("cortex", "cortex", "viscoelastic", "viscoelastic")
# An instrument's class, and its phase before the nucleus is out, before the lens is in, after that,
# and after the last aspiration. Of two instruments in use, the later in this table sets the phase.
CATARACTS = {
    "Bonn forceps": ("forceps", "wounds", "wider_wound", "lens_position", "closure"),
    "micromanipulator": ("second_instrument", "nucleus", "cortex", "lens_position", "closure"),
    "Troutman forceps": ("forceps", "wounds", "lens", "lens_position", "closure"),
    "cotton": ("sponge", "wounds", "cortex", "closure", "closure"),
    "suture needle": ("cannula", "wounds", "closure", "closure", "closure"),
    "needle holder": ("forceps", "wounds", "closure", "closure", "closure"),
    "Rycroft canula": ("cannula", "first_fill", "second_fill", "closure", "closure"),
    "Charleux canula": ("cannula", "first_fill", "cortex", "closure", "closure"),
    "capsulorhexis forceps": ("forceps", "capsulorhexis", "cortex", "lens_position", "closure"),
    "capsulorhexis cystotome": ("cannula", *["capsulorhexis"] * 4),
    "viscoelastic cannula": ("cannula", "first_fill", *["second_fill"] * 3),
    "hydrodissection canula": ("cannula", "hydrodissection", "cortex", "lens_position", "closure"),
    "secondary incision knife": ("blade", "wounds", *["wider_wound"] * 3),
    "primary incision knife": ("blade", "wounds", *["wider_wound"] * 3),
    "vitrectomy handpiece": ("irrigation_aspiration", *ASPIRATING),
    "irrigation/aspiration handpiece": ("irrigation_aspiration", *ASPIRATING),
    "phacoemulsifier handpiece": ("phaco", *["nucleus"] * 4),
    "implant injector": ("lens_injector", *["lens"] * 4),
}  # fmt: skip
SUPPORTING_INSTRUMENTS = ("Bonn forceps", "micromanipulator")
# The phases of Cataract-1K, then those of Cataract-101 that have another name.
PUBLISHED_PHASES = {
    "Incision": "wounds",
    "Viscoelastic": "first_fill",
    "Capsulorhexis": "capsulorhexis",
    "Hydrodissection": "hydrodissection",
    "Phacoemulsification": "nucleus",
    "Irrigation/Aspiration": "cortex",
    "Capsule Pulishing": "cortex",
    "Lens Implantation": "lens",
    "Lens positioning": "lens_position",
    "Viscoelastic_Suction": "viscoelastic",
    "Anterior_Chamber Flushing": "closure",  # as a late cannula is in CATARACTS
    "Tonifying/Antibiotics": "closure",
    "Viscous agent injection": "first_fill",
    "Rhexis": "capsulorhexis",
    "Irrigation and aspiration": "cortex",
    "Capsule polishing": "cortex",
    "Lens implant setting-up": "lens",
    "Viscous agent removal": "viscoelastic",
    "Tonifying and antibiotics": "closure",
}
# These two sets name no instruments, so each surgery gets one of the usual choices for each phase.
ASPIRATION = [
    *["irrigation_aspiration"] * 3,
    "irrigation_aspiration+cannula",  # bimanual
    "cannula+second_instrument",  # bimanual, with two thin handpieces
]
USUAL_INSTRUMENTS = {
    "wounds": ["blade", "blade", "blade+forceps"],
    "capsulorhexis": ["forceps", "forceps", "cannula"],
    "nucleus": ["phaco+second_instrument"] * 3 + ["phaco"],
    "cortex": ASPIRATION,
    "lens": ["lens_injector", "lens_injector+second_instrument"],
    "lens_position": ["second_instrument"] * 2 + ["cannula"],
    "viscoelastic": ASPIRATION,
}
ASSUMED_GAP_S, MAX_GAP_FRACTION = 5.0, 0.35  # a Cataract-101 phase includes the idle time after it


@dataclass
class SurgeryTimeline:
    source: str
    name: str
    samples: np.ndarray

    @property
    def hospital(self) -> str:
        return "Brest" if self.source == "CATARACTS" else "Klagenfurt"


def get_bouts(samples: np.ndarray) -> list[tuple[str, float, float]]:
    """Return the phase, start and end of each interval with an instrument at the eye."""
    return [
        (PHASES[samples["phase"][start]], start / RATE, stop / RATE)
        for start, stop in zip(*find_runs(samples["phase"]), strict=True)
        if samples["phase"][start] >= 0
    ]


def get_steps(samples: np.ndarray) -> list[Step]:
    steps: list[Step] = []
    for phase, start_s, end_s in get_bouts(samples):
        name = PHASE_STEPS[phase]
        if steps and steps[-1].step == name and start_s - steps[-1].end_s <= MAX_PAUSE_S:
            start_s = steps.pop().start_s
        steps.append(Step(name, start_s, end_s))
    return steps


def create_samples(duration_s: float, phase: str = "", instruments: str = "") -> np.ndarray:
    """`instruments` is one class, or two joined by "+". By default the samples are idle."""
    classes = [INSTRUMENTS.index(name) for name in instruments.split("+") if name]
    row = (PHASES.index(phase) if phase else -1, *[*classes, -1, -1][:2])
    return np.full(max(round(duration_s * RATE), 1), np.array(row, SAMPLE_DTYPE))


def read_timelines(data_directory: Path) -> list[SurgeryTimeline]:
    directory = data_directory / "timelines"
    timelines = [
        SurgeryTimeline("CATARACTS", name, _parse_instruments(rows))
        for name, rows in _read_surgeries(directory / "instruments.csv", "instrument").items()
        if name != TIME_LAPSE
    ]
    for file in sorted((directory / "steps").glob("*.csv")):
        for name, rows in _read_surgeries(file, "comment", "caseId", "sec", "endSec").items():
            timelines.append(SurgeryTimeline("Cataract-1K", name, _parse_phases(rows, int(name))))
    for name, rows in _read_surgeries(directory / "cataract-101.csv", "phase").items():
        rows = [
            (
                phase,
                start,
                stop - round(min(ASSUMED_GAP_S * RATE, MAX_GAP_FRACTION * (stop - start))),
            )
            for phase, start, stop in rows
        ]
        rows = [part for row in rows for part in _split_lens_phase(*row)]
        timelines.append(SurgeryTimeline("Cataract-101", name, _parse_phases(rows, int(name))))
    return timelines


Rows = list[tuple[str, int, int]]  # a published name, and its first and last sample


def _split_lens_phase(phase: str, start: int, stop: int) -> Rows:
    if phase != "Lens implant setting-up":
        return [(phase, start, stop)]
    tenth = (stop - start) // 10
    return [(phase, start, start + 5 * tenth), ("Lens positioning", start + 6 * tenth, stop)]


def _parse_instruments(rows: Rows) -> np.ndarray:
    def get_last_use(instrument: str) -> int:
        return max(stop for name, _, stop in rows if CATARACTS[name][0] == instrument)

    lens_in = min(start for name, start, _ in rows if name == "implant injector")
    marks = [get_last_use("phaco"), lens_in, max(lens_in, get_last_use("irrigation_aspiration"))]
    samples = create_samples(max(stop for _, _, stop in rows) / RATE + 3)
    phases = samples["phase"]
    for name, start, stop in sorted(rows, key=lambda row: list(CATARACTS).index(row[0])):
        phases[start:stop] = PHASES.index(CATARACTS[name][1 + sum(start >= m for m in marks)])
    for name, start, stop in rows:
        if name in SUPPORTING_INSTRUMENTS:  # it may come a little early, or stay a little late
            phases[start:stop] = np.bincount(phases[start:stop]).argmax()
    for name, start, stop in sorted(rows, key=lambda r: -CLASS_PRIORITY.index(CATARACTS[r[0]][0])):
        samples["second"][start:stop] = samples["main"][start:stop]
        samples["main"][start:stop] = INSTRUMENTS.index(CATARACTS[name][0])
    return samples


def _parse_phases(rows: Rows, seed: int) -> np.ndarray:
    samples = create_samples(max(stop for _, _, stop in rows) / RATE + 3)
    for name, start, stop in rows:
        phase = PUBLISHED_PHASES[name]
        if phase == "first_fill" and PHASES.index("nucleus") in samples["phase"][:start]:
            phase = "second_fill"
        choices = USUAL_INSTRUMENTS.get(phase, ["cannula"])
        instruments = str(np.random.default_rng([seed, len(choices)]).choice(choices))
        samples[start:stop] = create_samples(0, phase, instruments)
    return samples


def _read_surgeries(
    file: Path, name: str, surgery: str = "surgery", start: str = "start_s", end: str = "end_s"
) -> dict[str, Rows]:
    surgeries = defaultdict(list)
    for row in csv.DictReader(file.read_text(encoding="utf-8").splitlines()):
        first, last = (round(float(row[column]) * RATE) for column in (start, end))
        surgeries[row[surgery]].append((row[name], first, max(last, first + 1)))
    return surgeries
