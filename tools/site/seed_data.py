"""A data directory and a finished batch, each with any number of copies of one simulated case."""

import json
import os
import random
from datetime import datetime, timedelta, timezone
from pathlib import Path

from phacobox.admin.audit_log import AuditLog
from phacobox.batch.result_store import ResultManifest
from phacobox.cohort.loader import RECEIPT_FILE
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.simulator.video import write_simulation
from phacobox.storage.annotations import (
    ANNOTATIONS_FILE,
    CaseAnnotations,
    CaseRating,
    FlagReview,
    ItemScore,
)
from phacobox.storage.case import CASE_FILE, VIDEO_FILE, Case
from phacobox.storage.store import Store
from phacobox.surgery.result_schema import OBSERVATIONS_FILE, RESULT_FILE
from tools.site.web_client import run_phacobox

AUDIT_LINES_PER_CASE = 100


def create_analysed_case(work_directory: Path) -> tuple[Path, Path]:
    """Return the paths of the video and of its results."""
    video, results = (
        work_directory / "one" / "case.mp4",
        work_directory / "one-results" / "case.mp4",
    )
    if not (results / RECEIPT_FILE).exists():
        video.parent.mkdir(parents=True, exist_ok=True)
        write_simulation(video, Scenario(duration_s=60), EyeRenderer(), fps=10)
        run_phacobox("batch", video.parent, "--out", results.parent, "--sam=off", "--vlm=off")
    return video, results


def seed_store(store: Store, video: Path, results: Path, count: int) -> None:
    """All cases are rated and by one trainee: the worst case for that trainee's pages.

    Only the newest has video and images, so that a backup of them all fits on the disk.
    """
    rng, result = random.Random(0), json.loads((results / RESULT_FILE).read_text())
    for number in range(count):
        started_at = datetime(2024, 1, 1, tzinfo=timezone.utc) + timedelta(hours=4 * number)
        case = Case(started_at=started_at, duration_s=result["duration_s"], simulated=True)
        annotations = CaseAnnotations(surgeon="Trainee", patient=f"P-{number:05}")
        scores = [ItemScore(item="Entry", step="phaco", score=rng.randint(1, 5))]
        annotations.ratings = [
            CaseRating(by="Teacher", rubric="OSACSS", lowest=1, highest=5, scores=scores)
        ]
        if rng.random() < 0.02:
            annotations.reviews = [
                FlagReview(kind="vitreous_loss", verdict="confirmed", start_s=9, end_s=9)
            ]
        varied = [
            {k: v * rng.uniform(0.6, 1.6) if isinstance(v, float) else v for k, v in row.items()}
            for row in result["step_metrics"]
        ]
        (directory := store.cases_directory / case.id).mkdir()
        (directory / CASE_FILE).write_text(case.model_dump_json())
        (directory / ANNOTATIONS_FILE).write_text(annotations.model_dump_json())
        (directory / RESULT_FILE).write_text(
            json.dumps(result | {"step_metrics": varied}, indent=1)
        )
        if number < count - 1:
            (directory / VIDEO_FILE).touch()
    os.link(video, directory / VIDEO_FILE)
    for file in results.iterdir():
        if file.name not in (RESULT_FILE, RECEIPT_FILE):
            os.link(file, directory / file.name)
    log = AuditLog(store)
    log.record_event("Trainee", "viewed", case.id, address="192.0.2.1")
    log.file.write_bytes(log.file.read_bytes() * AUDIT_LINES_PER_CASE * count)


def seed_batch(archive: Path, out: Path, video: Path, results: Path, count: int) -> None:
    receipt = ResultManifest.load(results / RECEIPT_FILE)
    archive.mkdir()
    for number in range(count):
        os.link(video, archive / f"{number}.mp4")
        (directory := out / f"{number}.mp4").mkdir(parents=True)
        for name in (RESULT_FILE, OBSERVATIONS_FILE):
            os.link(results / name, directory / name)
        receipt.fingerprint = str(number)
        (directory / RECEIPT_FILE).write_text(receipt.model_dump_json())
