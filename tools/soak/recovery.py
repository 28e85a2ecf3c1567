"""How long the service takes to start, and to record again once the signal is back."""

import os
import signal
import time
from pathlib import Path
from typing import Any

import numpy as np

from phacobox.video.writer import open_video_writer
from tools.soak.service_process import ServiceProcess
from tools.soak.videos import SMALL_SIZE, render_drapes

FPS, LIVE_S, NO_SIGNAL_S = 30, 2, 3
MAX_RECOVERY_S, POLL_INTERVAL_S = 5, 0.02
NO_SIGNAL_FRAMES = {
    "no_signal": np.zeros_like(render_drapes(SMALL_SIZE, 0)),
    "colour_bars": np.full(
        (*SMALL_SIZE[::-1], 3), np.arange(SMALL_SIZE[0])[:, None] // 40 * 30, np.uint8
    ),
    "frozen": render_drapes(SMALL_SIZE, 0),
}


def measure_recovery(work_directory: Path) -> dict[str, Any]:
    """Return the seconds until recording resumes after each kind of signal loss."""
    video, durations_s = _write_test_video(work_directory / "failing-signal.mp4"), {}
    since_s = time.monotonic()
    with ServiceProcess(work_directory / "recovery", video) as service:

        def wait_until_recording(since_s: float) -> float:
            service.wait_until(
                lambda: service.get_status().capture.recording, interval_s=POLL_INTERVAL_S
            )
            return round(time.monotonic() - since_s, 2)

        durations_s["start"] = wait_until_recording(since_s)
        origin_s = service.link.send_request("begin")
        for number, state in enumerate(NO_SIGNAL_FRAMES, start=1):
            service.wait_until(lambda: service.get_status().capture.signal == state)  # noqa: B023
            durations_s[state] = wait_until_recording(origin_s + number * (LIVE_S + NO_SIGNAL_S))
        # A recorder restart is how a blocked device is released.
        frames, since_s = service.get_status().capture.frames, time.monotonic()
        os.kill(service.get_worker_pids()["recorder"], signal.SIGKILL)
        service.wait_until(
            lambda: service.get_status().capture.frames < frames, interval_s=POLL_INTERVAL_S
        )
        durations_s["restart"] = wait_until_recording(since_s)
    return {
        **durations_s,
        "passed": all(
            durations_s[name] < MAX_RECOVERY_S for name in (*NO_SIGNAL_FRAMES, "restart")
        ),
    }


def _write_test_video(file: Path) -> Path:
    dead = list(NO_SIGNAL_FRAMES.values())
    with open_video_writer(file, SMALL_SIZE) as write:
        for time_s in np.arange(FPS * (len(dead) + 2) * (LIVE_S + NO_SIGNAL_S)) / FPS:
            turn, into_s = divmod(time_s, LIVE_S + NO_SIGNAL_S)
            is_dead = into_s >= LIVE_S and turn < len(dead)
            write(dead[int(turn)] if is_dead else render_drapes(SMALL_SIZE, time_s), time_s)
    return file
