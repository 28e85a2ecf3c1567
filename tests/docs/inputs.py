"""The small simulated files that the manual's examples name."""

import shutil
from contextlib import contextmanager

import cv2
from tests.cli.test_train import write_labelled_directory
from tools.site.web_client import run_server

from phacobox.admin import certificates
from phacobox.admin.accounts import AccountStore, add_token
from phacobox.cases.importer import import_recording
from phacobox.cases.job_handlers import JobRunner
from phacobox.cli import main
from phacobox.config.schema import Config
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.simulator.video import write_simulation
from phacobox.storage.store import Store

IOLMASTER = "Pat_ID;Eye_Side;AL;LT\n007;OD;23,5;4,7\n"
CASIA = "ID,eye,Lens Eq. Depth,Decent.,Decent. Axis,tilt,tilt_axis\n007,R,4.3,0.2,180,5,193\n"


def write_test_video(file, seed=0):
    file.parent.mkdir(parents=True, exist_ok=True)
    write_simulation(file, Scenario(seed, duration_s=6), EyeRenderer(seed, (320, 180)), fps=4)
    return file


def write_inputs(directory, scratch_directory):
    """Returns the shell variables that the examples use."""
    for seed, name in enumerate(("case.mp4", "part1.mp4", "part2.mp4", "recordings/2021/a.mp4")):
        write_test_video(directory / name, seed)
    (directory / "pictures").mkdir()
    cv2.imwrite(
        str(directory / "pictures/eye.png"),
        EyeRenderer().render(Scenario().get_scene(9)).rgb[..., ::-1],
    )
    write_labelled_directory(directory / "labels", surgeries=1)
    (directory / "passphrase.txt").write_text("a few unrelated words\n")
    (directory / "iolmaster.csv").write_text(IOLMASTER)
    (directory / "casia.csv").write_text(CASIA)

    store = Store(directory / "unit")
    case, footage = (
        import_recording(store, [write_test_video(scratch_directory / f"{n}.mp4", n)])
        for n in (8, 9)
    )
    for case_id in (case, footage):
        JobRunner(store, Config()).run_pending_jobs(case_id)
    with store.edit_case(footage) as stored:
        stored.kind = "footage"

    other = Store(scratch_directory / "other")
    certificates.create_self_signed_certificate(other, "theatre-1")
    (directory / "certificates").mkdir()
    for name in ("theatre-1.crt", "theatre-1.key"):
        shutil.copy(certificates.get_certificate_file(other), directory / "certificates" / name)
    return {"ID": case, "FOOTAGE": footage}


@contextmanager
def provide_page_inputs(page, directory):
    """What one page alone takes as given. Yields more shell variables."""
    if page.stem == "complications":
        for day in ("monday", "tuesday"):
            assert not main(
                ["analyze", f"{directory}/case.mp4", "--out", f"{directory}/results/{day}"]
            )
    if page.stem == "api":
        with AccountStore(Store(directory / "unit")).edit_accounts() as roster:
            token = add_token(roster.add_account("Teacher", "teacher"), "manual", "cases")
        with run_server(directory / "unit") as address:
            yield {"TOKEN": token, "SITE": address, "no_proxy": "*"}
    else:
        yield {}
