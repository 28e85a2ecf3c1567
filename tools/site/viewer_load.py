"""Measures the effect of concurrent viewers on a running case.

python -m tools.site.viewer_load VIDEO [--viewers 5] [--seconds 40]

VIDEO is replayed as if captured, and must outlast the run by a quarter of a minute. Each viewer
asks for what the live page does, as often, and at the same time streams a stored case at 8 Mbit/s.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from phacobox.cli.demo_site import add_accounts
from phacobox.service.link import Link, ServiceNotRunningError
from phacobox.storage.case import VIDEO_FILE, Case
from phacobox.storage.store import Store
from tools.site.web_client import WebClient, run_server

POLL_INTERVAL_S = 0.125  # POLL_MS in live.js.
BYTES_PER_S = 10**6


def simulate_viewer(client: WebClient, stored: str, until_s: float) -> int:
    """Return the number of live frames received."""
    frame_count, next_range_s = 0, 0.0
    while (began_s := time.monotonic()) < until_s:
        client.get("/live/status")
        frame_count += bool(client.get("/live/picture"))
        if began_s >= next_range_s:
            client.get(f"/cases/{stored}/video", Range=f"bytes=0-{BYTES_PER_S - 1}")
            next_range_s = began_s + 1
        time.sleep(max(began_s + POLL_INTERVAL_S - time.monotonic(), 0))
    return frame_count


def wait_for_case(link: Link) -> None:
    while True:
        with suppress(ServiceNotRunningError):
            if (status := link.status()).live.case_id:
                return
            if status.capture.signal == "ended":
                raise SystemExit("the video ended before a case began")
        time.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("--viewers", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=40)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        store, stored = Store(Path(directory)), Case()
        store.add_case(stored)
        (store.get_case_directory(stored.id).path / VIDEO_FILE).write_bytes(
            arguments.video.read_bytes()
        )
        password, link = add_accounts(store), Link(store.data_directory)
        with (
            run_server(store.data_directory, arguments.video) as url,
            ThreadPoolExecutor(16) as pool,
        ):
            wait_for_case(link)
            before = link.status()
            until_s = time.monotonic() + arguments.seconds
            clients = [WebClient(url, "Teacher", password) for _ in range(arguments.viewers)]
            frame_count = sum(
                pool.map(lambda one: simulate_viewer(one, stored.id, until_s), clients)
            )
            time.sleep(max(until_s - time.monotonic(), 0))
            after = link.status()
    for part, names in (
        ("capture", ("frames", "frames_recorded", "frames_dropped")),
        ("live", ("frames_analysed", "frames_skipped", "frames_within_100_ms")),
    ):
        for name in names:
            print(name, getattr(getattr(after, part), name) - getattr(getattr(before, part), name))
    each = frame_count / max(arguments.viewers, 1) / arguments.seconds
    print(f"{after.capture.mode}; each viewer saw {each:.1f} frames per second")


if __name__ == "__main__":
    main()
