"""The rows of the table, in groups that can be run alone."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tools.benchmark import videos

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
FRAMES, MAX_CASES = videos.FPS * videos.SECONDS, 5000
DECODE = """import av, sys
video = av.open(sys.argv[1])
video.streams.video[0].codec_context.thread_type = "AUTO"
print(sum(1 for _ in video.decode(video=0)))"""

Rows = Iterator[tuple[str, str, str, str]]  # what, input, time and notes


class TimedRun(NamedTuple):
    seconds: float
    megabytes: float  # at its peak
    output: str


class Benchmark:
    def __init__(self, images: Path, work: Path, peer_python: Path | None) -> None:
        self._images, self._work_directory, self._peer_python = images, work, peer_python
        work.mkdir(parents=True, exist_ok=True)
        videos.generate_videos(images, work)

    def measure_peers(self) -> Rows:
        ours_s, notes = self._time_analyze(videos.BASE_VIDEO)
        yield "**`analyze`**", "1080p30 H.264, 1 minute", _format_durations(ours_s), f"**{notes}**"
        others = {
            "`analyze --backend onnxruntime`": self._time_analyze(
                videos.BASE_VIDEO, "--backend=onnxruntime"
            )[0],
            "Only decoding, with PyAV": self._time_command(
                sys.executable, "-c", DECODE, videos.BASE_VIDEO
            )[0],
        }
        if self._peer_python:
            peer = self._peer_python, SCRIPT_DIRECTORY / "ultralytics_nano.py"
            if not (self._work_directory / "yolo26n-seg_openvino_model").exists():
                self._time_command(*peer)
            others["Ultralytics YOLO26n-seg"] = self._time_command(*peer, videos.BASE_VIDEO).seconds
        darknet = self._time_command(sys.executable, SCRIPT_DIRECTORY / "darknet_yolact.py")
        others["YOLACT with DarkNet-53"] = FRAMES * float(darknet.output)
        for what, seconds in others.items():
            notes = f"{FRAMES / seconds:.3g} fps; {seconds / ours_s:.3g} times as long"
            yield what, "The same", _format_durations(seconds), notes

    def measure_videos(self) -> Rows:
        for name, described, *options in (
            ("480i.mpg", "480i MPEG-2, 10 s"),
            ("1080p.mp4", "1080p30 H.264, 10 s"),
            ("1080p.mp4", "The same", "--overlay"),
            ("4k.mov", "4K30 10-bit HDR HEVC at 40 Mb/s, 10 s"),
            ("two-hours.mp4", "640×360 at 1 fps, 2 hours"),
        ):
            seconds, notes = self._time_analyze(name, *options)
            yield (
                f"`{' '.join(['analyze', *options])}`",
                described,
                _format_durations(seconds),
                notes,
            )

    def measure_commands(self) -> Rows:
        for words in (["--help"], ["analyze", "--help"]):
            seconds = median(self._time_phacobox(*words).seconds for _ in range(5))
            yield f"`phacobox {' '.join(words)}`", "", _format_durations(seconds), ""
        image_files, one = sorted(self._images.iterdir()), self._work_directory / "one-picture"
        one.mkdir(exist_ok=True)
        shutil.copyfile(image_files[0], one / image_files[0].name)
        runs = [self._time_phacobox("segment", f, "--out=found.json") for f in (one, self._images)]
        yield (
            "`segment`",
            f"1; {len(image_files)} pictures",
            _format_durations(*(r.seconds for r in runs)),
            "",
        )
        seconds = self._time_phacobox("demo", "--out=demo").seconds
        yield (
            "`demo`",
            "",
            _format_durations(seconds),
            "Renders a minute, analyses it and draws the overlay",
        )

    def measure_service(self) -> Rows:
        from tools.soak import recovery
        from tools.soak.service_process import ServiceProcess

        shutil.rmtree(self._work_directory / "recovery", ignore_errors=True)
        elapsed_s = recovery.measure_recovery(self._work_directory)
        yield "`serve`, until it records", "A replay", _format_durations(elapsed_s["start"]), ""
        returns_s = (elapsed_s[state] for state in recovery.NO_SIGNAL_FRAMES)
        yield (
            "Recording again",
            "After black; bars; a frozen picture",
            _format_durations(*returns_s),
            "",
        )
        yield (
            "Recording again",
            "After the recorder is killed",
            _format_durations(elapsed_s["restart"]),
            "",
        )
        with ServiceProcess(self._work_directory / "recovery", "none") as unit:
            unit.wait_until(lambda: unit.get_status().healthy)
            unit.wait_until_idle()
            yield (
                "`live`",
                "",
                _format_durations(
                    self._time_phacobox("live", "--data", unit.data_directory).seconds
                ),
                "",
            )
            checks = "service", "back-end", "speed", "simulated-case"
            doctor = self._time_phacobox("doctor", "--data", unit.data_directory, "--only", *checks)
            yield (
                "`doctor`",
                "The checks that run the network",
                _format_durations(doctor.seconds),
                "",
            )

    def measure_cases(self) -> Rows:
        from tools.site.timings import (
            measure_timings,  # large, and counted in a child's peak memory
        )

        few, many = (
            dict(measure_timings(self._work_directory / "site", count)) for count in (1, MAX_CASES)
        )
        for what in few:
            yield what, f"1; {MAX_CASES:,} cases", _format_durations(few[what], many[what]), ""

    def _time_analyze(self, video: str, *options: str) -> tuple[float, str]:
        run = self._time_phacobox(
            "analyze", video, "--out=result", "--sam=off", "--vlm=off", *options
        )
        frames = json.loads((self._work_directory / "result/result.json").read_bytes())[
            "frames_analysed"
        ]
        return run.seconds, f"{frames / run.seconds:.0f} fps; {run.megabytes:.0f} MB"

    def _time_phacobox(self, *arguments: str | Path) -> TimedRun:
        return self._time_command(sys.executable, "-m", "phacobox", *arguments)

    def _time_command(self, *command: str | Path) -> TimedRun:
        started_s = time.perf_counter()
        with subprocess.Popen(
            command, cwd=self._work_directory, stdout=subprocess.PIPE, text=True
        ) as child:
            assert child.stdout
            output = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"{output}failed: {' '.join(map(str, command))}")
        return TimedRun(time.perf_counter() - started_s, usage.ru_maxrss / 1024, output)


def _format_durations(*times_s: float) -> str:
    return "; ".join(f"{s * 1000:.0f} ms" if s < 1 else f"{s:,.1f} s" for s in times_s)


GROUPS = {
    "peers": Benchmark.measure_peers,
    "videos": Benchmark.measure_videos,
    "commands": Benchmark.measure_commands,
    "service": Benchmark.measure_service,
    "cases": Benchmark.measure_cases,
}
