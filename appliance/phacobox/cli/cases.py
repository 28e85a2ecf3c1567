"""`phacobox cases`: lists stored cases. Safe while the service runs."""

import argparse
import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from phacobox.errors import InputError
from phacobox.storage.case import VIDEO_FILE
from phacobox.storage.index import Row
from phacobox.storage.store import Store
from phacobox.util.privileges import switch_to_owner


def run(arguments: argparse.Namespace) -> None:
    switch_to_owner(arguments.data)
    cases = []
    if not arguments.data.is_dir() or any(arguments.data.iterdir()):  # Empty: never served.
        store = Store(arguments.data, create=False)
        for row in store.list_cases("footage" if arguments.footage else "case"):
            with suppress(InputError, FileNotFoundError):  # deleted since the query
                case = _describe_case(store, row)
                if case["duration_s"] or not row["run"]:  # otherwise nothing is buffered yet
                    cases.append(case)
    if arguments.json:
        print(json.dumps(cases, indent=1))
        return
    print(f"{'ID':12}  {'STARTED':16}  {'LENGTH':>7}  {'STATE':9}  NOTES")
    for case in cases:
        started = case["started_at"] and datetime.fromisoformat(case["started_at"]).astimezone()
        date = f"{started:%Y-%m-%d %H:%M}" if started else "unknown"
        length = "{}:{:02}".format(*divmod(round(case["duration_s"]), 60))
        no_video = not case["recording"] and case["state"] != "analysing"
        notes = {"uncertain boundary": case["doubtful"], "no video": no_video}
        note_text = ", ".join(note for note, applies in notes.items() if applies)
        print(f"{case['id']}  {date:16}  {length:>7}  {case['state']:9}  {note_text}".rstrip())


def _describe_case(store: Store, row: Row) -> Row:
    directory, duration_s = f"{store.cases_directory}/{row['id']}", row["duration_s"]
    recording: Path | str | None = None if row["video_removed"] else f"{directory}/{VIDEO_FILE}"
    if row["busy"]:
        case = store.get_case_directory(row["id"]).load_case()
        if case.span and (case.is_running or "gather" in case.todo):
            duration_s = store.segment_buffer.get_duration_s(case.span)
        recording = store.find_recording(case.id)
    return {
        "id": row["id"],
        "duration_s": round(duration_s, 3),
        "recording": recording and str(recording),
        "started_at": row["started_at"],
        "state": row["state"],
        "doubtful": bool(row["doubtful"]),
        "folder": directory,
        "report": f"{directory}/report.html" if row["has_report"] else None,
    }
