import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from phacobox.analysis.pipeline import observe_video
from phacobox.cli import main
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.simulator.video import write_simulation
from phacobox.video.reader import VideoReader
from phacobox.vision.segmenter import Segmenter

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@dataclass
class Simulation:
    file: Path
    script: Scenario
    painter: EyeRenderer


@pytest.fixture(autouse=True)
def _no_handler_for_children():
    """PyTorch's data loader leaves one, and with it a later browser's exit crashes the process."""
    yield
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


@pytest.fixture(scope="session")
def real_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real surgical data is not in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def segmenter():
    return Segmenter()


@pytest.fixture(scope="session")
def simulated_video(tmp_path_factory):
    file = tmp_path_factory.mktemp("simulation") / "case.mp4"
    simulation = Simulation(file, Scenario(seed=1, duration_s=45), EyeRenderer(seed=1))
    write_simulation(file, simulation.script, simulation.painter, fps=10)
    return simulation


@pytest.fixture(scope="session")
def simulated_observations(simulated_video, segmenter):
    return observe_video(VideoReader([simulated_video.file]), segmenter)


@pytest.fixture
def run_cli(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return (status, *capsys.readouterr())

    return run
