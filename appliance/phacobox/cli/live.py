"""`phacobox live`: prints a running service's status, or sends it a command."""

import argparse

from phacobox.service.ipc.messages import Status
from phacobox.service.link import Link


def run(arguments: argparse.Namespace) -> None:
    link = Link(arguments.data)
    if arguments.action:
        link.command(arguments.action)
    status = link.status()
    print(status.model_dump_json(indent=1) if arguments.json else _format_status(status))


def _format_status(status: Status) -> str:
    capture, live, hours = status.capture, status.live, status.storage.hours_left
    case = live.case_id and f"{live.case_id}, {live.case_s:.0f} s, {live.step or 'between steps'}"
    lines = {
        "Signal": capture.summary,
        "Recording": f"yes, with {capture.encoder}" if capture.recording else "no",
        "Case": case or "none",
        "Disk": "not measured yet" if hours is None else f"free space for {hours:.0f} hours",
        "Queue": f"{status.storage.queued} to analyse",
    }
    rows = [f"{name:10} {text}" for name, text in lines.items()]
    return "\n".join([*rows, *map(str, status.problems)])
