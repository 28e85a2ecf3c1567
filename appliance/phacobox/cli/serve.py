"""`phacobox serve`: runs the service."""

import argparse
from pathlib import Path

from phacobox.capture.devices import get_stable_path
from phacobox.capture.sources import is_device
from phacobox.cli.arguments.appliance import DEFAULT_ADDRESS
from phacobox.errors import InputError
from phacobox.service.process import WorkerConfig
from phacobox.service.supervisor import run_service
from phacobox.util.ids import generate_id
from phacobox.video.reader import VideoReader


def run(arguments: argparse.Namespace) -> None:
    address = parse_address(arguments.listen or DEFAULT_ADDRESS)
    source, speed = arguments.source, arguments.speed
    if not 0.1 <= speed <= 100:
        raise InputError(f"--speed {speed:g}: it must be from 0.1 to 100")
    if source and not is_device(source):
        VideoReader([Path(source)])  # Raises InputError if it is not a video.
    elif source:
        source = str(get_stable_path(Path(source)))
    data_directory = arguments.data
    if data_directory.exists() and not data_directory.is_dir():
        raise InputError(f"{data_directory}: not a directory")
    config = WorkerConfig(data_directory, generate_id(), source, speed, address)
    run_service(config, must_listen=bool(arguments.listen))


def parse_address(text: str) -> tuple[str, int] | None:
    if text == "none":
        return None
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        raise InputError(f"--listen {text}: expected a host and a port, as in {DEFAULT_ADDRESS}")
    return host.strip("[]") or "127.0.0.1", int(port)
