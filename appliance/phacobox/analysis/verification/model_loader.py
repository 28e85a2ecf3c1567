"""Opens SAM 2 and the VLM, and verifies the checksums of their files."""

import json
from pathlib import Path

from phacobox.config.verification import VerificationSettings
from phacobox.errors import InputError
from phacobox.util.files import compute_sha256
from phacobox.util.formats import FORMAT_VERSION, check_format_version
from phacobox.vision.sam import SamModel
from phacobox.vision.vlm_client import VlmClient, VlmError

MANIFEST_FILE = "manifest.json"


def write_manifest(directory: Path, source: str) -> None:
    files = {file.name: compute_sha256(file) for file in sorted(directory.iterdir())}
    manifest = {"format": FORMAT_VERSION, "source": source, "sha256": files}
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1) + "\n")


def verify_manifest(directory: Path) -> str:
    """Verify the checksum of every file in `directory`, and return the model's source."""
    file = directory / MANIFEST_FILE
    try:
        manifest = json.loads(file.read_bytes())
        check_format_version(manifest["format"], file)
        source, files = str(manifest["source"]), dict(manifest["sha256"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file}: missing or damaged; fetch this model again") from error
    for name, expected in files.items():
        if not (directory / name).is_file() or compute_sha256(directory / name) != expected:
            raise InputError(f"{directory / name}: missing or changed since it was fetched")
    return source


def get_sam_directory(models: Path, size: str) -> Path:
    return models / f"sam2.1-{size}"


def open_sam(settings: VerificationSettings) -> SamModel | None:
    """Return None if SAM 2 is off or not installed."""
    directory = get_sam_directory(settings.models, settings.sam)
    is_installed = settings.sam != "off" and directory.is_dir()
    return SamModel(directory, settings.threads) if is_installed else None


def open_vlm(settings: VerificationSettings) -> VlmClient | None:
    """Return None if the VLM is off or not installed."""
    if settings.vlm == "off":
        return None
    if settings.vlm_url:
        return VlmClient.from_server(
            settings.vlm_url, settings.vlm_model, settings.vlm_api_key, settings.vlm_timeout_s
        )
    names = sorted({file.parent.name for file in settings.models.glob("[!.]*/*.gguf")})
    if settings.vlm and settings.vlm not in names:
        raise VlmError("that the settings name is not in the models directory")
    if len(names) > 1 and not settings.vlm:
        raise VlmError(f"must be named in the settings, as there are several: {', '.join(names)}")
    if not names:
        return None
    directory = settings.models / (settings.vlm or names[0])
    return VlmClient.from_files(directory, settings.threads, settings.vlm_timeout_s)
