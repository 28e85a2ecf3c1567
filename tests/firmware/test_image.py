import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]
TOOLS = ("mmdebstrap", "qemu-system-x86_64", "swtpm", "mcopy")


def test_every_script_parses_and_none_holds_a_key():
    files = [f for top in ("deploy", "firmware") for f in (PROJECT / top).rglob("*") if f.is_file()]
    scripts = [file for file in files if file.read_bytes().startswith(b"#!/") and not file.suffix]
    assert len(scripts) > 10
    for script in scripts:
        assert os.access(script, os.X_OK), script
        subprocess.run(["bash", "-n", script], check=True)
    assert not [file for file in files if b"-----BEGIN" in file.read_bytes()]


@pytest.mark.slow
@pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, TOOLS)), reason=f"needs root and {TOOLS}"
)
def test_qemu_scenarios(tmp_path):
    command = [sys.executable, "-m", "tools.qemu", tmp_path]
    assert subprocess.run(command, cwd=PROJECT).returncode == 0
