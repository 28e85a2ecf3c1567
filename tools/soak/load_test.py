"""The service under load: one case at 1080p30, and a long list faster than real time."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from phacobox.storage.store import Store
from phacobox.video.reader import VideoReader
from tools.soak.service_process import ServiceProcess, decode_frame_times, list_cases
from tools.soak.videos import SimulatedPatient, write_scenes

MAX_MEGABYTES, MAX_REPORT_DELAY_S = 1500, 10
CASE_S, TURNOVER_S = 20.0, 10.0


def run_real_time(
    work_directory: Path, video: Path | None = None, seconds: float = 60
) -> dict[str, Any]:
    """`video` holds one eye throughout. The web worker runs too, and previews are requested."""
    video = video or write_scenes(
        work_directory / "full-hd.mp4", [SimulatedPatient(1, seconds)], (1920, 1080), 30
    )
    length_s, megabytes = VideoReader([video]).expected_duration_s, []
    with ServiceProcess(work_directory / "real-time", video, "--listen", "127.0.0.1:0") as service:
        store = Store(service.data_directory)

        def has_ended() -> bool:
            megabytes.append(sum(resident for resident, _ in service.get_resource_usage().values()))
            if (status := service.get_status()).capture.frames:
                service.link.preview()
            return status.capture.signal == "ended"

        service.wait_until(has_ended, length_s + 60, interval_s=0.5)
        ended_s = service.link.send_request("begin") + length_s

        def has_report() -> bool:
            rows = store.list_cases()
            return has_ended() and all(
                r["has_report"] and "gather" not in r["todo"] and r["state"] != "recording"
                for r in rows
            )

        service.wait_until(has_report, interval_s=0.1)
        report_s, status = time.monotonic() - ended_s, service.get_status()
        service.stop()
    listed = list_cases(service.data_directory)
    recordings = [
        Path(case["recording"]) for case in listed + list_cases(service.data_directory, "--footage")
    ]
    recorded = sum(len(decode_frame_times(file)) for file in recordings)
    frames = sum(1 for _ in VideoReader([video]).read_frames())
    timely = status.live.frames_within_100_ms / frames
    return {
        "cases": len(listed),
        "frames": frames,
        "frames_dropped": frames - recorded,
        "analysed_within_100_ms": round(timely, 4),
        "latency_p99_ms": status.live.latency_ms,
        "peak_megabytes": round(max(megabytes)),
        "report_after_s": round(report_s, 1),
        "megabits_per_s": round(
            sum(file.stat().st_size for file in recordings) * 8e-6 / length_s, 1
        ),
        "passed": (len(listed), recorded) == (1, frames)
        and timely >= 0.99
        and max(megabytes) < MAX_MEGABYTES
        and report_s <= MAX_REPORT_DELAY_S,
    }


def run_long_list(work_directory: Path, count: int = 40, speed: float = 12) -> dict[str, Any]:
    """Replay `count` different eyes, separated by TURNOVER_S of drapes."""
    scenes = [
        scene for seed in range(count) for scene in (SimulatedPatient(seed, CASE_S), TURNOVER_S)
    ]
    video = write_scenes(work_directory / f"list-of-{count}.mp4", scenes, fps=3)
    samples = []
    with ServiceProcess(work_directory / "marathon", video, "--speed", str(speed)) as service:

        def has_ended() -> bool:
            if (status := service.get_status()).capture.signal == "live":
                steady = [
                    use for role, use in service.get_resource_usage().items() if role != "job"
                ]
                samples.append(np.sum(steady, axis=0))
            return status.capture.signal == "ended"

        service.wait_until(has_ended, count * (CASE_S + TURNOVER_S) / speed + 60, interval_s=1)
        listed, status = service.wait_until_idle(timeout_s=30 * count), service.get_status()
        service.stop()
    store = Store(service.data_directory)
    spans = [store.get_case_directory(case["id"]).load_case().span for case in listed]
    whole = sum(
        any(
            s
            and s.end_s
            and 0 <= start_s - s.start_s < TURNOVER_S
            and 0 <= s.end_s + 1 - start_s - CASE_S < TURNOVER_S
            for s in spans
        )
        for start_s in np.arange(count) * (CASE_S + TURNOVER_S)
    )
    # The first quarter is excluded, because libraries are still loading.
    _, early, _, late = (np.median(part, axis=0) for part in np.array_split(np.array(samples), 4))
    return {
        "patients": count,
        "cases": len(listed),
        "cut_right": int(whole),
        "speed": speed,
        "megabytes": [round(early[0]), round(late[0])],
        "open_files": [round(early[1]), round(late[1])],
        "restarts": sum(status.restarts.values()),
        "passed": bool(
            len(listed) == whole == count and late[0] < 1.05 * early[0] and late[1] <= early[1] + 3
        ),
    }
