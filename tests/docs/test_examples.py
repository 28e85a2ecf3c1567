"""Runs the manual's examples. docs/development.md explains the marks on their fences."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tests.docs.inputs import provide_page_inputs, write_inputs
from tests.docs.manual import FILE_KINDS, PAGES, PROJECT, list_code_blocks
from tests.flag_fixtures import fetch_real_models

# Commands that no test can run.
BY_HAND = {
    "system-image.md": ["sudo dd "],
    "installer.md": ["deploy/build --keys KEYS --arch aarch64 ", "CMAKE_ARGS=-DGGML_CUDA=on "],
    "setup.md": ["mount "],
}
# A service goes into the background, on a free port. Training is cut to a few steps.
PRELUDE = r"""
set -euo pipefail
phacobox() {
  case $1 in
    serve)
      "$PHACOBOX" "$@" --listen 127.0.0.1:0 &
      trap "kill $! && wait $!" EXIT
      until "$PHACOBOX" live --data unit &>/dev/null; do kill -0 $! && sleep 2 || exit; done ;;
    train) "$PHACOBOX" "$@" --steps 3 ;;
    *) "$PHACOBOX" "$@" ;;
  esac
}
set -x
"""


def parametrize_pages(mark):
    runs = [
        x
        for x in PAGES
        if any(b[:2] in (("sh", mark), ("python", mark)) for b in list_code_blocks(x))
    ]
    return pytest.mark.parametrize("page", runs, ids=lambda page: page.name)


def build_script(page, marks):
    def command(block):
        if block.language == "sh" and block.mark in marks:
            return block.text
        if block.language == "python" and block.mark in marks:
            return f"python - <<'END_OF_BLOCK'\n{block.text}END_OF_BLOCK\n"
        if block.language in FILE_KINDS and block.mark:
            return f"cat >{block.mark} <<'END_OF_BLOCK'\n{block.text}END_OF_BLOCK\n"
        return ""

    return "".join(map(command, list_code_blocks(page)))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    return directory, write_inputs(directory, tmp_path_factory.mktemp("spare"))


@pytest.fixture
def follow(inputs, tmp_path):
    def follow(page, *marks):
        shutil.copytree(inputs[0], tmp_path, dirs_exist_ok=True)
        script, programs = build_script(page, marks), Path(sys.executable).parent
        own = {
            "PHACOBOX": str(programs / "phacobox"),
            "PATH": f"{programs}:{os.environ['PATH']}",
            "PHACOBOX_MODELS": str(tmp_path / "none"),
        }
        with provide_page_inputs(page, tmp_path) as more:
            environment = os.environ | own | inputs[1] | more
            command = ["bash", "-c", PRELUDE + script]
            subprocess.run(
                command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, check=True
            )
        for written in re.findall(r"--(?:out|report) (\S+)", script):
            assert (tmp_path / written).exists()

    return follow


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_code_block_is_tested_or_marked(page):
    by_hand = []
    for block in list_code_blocks(page):
        if block.language in FILE_KINDS or block[:2] in (("python", ""), ("python", "excerpt")):
            continue
        assert block.language == "sh", f"give this block a language: {block.text}"
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
        if block.mark == "tested-by":
            file, name = block.detail.split("::")
            assert f"def {name}(" in (PROJECT / file).read_text("utf-8")
        elif block.mark == "measurement":
            assert re.search(r"tools[./]", block.text)
        elif block.mark == "by-hand":
            by_hand.append(block.text)
        else:
            assert block.mark in ("", "slow")
            assert not escapes_sandbox(block.text), block.text
    expected = BY_HAND.get(page.name, [])
    assert len(by_hand) == len(expected) and all(map(str.startswith, by_hand, expected))


def escapes_sandbox(script):
    """As root, by a path outside the test's folder, or by looking for a real capture device."""
    commands = re.sub(r"(?m)(^| )# .*", "", script)
    return re.search(r"sudo |[ =][/~]|\.\./|phacobox serve(?!.*--source (none|\S+\.mp4))", commands)


@parametrize_pages("")
def test_examples_run(page, follow):
    assert not escapes_sandbox(
        "".join(b.text for b in list_code_blocks(page) if b[:2] == ("sh", ""))
    )
    follow(page, "")


@pytest.mark.slow
@parametrize_pages("slow")
def test_slow_examples_run(page, follow, tmp_path, request):
    pytest.importorskip("torch")
    if "models fetch" in build_script(page, ["slow"]):  # so that it need not download again
        shutil.copytree(
            fetch_real_models(request.config) / "sam2.1-tiny", tmp_path / "fetched/sam2.1-tiny"
        )
    follow(page, "", "slow")
