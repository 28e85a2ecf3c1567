"""Renders a simulated operation to video."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from phacobox.simulator.renderer import EyeRenderer, RenderedFrame
from phacobox.simulator.scenario import Scenario
from phacobox.video.reader import SIMULATED_TAG
from phacobox.video.writer import open_video_writer


def render_frames(
    scenario: Scenario, renderer: EyeRenderer, fps: float = 30
) -> Iterator[tuple[float, RenderedFrame]]:
    for time_s in np.arange(round(scenario.duration_s * fps)) / fps:
        yield float(time_s), renderer.render(scenario.get_scene(time_s))


def write_simulation(
    file: Path, scenario: Scenario, renderer: EyeRenderer, fps: float = 30
) -> None:
    """The file is tagged, so that every report made from it says that it is simulated."""
    with open_video_writer(file, renderer.size, SIMULATED_TAG) as write:
        for time_s, rendered in render_frames(scenario, renderer, fps):
            write(rendered.rgb, time_s)
