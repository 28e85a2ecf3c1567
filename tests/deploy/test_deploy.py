import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from phacobox.box.provisioning.schema import ProvisioningPlan
from phacobox.box.provisioning.system_files import write_system_files

DEPLOY = Path(__file__).parents[2] / "deploy"
TOOLS = ("mmdebstrap", "systemd-nspawn")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("loosened", [False, True], ids=["as shipped", "with a GPU and a server"])
def test_the_service_scores_2_5_or_better(tmp_path, loosened):
    text = (DEPLOY / "system/phacobox.service").read_text()
    if loosened:
        write_system_files(ProvisioningPlan(vlm_server="10.0.0.9"), "", tmp_path)
        text += next(tmp_path.rglob("vlm.conf")).read_text()
        text += (DEPLOY / "system/nvidia.conf").read_text()
    (tmp_path / "phacobox.service").write_text(text)
    command = "systemd-analyze security --offline=true --threshold=25 ./phacobox.service"
    process = subprocess.run(command.split(), cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_sbom_lists_gpl_libraries_inside_a_bsd_wheel(tmp_path):
    for abi in ("cp310", "abi3"):
        with zipfile.ZipFile(tmp_path / f"av-1.0-cp311-{abi}-linux_x86_64.whl", "w") as wheel:
            metadata = "Name: av\nVersion: 1.0\nLicense-Expression: BSD-3-Clause\n"
            wheel.writestr("av-1.0.dist-info/METADATA", metadata)
            wheel.writestr("av.libs/libx264-0a1b.so.165", "")
            wheel.writestr("av.libs/libavcodec-0a1b.so.62", "")
    (tmp_path / "pins").write_text("av==1.0\n")
    options = "--release 1 --python 3.12 --wheels . --pins pins --models ."
    command = [sys.executable, DEPLOY / "sbom.py", *options.split()]
    [av] = json.loads(subprocess.check_output(command, cwd=tmp_path))["components"]
    licences = {c["name"]: c["licenses"][0]["license"]["name"] for c in [av, *av["components"]]}
    assert licences == {
        "av": "BSD-3-Clause",
        "libavcodec": "GPL-3.0-or-later",
        "libx264": "GPL-2.0-or-later",
    }


@pytest.mark.parametrize("options", [["--arch", "mips"], ["--models", "absent"], ["--wheel"]])
def test_the_build_refuses_bad_options(options):
    process = subprocess.run([DEPLOY / "build", *options], capture_output=True, text=True)
    assert process.returncode == 2
    assert options[-1] in process.stderr


@pytest.mark.slow
@pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, TOOLS)), reason=f"needs root and {TOOLS}"
)
def test_the_installer_in_a_clean_system(tmp_path):
    subprocess.run([DEPLOY.parent / "firmware/make-keys", keys := tmp_path / "keys"], check=True)
    options = "--keys", keys, "--python", "3.11", "--cache", tmp_path, "--out", tmp_path
    subprocess.run([DEPLOY / "build", *options], check=True)
    [installer] = tmp_path.glob("*.run")
    command = [DEPLOY.parent / "tools/try-installer", installer, tmp_path / "root"]
    assert subprocess.run(command, stdin=subprocess.DEVNULL).returncode == 0
