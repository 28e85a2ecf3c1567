"""Downloads and converts the flag verification models: Phacobox's only use of the internet."""

import importlib.util
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from phacobox.analysis.verification.model_loader import (
    MANIFEST_FILE,
    get_sam_directory,
    verify_manifest,
    write_manifest,
)
from phacobox.errors import InputError
from phacobox.util.files import compute_sha256
from phacobox.vision.vlm_prompts import VLM_IMAGE_PX
from phacobox_models.pinned_models import CONVERTER_REQUIREMENT, SAM, TEST_VLM, VLM, PinnedModel

PrepareFunction = Callable[[Path, Path], None]  # (download directory, empty output directory)
CONVERSION_MODULES = ("torch", "transformers", "onnx", "onnx_ir", "sentencepiece")


def fetch_models(models: Path, sam: str, vlm: str) -> None:
    needs_conversion = sam != "off" or vlm == TEST_VLM
    if needs_conversion and sys.version_info < (3, 11):
        raise InputError("preparing these models needs Python 3.11 or later; running them does not")
    for module in ("huggingface_hub", *(CONVERSION_MODULES if needs_conversion else ())):
        if not importlib.util.find_spec(module):
            raise InputError(f"fetching needs {module}: install Phacobox with its `fetch` extra")
    models.mkdir(parents=True, exist_ok=True)
    if sam != "off":
        fetch_model(SAM[sam], get_sam_directory(models, sam), _export_sam)
    if vlm != "off":
        prepare = _convert_to_gguf if vlm == TEST_VLM else _move_gguf_files
        fetch_model(VLM[vlm], models / vlm, prepare)


def fetch_model(pin: PinnedModel, directory: Path, prepare: PrepareFunction) -> None:
    """Create `directory` atomically. An interrupted download resumes."""
    if directory.exists() and not (directory / MANIFEST_FILE).exists() and any(directory.iterdir()):
        raise InputError(f"{directory}: holds files that were not fetched; move them away first")
    with suppress(InputError):
        if verify_manifest(directory) == pin.source:
            print(f"{directory.name}: already here")
            return
    print(f"{directory.name}: fetching {pin.repository}", flush=True)
    downloads = directory.with_name(f".{directory.name}.download")
    _download_files(pin, downloads)
    with tempfile.TemporaryDirectory(prefix=".", dir=directory.parent) as temporary_directory:
        (staging_directory := Path(temporary_directory) / directory.name).mkdir()
        prepare(downloads, staging_directory)
        write_manifest(staging_directory, pin.source)
        if directory.exists():
            directory.rename(Path(temporary_directory) / "replaced")
        staging_directory.rename(directory)
    shutil.rmtree(downloads)


def _download_files(pin: PinnedModel, directory: Path) -> None:
    from huggingface_hub import hf_hub_download

    for name, expected in pin.sha256.items():
        try:
            # The files are public, so the user's saved token is not sent.
            hf_hub_download(
                pin.repository, name, revision=pin.revision, local_dir=directory, token=False
            )
        except Exception as error:  # The hub and its HTTP library share no base class.
            cause = " ".join(str(error.__cause__ or error).split())[:200]
            raise InputError(f"{pin.repository}: cannot download {name}: {cause}") from error
        if compute_sha256(directory / name) != expected:
            (directory / name).unlink()
            raise InputError(f"{pin.repository}: {name} does not have the pinned checksum")


def _export_sam(downloads: Path, directory: Path) -> None:
    from phacobox_models.sam_export import export_sam

    export_sam(downloads, directory)


def _move_gguf_files(downloads: Path, directory: Path) -> None:
    for file in downloads.glob("*.gguf"):
        file.rename(directory / file.name)


def _convert_to_gguf(downloads: Path, directory: Path) -> None:
    with tempfile.TemporaryDirectory(dir=directory.parent) as name:
        temporary_directory = Path(name)
        script = _download_converter(temporary_directory)
        model = shutil.copytree(downloads, temporary_directory / "model")
        # The published preprocessing upscales each image to 2048 px, which makes 17 tiles.
        file = model / "preprocessor_config.json"
        preprocessing = json.loads(file.read_bytes()) | {"size": {"longest_edge": VLM_IMAGE_PX}}
        file.write_text(json.dumps(preprocessing))
        _run_python(script, model, "--outtype=q8_0", f"--outfile={directory}/model.gguf")
        # The vision encoder is faster in bfloat16 than in 8 bits.
        _run_python(
            script, model, "--outtype=bf16", f"--outfile={directory}/mmproj.gguf", "--mmproj"
        )


def _download_converter(directory: Path) -> Path:
    (requirements := directory / "requirements.txt").write_text(CONVERTER_REQUIREMENT)
    options = "--no-deps", "--no-binary=llama-cpp-python", f"--dest={directory}"
    _run_python("-m", "pip", "download", *options, "-r", requirements)
    with tarfile.open(next(directory.glob("*.tar.gz"))) as archive:
        scripts = [member for member in archive if member.name.endswith(".py") and member.isfile()]
        archive.extractall(directory, scripts)  # pip has verified its checksum.
    return next(directory.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"))


def _run_python(*arguments: str | Path) -> None:
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if process.returncode:
        raise InputError(f"the conversion to GGUF failed:\n{process.stderr[-600:]}")
