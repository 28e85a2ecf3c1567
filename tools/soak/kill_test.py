"""Kills the whole service at random moments, always on the same data directory."""

import random
import time
from pathlib import Path
from typing import Any

from phacobox.config.loader import save_config
from phacobox.storage.case import BufferSpan
from phacobox.storage.segment_buffer import SEGMENT_SUFFIX
from phacobox.storage.store import Store
from tools.soak.service_process import ServiceProcess, decode_frame_times, list_cases
from tools.soak.videos import SimulatedPatient, write_scenes

CASE_S, FPS = 4.0, 5
MAX_LOST_S = 2.0
STATUS_AGE_S = 0.5  # The recorder posts five times a second.


def run_kills(work_directory: Path, count: int = 100, seed: int = 0) -> dict[str, Any]:
    """Kill during startup, recording, closing a case, and recovery from earlier kills."""
    video = write_scenes(work_directory / "kills.mp4", [SimulatedPatient(1, CASE_S)], fps=FPS)
    data_directory, rng = work_directory / "kills", random.Random(seed)
    store, losses_s, kept = Store(data_directory), [], 0
    save_config(data_directory, {"segmentation": {"backend": "onnxruntime"}})  # Starts faster.
    counted: dict[str, int] = {}
    for number in range(count):
        with ServiceProcess(data_directory, video) as service:
            captured_s = _run_until_kill(service, rng)
        frames = _count_stored_frames(store, counted)
        losses_s.append(max(captured_s - (frames - kept) / FPS, 0))
        kept = frames
        print(
            f"kill {number + 1}: {captured_s:.1f} s captured, {losses_s[-1]:.2f} s lost", flush=True
        )
    with ServiceProcess(data_directory, "/dev/video-absent") as service:
        listed = service.wait_until_idle(timeout_s=600)
        service.stop()
    counted.clear()
    frames = _count_stored_frames(store, counted)
    results = {case["id"]: store.get_case_directory(case["id"]).load_result() for case in listed}
    unfinished = [
        case["id"]
        for case in listed
        if (result["frames_analysed"] if (result := results[case["id"]]) else 0)
        < counted[case["id"]]
    ]
    return {
        "kills": count,
        "cases": len(listed),
        "most_lost_s": round(max(losses_s), 2),
        "frames_gone_later": kept - frames,
        "cases_not_fully_analysed": len(unfinished),
        "passed": max(losses_s) <= MAX_LOST_S and frames == kept and not unfinished,
    }


def _run_until_kill(service: ServiceProcess, rng: random.Random) -> float:
    """Wait for a random time, and return the seconds of video captured by then."""
    moment_s = rng.uniform(-1, CASE_S + 2)
    if moment_s < 0:
        time.sleep(-moment_s)
        if not service.get_status().live.ready:
            return 0.0
    service.wait_until(lambda: service.get_status().capture.frames, interval_s=0.1)
    origin_s = service.link.send_request("begin")
    time.sleep(max(origin_s + moment_s - time.monotonic(), 0))
    # On a busy machine the replay runs late, and what was never captured is not lost to the kill.
    reported_s = service.get_status().capture.frames / FPS + STATUS_AGE_S
    return min(time.monotonic() - origin_s, reported_s, CASE_S)


def _count_stored_frames(store: Store, counted: dict[str, int]) -> int:
    """Count the frames of every listed recording and of the unassigned segments."""
    listed = list_cases(store.data_directory) + list_cases(store.data_directory, "--footage")
    for case in listed:
        if case["state"] != "ready" or case["id"] not in counted:
            counted[case["id"]] = (
                len(decode_frame_times(case["recording"])) if case["recording"] else 0
            )
    spans = [case.span for case in store.list_buffered_cases() if case.span]
    unassigned = [
        segment
        for run in store.segment_buffer.list_runs()
        for segment in store.segment_buffer.list_files(
            BufferSpan(run=run, start_s=0), SEGMENT_SUFFIX
        )
        if not any(span.run == run and segment.belongs_to(span) for span in spans)
    ]
    return sum(counted[case["id"]] for case in listed) + sum(
        segment.frames for segment in unassigned
    )
