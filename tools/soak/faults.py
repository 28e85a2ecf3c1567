"""Faults that must lose nothing already stored. Each check raises if the service fails it."""

import hashlib
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from phacobox.cases.importer import import_recording
from phacobox.cases.job_handlers import JobRunner
from phacobox.config.loader import save_config
from phacobox.config.schema import Config
from phacobox.storage.annotations import CaseAnnotations
from phacobox.storage.index import INDEX_FILE
from phacobox.storage.store import Store
from tools.soak.service_process import ServiceProcess, decode_frame_times, list_cases
from tools.soak.videos import SimulatedPatient, write_scenes

YEAR_S = 365 * 86400
# As sitecustomize.py, this shifts time.time() in every process by the number in "offset".
CLOCK_OFFSET_MODULE = """
import pathlib, time
real, offset = time.time, pathlib.Path(__file__).with_name("offset")
time.time = lambda: real() + float(offset.read_text() or 0)
"""


def run_faults(work_directory: Path) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name, check in FAULT_CHECKS.items():
        try:
            check(work_directory)
            results[name] = "passed"
        except (AssertionError, TimeoutError, subprocess.CalledProcessError) as error:
            results[name] = f"failed: {error!r}"
    return results | {"passed": set(results.values()) == {"passed"}}


def check_lost_database(work_directory: Path) -> None:
    """Overwrite the index, then delete it, during a case."""
    data_directory = work_directory / "database"
    with (
        _assert_case_preserved(work_directory, data_directory),
        ServiceProcess(data_directory, _write_case_video(work_directory, 12)) as service,
    ):
        service.wait_until(lambda: len(list_cases(data_directory)) == 2)
        (data_directory / INDEX_FILE).write_bytes(b"not a database" * 1000)
        assert len(list_cases(data_directory)) == 2
        for file in data_directory.glob(f"{INDEX_FILE}*"):
            file.unlink(missing_ok=True)
        _, captured = sorted(service.wait_until_idle(), key=lambda case: case["duration_s"])
        assert len(decode_frame_times(captured["recording"])) == 12 * 5


def check_second_instance(work_directory: Path) -> None:
    data_directory = work_directory / "twice"
    with (
        _assert_case_preserved(work_directory, data_directory),
        ServiceProcess(data_directory, _write_case_video(work_directory, 12)) as service,
    ):
        service.wait_until(lambda: service.get_status().live.case_id)
        second = subprocess.run(service.command, capture_output=True, text=True, timeout=300)
        assert second.returncode == 2 and "already using" in second.stderr, second.stderr
        assert [round(case["duration_s"]) for case in service.wait_until_idle()].count(12) == 1


def check_full_disk(work_directory: Path) -> None:
    """Fill a tmpfs almost, then completely, then free it. Needs root."""
    with (
        _mount_small_disk(work_directory / "disk") as disk,
        _assert_case_preserved(work_directory, data_directory := disk / "data"),
    ):
        with ServiceProcess(
            data_directory, _write_case_video(work_directory, 40), log=work_directory / "disk.log"
        ) as service:
            service.wait_until(lambda: service.get_status().capture.frames_recorded)
            filler = disk / "filler"
            filler.write_bytes(bytes(shutil.disk_usage(disk).free - 1_500_000))
            service.wait_until(lambda: service.get_status().capture.disk_full)
            analysed = service.get_status().live.frames_analysed
            service.wait_until(lambda: service.get_status().live.frames_analysed > analysed + 25)
            with suppress(OSError), filler.open("ab", buffering=0) as opened:
                while True:
                    opened.write(bytes(4096))
            time.sleep(6)
            assert len(list_cases(data_directory)) == 2, "cases cannot be listed on a full disk"
            filler.unlink()
            service.wait_until(lambda: service.get_status().capture.recording)
            _, captured = sorted(service.wait_until_idle(), key=lambda case: case["duration_s"])
            assert not any(service.get_status().restarts.values()), service.log.read_text()
        result = Store(data_directory).get_case_directory(captured["id"]).load_result()
        assert result and result["frames_analysed"] > len(decode_frame_times(captured["recording"]))
        assert any("no video" in notice for notice in result["notices"])


def check_clock_jumps(work_directory: Path) -> None:
    """Start in 1970, correct the clock, then set it decades ahead and back."""
    data_directory, offset = work_directory / "clock", work_directory / "injected" / "offset"
    offset.parent.mkdir()
    offset.with_name("sitecustomize.py").write_text(CLOCK_OFFSET_MODULE)
    environment = {"PYTHONPATH": f"{offset.parent}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")}
    with _assert_case_preserved(work_directory, data_directory):
        save_config(data_directory, {"retention": {"rule": "by_age", "video_days": 1}})
        offset.write_text(f"-{round(time.time()) - 86400}")
        with ServiceProcess(
            data_directory, _write_case_video(work_directory, 12), environment=environment
        ) as service:
            service.wait_until(
                lambda: [
                    case for case in list_cases(data_directory) if case["state"] == "recording"
                ]
            )
            offset.write_text("+0")
            _, captured = sorted(service.wait_until_idle(), key=lambda case: case["duration_s"])
            assert len(decode_frame_times(captured["recording"])) == 12 * 5
            this_year = time.strftime("%Y", time.gmtime())
            service.wait_until(
                lambda: any(
                    (case["started_at"] or "").startswith(this_year)
                    for case in list_cases(data_directory)
                )
            )
            offset.write_text(f"+{30 * YEAR_S}")
            time.sleep(3)
            service.stop()
        for start in (f"+{60 * YEAR_S}", "+0"):  # Retention runs at each start
            offset.write_text(start)
            with ServiceProcess(
                data_directory, "/dev/video-absent", environment=environment
            ) as service:
                _wait_for_change(service, data_directory / "clock.json")
        assert [bool(case["recording"]) for case in list_cases(data_directory)] == [True, True]


def _wait_for_change(service: ServiceProcess, file: Path) -> None:
    before_ns = file.stat().st_mtime_ns
    service.wait_until(lambda: file.stat().st_mtime_ns != before_ns)


def _write_case_video(work_directory: Path, seconds: int) -> Path:
    return write_scenes(
        work_directory / f"case-of-{seconds}-s.mp4", [SimulatedPatient(seconds, seconds)]
    )


@contextmanager
def _assert_case_preserved(work_directory: Path, data_directory: Path) -> Iterator[None]:
    """Store a case before the block, and assert afterwards that it is listed and unchanged."""
    store = Store(data_directory)
    case_id = import_recording(
        store, [_write_case_video(work_directory, 3)], CaseAnnotations(patient="A 1")
    )
    JobRunner(store, Config()).run_pending_jobs(case_id)
    before = _hash_files(store.get_case_directory(case_id).path)
    yield
    assert _hash_files(store.get_case_directory(case_id).path) == before
    assert store.query("SELECT id FROM cases WHERE patient = 'A 1'") == [{"id": case_id}]


def _hash_files(directory: Path) -> dict[str, bytes]:
    return {file.name: hashlib.sha256(file.read_bytes()).digest() for file in directory.iterdir()}


@contextmanager
def _mount_small_disk(directory: Path) -> Iterator[Path]:
    directory.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", directory], check=True)
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


FAULT_CHECKS = {
    "lost_database": check_lost_database,
    "second_instance": check_second_instance,
    "full_disk": check_full_disk,
    "clock_jumps": check_clock_jumps,
}
