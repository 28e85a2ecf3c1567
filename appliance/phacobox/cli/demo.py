"""`phacobox demo`: a simulated operation, analysed as any video would be, or the web interface."""

import argparse
from pathlib import Path

from phacobox.cli import main
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.simulator.video import write_simulation
from phacobox.surgery.result_schema import RESULT_FILE, read_result

DURATION_S, FPS = 60, 20  # The lowest frame rate at which smoothness is measured.


def run(arguments: argparse.Namespace) -> int:
    output_directory = arguments.out.absolute()
    if arguments.site:
        from phacobox.cli import demo_site

        data_directory = output_directory / "demo-unit"
        with demo_site.reserve_port(arguments.port) as reservation:  # Fail before rendering.
            port, video = reservation.getsockname()[1], _render_video(output_directory)
            demo_site.add_cases(data_directory)
        return demo_site.serve_demo_site(data_directory, video, port, not arguments.no_browser)
    video = _render_video(output_directory)
    if (result := output_directory / RESULT_FILE).exists() and read_result(result)["simulated"]:
        result.unlink()  # Another release renders another video, which `analyze` would reject.
    return main(["analyze", str(video), "--out", str(output_directory), "--overlay"])


def _render_video(output_directory: Path) -> Path:
    output_directory.mkdir(parents=True, exist_ok=True)
    video = output_directory / "simulated.mp4"
    print(f"Rendering {DURATION_S} s of simulated surgery: {video}", flush=True)
    write_simulation(video, Scenario(duration_s=DURATION_S), EyeRenderer(), FPS)
    return video
