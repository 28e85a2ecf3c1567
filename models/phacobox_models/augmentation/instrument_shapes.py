"""Random instruments of each class, in millimetres, with the tip at 0 and the handle towards +x.

The labelled frames show two manufacturers' instruments; these cover the range of other designs.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from phacobox_models.augmentation.scene import Tube, sample_colour, sample_steel

END_MM = 70  # Beyond any frame.
PLASTICS = (
    (225, 130, 150),
    (170, 130, 200),
    (60, 110, 210),
    (130, 185, 225),
    (70, 170, 130),
    (235, 140, 50),
    (225, 205, 100),
    (215, 215, 215),
    (200, 205, 215),
    (120, 120, 125),
)
CLEAR_PLASTICS = ((215, 215, 215), (190, 205, 220), (215, 200, 175), (150, 150, 150))


def _build_handpiece(rng: Generator, needle: list[list[float]], sleeve_start: float) -> list[Tube]:
    """A translucent sleeve, which flares into a hub, around a steel needle that begins `needle`."""
    steel, colour, opacity = sample_steel(rng), sample_colour(rng, PLASTICS), rng.uniform(0.25, 1)
    bore, width, hub = needle[-1][2], rng.uniform(0.6, 0.95), rng.uniform(10, 17)
    sleeve: list[list[float]] = [
        [sleeve_start, 0, bore + 0.08],
        [sleeve_start + rng.uniform(0.5, 1.4), 0, width],
        [hub, 0, width * rng.uniform(1, 1.2)],
        [hub + rng.uniform(2.5, 6), 0, rng.uniform(2, 3.4)],
        [END_MM, 0, 4],
    ]
    core = [[sleeve_start, 0, bore], [hub + 2, 0, bore], [hub + 6, 0, rng.uniform(0.4, 1.5)]]
    core_colour = steel + (colour - steel) * opacity**0.7
    return [
        Tube([*needle, [sleeve_start + 0.5, 0, bore]], steel),
        Tube(sleeve, colour, opacity, rng.uniform(0, 0.8)),
        Tube(core, core_colour, max(opacity, 0.85), 1 - 0.8 * opacity),
    ]


def _build_phaco(rng: Generator) -> list[Tube]:
    bore, exposed = rng.uniform(0.33, 0.52), rng.uniform(0.7, 2.2)
    needle = [[0, rng.normal(0, 0.1), bore * rng.uniform(0.6, 1.1)], [0.4, 0, bore]]
    opening = Tube([[0.05, 0, bore * 0.5], [rng.uniform(0.2, 0.6), 0, bore * 0.7]], np.zeros(3))
    return _build_handpiece(rng, needle, exposed) + [opening._replace(gloss=0)] * rng.integers(2)


def _build_aspirator(rng: Generator) -> list[Tube]:
    bore, length = rng.uniform(0.3, 0.5), rng.uniform(0.8, 2.4)
    bend = rng.uniform(0, 0.5) * length * rng.integers(2)
    rounded = [[0, bend, bore * 0.35], [0.12, bend * 0.9, bore * 0.8], [0.35, bend * 0.7, bore]]
    port = Tube([[0.3, bend * 0.7, 0.11], [0.55, bend * 0.6, 0.11]], np.full(3, 15), gloss=0)
    design = rng.random()
    if design < 0.55:  # Coaxial, with a sleeve.
        return [*_build_handpiece(rng, rounded, length), port]
    if design < 0.7:  # Coaxial, all steel.
        width = rng.uniform(0.65, 0.9)
        shaft = [[length, 0, bore], [length + 0.6, 0, width], [16, 0, width], [END_MM, 0, 4]]
    else:  # One handpiece of a bimanual pair.
        curve, hub = rng.uniform(0, 0.015), rng.uniform(12, 18)
        shaft = [[x, curve * (x - 3) ** 2, bore] for x in (3, 6, 9, hub)]
        shaft += [[hub + 3, curve * hub**2, 1.6], [END_MM, curve * 1500, 3]]
    return [Tube(rounded + shaft, sample_steel(rng)), port]


def _build_second_instrument(rng: Generator) -> list[Tube]:
    """A chopper, ball-ended manipulator or spatula on a tapered, angled shaft."""
    width, bend, slope = rng.uniform(0.1, 0.24), rng.uniform(8, 13), rng.uniform(0, 0.7)
    hook, ball = rng.uniform(0.3, 1.2), width * rng.uniform(1.3, 2)
    ends = [
        [[0, 0, width * 0.6], [hook * 0.3, hook, width], [hook * 0.3 + 0.6, hook, width]],
        [[0, 0, ball * 0.5], [ball, 0, ball], [2.2 * ball, 0, width * 0.8]],
        [[0, 0, width * 0.7], [0.2, 0, width * 1.3], [4, 0, width * 1.3]],
        [[0, 0, width], [1, 0, width]],
    ]
    end = ends[rng.integers(len(ends))]
    y, shaft_width = end[-1][1], width * rng.uniform(1.1, 1.8)
    shaft = [[bend, y, shaft_width], [END_MM, y + slope * 60, rng.uniform(0.8, 2.5)]]
    return [Tube(end + shaft, sample_steel(rng))]


def _build_cannula(rng: Generator) -> list[Tube]:
    width, bend, slope = rng.uniform(0.13, 0.3), rng.uniform(3, 11), rng.uniform(0, 0.8)
    hook = rng.uniform(0.2, 0.6) * (rng.random() < 0.3)  # A cystotome.
    hub = bend + rng.uniform(10, 18)
    hub_y, end_y = hook + slope * (hub - bend), hook + slope * (END_MM - bend)
    needle = [[0, 0, width * (1 - hook)], [0.4, hook, width], [bend, hook, width]]
    syringe = [[hub, hub_y, 0.8], [hub + 4, hub_y + 4 * slope, 2], [END_MM, end_y, 4]]
    return [
        Tube([*needle, [hub, hub_y, width]], sample_steel(rng)),
        Tube(syringe, sample_colour(rng, PLASTICS), rng.uniform(0.6, 1), 0.5),
    ]


def _build_forceps(rng: Generator) -> list[Tube]:
    steel, gap, spread = sample_steel(rng), rng.uniform(0, 0.7) ** 2, rng.uniform(0.02, 0.09)
    width, knee, slope = rng.uniform(0.16, 0.42), rng.uniform(7, 13), rng.uniform(0, 0.4)
    curve = rng.uniform(0, 0.5) * rng.integers(2)
    jaws: list[list[list[float]]] = [
        [
            [0, side * (gap + 0.08), width * 0.4],
            [3, side * (gap + 3 * spread + width * 0.5) + curve, width * 0.7],
            [knee, side * (gap + knee * spread + width) + curve, width * 1.2],
            [END_MM, side * (2 + 50 * spread) + 60 * slope, 2.8],
        ]
        for side in (-1, 1)
    ]
    return [Tube(jaw, steel, gloss=rng.uniform(0.3, 1)) for jaw in jaws]


def _build_blade(rng: Generator) -> list[Tube]:
    width, point = rng.choice([rng.uniform(0.45, 0.8), rng.uniform(1, 1.4)]), rng.uniform(1.3, 3.2)
    heel, neck, handle = point + rng.uniform(0.5, 3.5), rng.uniform(0.35, 0.6), rng.uniform(10, 16)
    blade = [[0, 0, 0.03], [point, 0, width], [heel, 0, width], [heel + 1.5, 0, neck]]
    grip: list[list[float]] = [[handle, 0, 0.9], [handle + 6, 0, 2.2], [END_MM, 0, 3]]
    return [
        Tube([*blade, [handle, 0, neck]], sample_steel(rng) * 1.2, gloss=rng.uniform(0, 0.5)),
        Tube(grip, sample_colour(rng, PLASTICS) * rng.uniform(0.3, 1), gloss=0.4),
    ]


def _build_injector(rng: Generator) -> list[Tube]:
    """A clear cartridge with a bevelled nozzle, and a plunger inside it."""
    width, nozzle, front = rng.uniform(0.85, 1.25), rng.uniform(3, 7), rng.uniform(0, 12)
    cartridge: list[list[float]] = [[0, 0, width * 0.5], [1, 0, width], [nozzle, 0, width * 1.2]]
    cartridge += [[nozzle + 9, 0, rng.uniform(2.3, 3.6)], [END_MM, 0, 6]]
    plunger = [[front, 0, width * rng.uniform(0.4, 0.8)], [front + 3, 0, 0.6], [END_MM, 0, 1.2]]
    return [
        Tube(cartridge, sample_colour(rng, CLEAR_PLASTICS), rng.uniform(0.3, 0.7)),
        Tube(plunger, sample_colour(rng, PLASTICS[2:4] + CLEAR_PLASTICS), 0.85, 0.4),
    ]


def _build_sponge(rng: Generator) -> list[Tube]:
    length, colour = rng.uniform(7, 15), sample_colour(rng, ((245, 238, 220), (240, 215, 200)))
    spear: list[list[float]] = [[0, 0, rng.uniform(0.2, 1)], [length, 0, rng.uniform(2, 3.5)]]
    shaft: list[list[float]] = [[length, 0, 1], [END_MM, 0, 1]]
    handle = Tube(shaft, sample_colour(rng, PLASTICS), gloss=0.3)
    return [handle, Tube(spear, colour, gloss=0.1)]


# Per class: its builder, and the range of its tip's distance from the eye's centre towards the
# incision, in limbus radii.
SHAPES: dict[str, tuple[Callable[[Generator], list[Tube]], tuple[float, float]]] = {
    "blade": (_build_blade, (0.5, 1.2)),
    "forceps": (_build_forceps, (-0.5, 1.25)),
    "second_instrument": (_build_second_instrument, (-0.4, 0.6)),
    "sponge": (_build_sponge, (0.8, 1.5)),
    "cannula": (_build_cannula, (-0.5, 1.0)),
    "phaco": (_build_phaco, (-0.35, 0.45)),
    "irrigation_aspiration": (_build_aspirator, (-0.55, 0.5)),
    "lens_injector": (_build_injector, (0.2, 1.0)),
}
