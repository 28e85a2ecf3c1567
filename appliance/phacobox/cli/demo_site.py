"""`phacobox demo --site`: serves six simulated cases and a simulated live input."""

import secrets
import socket
import threading
import time
import webbrowser
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from phacobox.admin.accounts import ROLES, AccountStore, hash_password
from phacobox.admin.rubrics import OSACSS
from phacobox.cases.importer import import_recording
from phacobox.cases.job_handlers import JobRunner
from phacobox.cli import main
from phacobox.config.loader import load_config, save_config
from phacobox.constants import LIMBUS, PUPIL
from phacobox.errors import InputError
from phacobox.simulator.renderer import BACKGROUND_LABEL, EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.simulator.signs import MaskedEye, SignSpec, draw_sign
from phacobox.simulator.video import render_frames
from phacobox.storage.annotations import CaseAnnotations, CaseRating, ItemScore
from phacobox.storage.store import Store
from phacobox.surgery.complications.kinds import PROLAPSE
from phacobox.video.reader import SIMULATED_TAG
from phacobox.video.writer import open_video_writer

HOST = "127.0.0.1"
FPS = 20  # The minimum at which smoothness is measured.
PROLAPSE_S = (21.0, 27.0)


class DemoCase(NamedTuple):
    surgeon: str
    days_ago: int
    duration_s: float
    unsteadiness: float
    score: int  # The teacher's score on every item; 0 for no rating.
    prolapse: bool = False


DEMO_CASES = (
    DemoCase("Teacher", 21, 28, 0.8, 0),
    DemoCase("Trainee", 21, 52, 2.4, 2),
    DemoCase("Trainee", 14, 47, 2.0, 2),
    DemoCase("Trainee", 14, 42, 1.8, 3),
    DemoCase("Trainee", 7, 39, 1.4, 4),
    DemoCase("Trainee", 1, 36, 1.2, 4, prolapse=True),
)


def reserve_port(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"--port {port}: cannot listen on {HOST}: {error}") from error


def serve_demo_site(data_directory: Path, live_video: Path, port: int, browse: bool) -> int:
    settings = {"site": {"name": "Phacobox demo"}, "retention": {"rule": "keep_all"}}
    save_config(data_directory, settings)
    password, url = add_accounts(Store(data_directory)), f"http://{HOST}:{port}"
    names = "Teacher, Trainee or Engineer"
    print(f"Open {url} and sign in as {names}, with the password {password}", flush=True)
    if browse:
        threading.Thread(target=_open_browser, args=(url, port), daemon=True).start()
    options = "--data", data_directory, "--source", live_video, "--listen", f"{HOST}:{port}"
    return main(["serve", *map(str, options)])


def add_cases(data_directory: Path) -> None:
    """Add those of DEMO_CASES that an earlier run has not stored."""
    store = Store(data_directory)
    jobs = JobRunner(store, load_config(store.data_directory).config)
    stored = {row["patient"] for row in store.list_cases()}
    for number, demo_case in enumerate(DEMO_CASES, start=1):
        annotations = _make_annotations(number, demo_case)
        if annotations.patient in stored:
            continue
        print(f"Rendering and analysing case {number} of {len(DEMO_CASES)}", flush=True)
        day = datetime.now() - timedelta(days=demo_case.days_ago)
        started_at = day.replace(hour=8 + number % 8, minute=number * 13 % 60)
        with store.create_staging_directory() as staging_directory:
            _write_video(staging_directory / "case.mp4", number, demo_case)
            parts = [staging_directory / "case.mp4"]
            case_id = import_recording(store, parts, annotations, started_at=started_at, move=True)
        jobs.run_pending_jobs(case_id)


def add_accounts(store: Store) -> str:
    """Create one account per role, and return their new random password."""
    password = "-".join(secrets.token_hex(2) for _ in range(4))
    with AccountStore(store).edit_accounts() as account_list:
        for role in ROLES:
            name = role.capitalize()
            account = account_list.find_account(name) or account_list.add_account(name, role)
            account.password = hash_password(password)
    return password


def _make_annotations(number: int, demo_case: DemoCase) -> CaseAnnotations:
    annotations = CaseAnnotations(surgeon=demo_case.surgeon, patient=f"SIM-{number:03}")
    annotations.eye = "OD" if number % 2 else "OS"
    annotations.example = demo_case.surgeon == "Teacher"
    if demo_case.score:
        scores = [ItemScore(item=i.title, step=i.step, score=demo_case.score) for i in OSACSS.items]
        scale = OSACSS.model_dump(include={"lowest", "highest"})
        annotations.ratings = [CaseRating(by="Teacher", rubric=OSACSS.name, scores=scores, **scale)]
    return annotations


def _write_video(file: Path, seed: int, demo_case: DemoCase) -> None:
    scenario = Scenario(seed, demo_case.duration_s, demo_case.unsteadiness)
    renderer = EyeRenderer(seed)
    with open_video_writer(file, renderer.size, SIMULATED_TAG) as write:
        for time_s, frame in render_frames(scenario, renderer, FPS):
            drawn, labels = None, frame.labels
            if demo_case.prolapse and PROLAPSE_S[0] <= time_s < PROLAPSE_S[1]:
                tools = (labels > LIMBUS) & (labels != BACKGROUND_LABEL)
                eye = MaskedEye(frame.rgb, labels == PUPIL, labels <= LIMBUS, tools)
                drawn = draw_sign(eye, SignSpec(PROLAPSE, 0.8, 1.0), np.random.default_rng(seed))
            write(frame.rgb if drawn is None else drawn, time_s)


def _open_browser(url: str, port: int) -> None:
    for _ in range(120):
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                webbrowser.open(url)
                return
        time.sleep(0.5)
