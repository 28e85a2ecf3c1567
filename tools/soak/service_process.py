"""Runs `phacobox serve` as a subprocess, and inspects it."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, TypeVar

import av
import psutil

from phacobox.cli import main
from phacobox.service.ipc.messages import Status
from phacobox.service.link import Link, ServiceNotRunningError
from phacobox.util.timeouts import TIMEOUT_SCALE

Found = TypeVar("Found")


class ServiceProcess:
    def __init__(
        self,
        data_directory: Path,
        source: Path | str,
        *options: str,
        environment: Mapping[str, str] | None = None,
        log: Path | None = None,
    ) -> None:
        self.data_directory, self.link = data_directory, Link(data_directory)
        self.log = log or data_directory.with_name(f"{data_directory.name}.log")
        self.command = [sys.executable, "-m", "phacobox", "serve", "--data", str(data_directory)]
        self.command += ["--source", str(source), "--listen", "none", *options]
        self._environment = {**os.environ, **(environment or {})}
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                self.command, stderr=output, env=self._environment, preexec_fn=os.setpgrp
            )

    def __enter__(self) -> "ServiceProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def get_status(self) -> Status:
        try:
            return self.link.status()
        except ServiceNotRunningError:
            return Status()

    def wait_until(
        self, condition: Callable[[], Found | None], timeout_s: float = 90, interval_s: float = 0.2
    ) -> Found:
        deadline_s = time.monotonic() + timeout_s * TIMEOUT_SCALE
        while not (found := condition()):
            if time.monotonic() > deadline_s or self.process.poll() is not None:
                raise TimeoutError(f"{self.get_status()}\n{self.log.read_text()[-3000:]}")
            time.sleep(interval_s)
        return found

    def wait_until_idle(self, timeout_s: float = 120) -> list[dict[str, Any]]:
        """Wait until the source has ended and every case is analysed, and return the cases."""

        def is_idle() -> bool:
            status = self.get_status()
            is_over = (
                status.capture.signal in ("ended", "off", "no_device") and not status.live.case_id
            )
            return is_over and all(
                case["state"] == "ready" for case in list_cases(self.data_directory)
            )

        self.wait_until(is_idle, timeout_s, interval_s=1)
        return list_cases(self.data_directory)

    def get_worker_pids(self) -> dict[str, int]:
        """Return process IDs by role, from the process names that the workers set."""
        pids = {"supervisor": self.process.pid}
        with suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    pids.setdefault(child.name().removeprefix("phaco-"), child.pid)
        return pids

    def get_resource_usage(self) -> dict[str, tuple[float, int]]:
        """Return each process's RSS in megabytes and its count of open files."""
        usage = {}
        for role, pid in self.get_worker_pids().items():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                usage[role] = process.memory_info().rss / 1e6, process.num_fds()
        return usage

    def kill(self) -> None:
        """Kill every process at once, as a power cut would."""
        job = self.get_worker_pids().get("job")
        for group in filter(None, (self.process.pid, job)):
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
        self.process.wait()

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(60 * TIMEOUT_SCALE)


def list_cases(data_directory: Path, *options: str) -> list[dict[str, Any]]:
    with redirect_stdout(io.StringIO()) as output:
        status = main(["cases", "--data", str(data_directory), "--json", *options])
    return json.loads(output.getvalue()) if status == 0 else []


def decode_frame_times(recording: str | Path) -> list[float]:
    """Decode every frame, and raise ValueError if one is corrupt."""
    times_s = []
    with av.open(str(recording)) as container:
        for frame in container.decode(video=0):
            if frame.is_corrupt:
                raise ValueError(f"{recording}: a frame is damaged")
            times_s.append(frame.time)
    return [time_s - times_s[0] for time_s in times_s]
