"""Simulated operating lists to replay."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.simulator.video import render_frames
from phacobox.util.geometry import Size
from phacobox.video.reader import SIMULATED_TAG
from phacobox.video.writer import open_video_writer

SMALL_SIZE = (320, 180)


@dataclass(frozen=True)
class SimulatedPatient:
    seed: int
    duration_s: float


def render_drapes(size: Size, time_s: float) -> np.ndarray:
    """Render a moving frame without an eye."""
    y, x = np.indices(size[::-1]) / size[1]
    folds = 1 + 0.25 * np.sin(9 * x + 4 * np.sin(3 * y + time_s) + 2 * time_s)
    return np.asarray(folds[..., None] * [60, 110, 150], np.uint8)


def render_scenes(
    scenes: Sequence[SimulatedPatient | float], size: Size, fps: float
) -> Iterator[tuple[float, np.ndarray]]:
    """Yield (time_s, rgb). A number in `scenes` is that many seconds of drapes."""
    start_s = 0.0
    for scene in scenes:
        if isinstance(scene, SimulatedPatient):
            scenario, renderer = (
                Scenario(scene.seed, scene.duration_s),
                EyeRenderer(scene.seed, size),
            )
            yield from (
                (start_s + t, frame.rgb) for t, frame in render_frames(scenario, renderer, fps)
            )
            start_s += scene.duration_s
        else:
            for time_s in start_s + np.arange(round(scene * fps)) / fps:
                yield float(time_s), render_drapes(size, time_s)
            start_s += scene


def write_scenes(
    file: Path, scenes: Sequence[SimulatedPatient | float], size: Size = SMALL_SIZE, fps: float = 5
) -> Path:
    if not file.exists():
        with open_video_writer(file, size, SIMULATED_TAG) as write:
            for time_s, rgb in render_scenes(scenes, size, fps):
                write(rgb, time_s)
    return file
