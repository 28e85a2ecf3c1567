"""Writes a data directory, a backup and a batch, which every later version must open.

python -m tools.site.compatibility_fixture tests/storage/released_formats/VERSION.tar.xz

Add one when a stored format changes, and never replace one. It has every stored format except
a TLS key and a model's weights. Its video is simulated, and its passwords are public.
"""

import argparse
import io
import os
import re
import tarfile
import tempfile
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import av
import numpy as np
from flask.testing import FlaskClient

from phacobox.admin.accounts import ROLES, AccountStore, hash_password
from phacobox.admin.model_registry import ModelRegistry
from phacobox.admin.rubrics import list_rubrics
from phacobox.backup.create import create_backup
from phacobox.cases.importer import import_recording
from phacobox.cases.job_handlers import JobRunner
from phacobox.config.loader import load_config, save_config
from phacobox.iol import PUBLISHED_MODEL
from phacobox.iol.model_file import serialise_model
from phacobox.labelling.frame_store import IMPORTED, FrameStore
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import SimulatedScene
from phacobox.simulator.signs import MaskedEye, SignSpec, draw_sign
from phacobox.storage.case import BufferSpan, Case, CaseAlert
from phacobox.storage.retention_clock import CLOCK_FILE, RetentionClock
from phacobox.storage.segment_buffer import OBSERVATIONS_SUFFIX, SEGMENT_SUFFIX, format_segment_name
from phacobox.storage.store import Store
from phacobox.surgery.complications.kinds import PROLAPSE
from phacobox.surgery.observations import Observations, slice_observations
from phacobox.surgery.result_schema import OBSERVATIONS_FILE
from phacobox.video.mpegts import mux_segment
from phacobox.video.reader import SIMULATED_TAG
from phacobox.video.writer import open_video_writer
from phacobox.web.app import create_app
from tools.site.web_client import run_phacobox

PASSWORD = "kept for the tests"  # For every account and the backup.
SIZE, FPS, RUN = (320, 180), 5, "0" * 12
BIOMETRY = {
    "eye": "OD", "al_mm": 23.5, "lt_mm": 4.6, "leq_mm": 4.3, "decentration_mm": 0.2,
    "decentration_axis_deg": 180, "tilt_deg": 5, "tilt_axis_deg": 193, "w2w_mm": 12,
}  # fmt: skip


def create_fixture(root: Path) -> None:
    (root / "archive").mkdir()
    _write_video(root / "archive" / "case.mp4", 8)
    _write_video(short := root / "short.mp4", 1)
    (root / "details.csv").write_text("file,surgeon,date,patient\ncase,Trainee,2026-03-02,SIM-1\n")
    options = "--out", root / "results", "--details", root / "details.csv", "--into", root / "unit"
    run_phacobox("batch", root / "archive", *options, "--sam=off", "--vlm=off")
    store = Store(root / "unit")
    case_id = store.list_cases()[0]["id"]
    JobRunner(store, load_config(store.data_directory).config).run_pending_jobs(case_id)
    with store.edit_case(case_id) as case:
        case.alerts, case.doubtful_end = (
            [CaseAlert(kind="near_iris", time_s=6)],
            "The eye was in view.",
        )
    token = _submit_forms(store, case_id)
    (root / "token").write_text(token)
    _add_unfinished(store, case_id, short)
    RetentionClock(elapsed_s=86400).save(store.data_directory / CLOCK_FILE)
    # Encrypted copies do not compress, so the backup is of a unit with one small case.
    small = Store(root / "small")
    import_recording(small, [short], started_at=datetime(2026, 1, 5, 12, tzinfo=timezone.utc))
    save_config(small.data_directory, {"site": {"name": "Theatre 1"}})
    create_backup(small, root / "backup", PASSWORD)


def _write_video(file: Path, duration_s: int) -> None:
    eye = MaskedEye.from_rendered(EyeRenderer(0, SIZE).render(SimulatedScene(np.zeros(2), 0.0, ())))
    drawn = draw_sign(eye, SignSpec(PROLAPSE, 0.8, 1.0), np.random.default_rng(0))
    assert drawn is not None
    with open_video_writer(file, SIZE, SIMULATED_TAG) as write:
        for time_s in np.arange(duration_s * FPS) / FPS:
            rgb = drawn if 2 <= time_s < 5 else eye.rgb
            write(np.roll(rgb, round(6 * np.sin(time_s)), axis=1), time_s)


def _submit_forms(store: Store, case_id: str) -> str:
    """Add annotations and settings through the web forms. Return the teacher's API token."""
    with AccountStore(store).edit_accounts() as account_list:
        for role in ROLES:
            account_list.add_account(role.capitalize(), role).password = hash_password(PASSWORD)
    app = create_app(store.data_directory)
    app.config["WTF_CSRF_ENABLED"] = False
    client: FlaskClient = app.test_client()

    def post_form(url: str, **form: Any) -> None:
        if (response := client.post(url, data=form)).status_code != 303:
            raise RuntimeError(f"{url}: {response.text}")

    def make_upload(text: str) -> tuple[io.BytesIO, str]:
        return io.BytesIO(text.encode()), "upload"

    case = f"/cases/{case_id}"
    post_form("/login", username="Teacher", password=PASSWORD)
    post_form("/settings/users", name="Fellow", role="trainee")
    post_form("/settings/storage", rule="by_age", video_days=400, footage_days=9)
    post_form("/settings/site", name="Theatre 2", idle_minutes=20)
    post_form("/settings/input/regions", left=0, top=0, width=30, height=10)
    post_form("/settings/models/server", address="http://127.0.0.1:9/v1", model="unapproved")
    rubric = make_upload("item,step,guide\nFlow,,Smooth\nSculpting,phaco,\n")
    post_form("/settings/rubric", rubric=rubric, name="Local", lowest_score=0, highest_score=3)
    post_form(
        "/settings/lens-model",
        model=make_upload(serialise_model(PUBLISHED_MODEL).replace(PUBLISHED_MODEL.name, "Own")),
    )
    post_form(f"{case}/details", surgeon="Trainee", patient="SIM-1", eye="OD", example="yes")
    post_form(f"{case}/steps", step=["wounds", "phaco"], start=["0", "2"], end=["1.5", "7"])
    post_form(f"{case}/operators", wounds="Teacher")
    post_form(f"{case}/biometry", **BIOMETRY)
    post_form(f"{case}/star", starred="yes")
    post_form(f"{case}/comments", comment="Steady here, 5 µm", at="3")
    post_form(f"{case}/rating", rubric=list_rubrics(store)[0].version, score_0=3, score_1=2)
    post_form(f"{case}/flags", kind=PROLAPSE, verdict="confirmed", start="3.5")
    for at_s in (1, 6):
        post_form(f"{case}/label", at=at_s)
    frames = FrameStore(store)
    first = frames.list_frames()[0]
    frames.save_masks(first, first.label.masks, "Teacher")
    imported = first.label.model_copy(update={"state": "done", "surgery": "elsewhere"})
    frames.add_frame(IMPORTED, imported, first.image_path.read_bytes())
    ModelRegistry(store).record_change(store.site_directory / "models" / "Removed", None, False)
    post_form("/account/tokens", label="Research", scope="cases")
    return str(re.findall(r"phacobox_[\w-]{43}", client.get("/account").text)[0])


def _add_unfinished(store: Store, case_id: str, short: Path) -> None:
    """Add a queued upload, a deleted case, and segments buffered at a power failure."""
    store.delete_case(import_recording(store, [short]))
    import_recording(store, [short])
    with av.open(str(short)) as source:
        in_band = av.BitStreamFilterContext("h264_mp4toannexb", source.streams.video[0])
        packets = [
            x for packet in source.demux(video=0) if packet.size for x in in_band.filter(packet)
        ]
        segment = mux_segment(packets, SIZE)
    tape = store.segment_buffer.begin_run(RUN)
    (tape / format_segment_name(0, 1, FPS, SIZE, SEGMENT_SUFFIX)).write_bytes(segment)
    observations = Observations.load(store.get_case_directory(case_id).path / OBSERVATIONS_FILE)
    slice_observations(observations, 0, 1).save(
        tape / format_segment_name(0, 1, FPS, SIZE, OBSERVATIONS_SUFFIX)
    )
    span = BufferSpan(run=RUN, start_s=0, end_s=1)
    store.add_case(Case(span=span, simulated=True, todo=["gather", "video", "erase"]))


def _strip_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return None if Path(entry.name).name == "copies" else entry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file
    os.environ["TZ"] = "UTC"
    with tempfile.TemporaryDirectory() as temporary_directory:
        create_fixture(root := Path(temporary_directory))
        with tarfile.open(file, "x:xz") as archive:
            for name in ("unit", "token", "backup", "archive", "results"):
                archive.add(root / name, name, filter=_strip_owner)


if __name__ == "__main__":
    main()
