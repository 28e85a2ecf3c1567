"""The unit's segmentation models, and the history used to roll back."""

import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phacobox.config.schema import SegmentationSettings
from phacobox.errors import InputError
from phacobox.storage.json_document import JsonDocument
from phacobox.storage.store import Store
from phacobox.util.files import fsync_path
from phacobox.util.geometry import Box
from phacobox.vision.segmenter import (
    GPU_MODEL_FILE,
    MODEL_FILE,
    SHIPPED_MODEL,
    Segmenter,
    compute_input_size,
    compute_model_name,
)

CARD_FILE = "MODEL_CARD.md"
MODEL_FILES = (MODEL_FILE, GPU_MODEL_FILE, "checkpoint.safetensors", CARD_FILE)
MAX_MODELS, MAX_CARD_BYTES = 50, 100_000
NAME_PATTERN = r"[^\W_][\w .+-]{0,59}"


class ModelUnavailableError(InputError):
    pass


class ModelHistory(JsonDocument):
    earlier: list[Path | None] = []  # oldest first; None is the shipped model


@dataclass(frozen=True)
class RegisteredModel:
    directory: Path | None  # None is the shipped one
    identity: str  # as in result.json; empty if the directory no longer holds a model

    @classmethod
    def from_directory(cls, directory: Path | None) -> "RegisteredModel":
        with suppress(InputError, OSError):
            return cls(directory, compute_model_name(directory))
        return cls(directory, "")

    @property
    def title(self) -> str:
        return self.directory.name if self.directory else "The shipped model"

    def read_card(self) -> str:
        file = (self.directory or SHIPPED_MODEL) / CARD_FILE
        with suppress(OSError), file.open("rb") as stream:
            return stream.read(MAX_CARD_BYTES).decode(errors="replace")
        return ""


class ModelRegistry:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.directory = store.site_directory / "models"
        self._history_file = store.site_directory / "model-history.json"

    def list_models(self, active: Path | None) -> list[RegisteredModel]:
        """Include `active`, even if it is configured outside the registry."""
        added = sorted(file.parent for file in self.directory.glob(f"[!.]*/{MODEL_FILE}"))
        return list(map(RegisteredModel.from_directory, dict.fromkeys([None, *added, active])))

    def add_model(
        self, name: str, files: Mapping[str, Path], backend: str | None
    ) -> RegisteredModel:
        """Move `files`, keyed by their names in a model directory, into the registry."""
        if not re.fullmatch(NAME_PATTERN, name):
            raise InputError("a model’s name is up to 60 letters, digits, spaces, dots and dashes")
        if MODEL_FILE not in files:
            raise InputError(f"choose the files in the model’s folder; {MODEL_FILE} is missing")
        if (self.directory / name).exists():
            raise InputError(f"there is a model called {name} already")
        if len(known := self.list_models(None)) > MAX_MODELS:
            raise InputError(f"a unit keeps up to {MAX_MODELS} models; remove one first")
        with self._store.create_staging_directory() as staging_directory:
            (staged_model := staging_directory / "model").mkdir()
            for file in set(MODEL_FILES) & files.keys():
                fsync_path(files[file].replace(staged_model / file))
            validate_model(staged_model, backend)
            identity = compute_model_name(staged_model)
            if same := next((model for model in known if model.identity == identity), None):
                raise InputError(f"the unit has this model already, as “{same.title}”")
            self.directory.mkdir(exist_ok=True)
            fsync_path(staged_model)
            fsync_path(staged_model.rename(self.directory / name).parent)
        return RegisteredModel(self.directory / name, identity)

    def remove_model(self, model: RegisteredModel) -> None:
        if not model.directory or model.directory.parent != self.directory:
            raise InputError("only a model that was added to this unit can be removed")
        if model.directory.is_symlink():
            model.directory.unlink()
        else:
            shutil.rmtree(model.directory)

    def find_previous_model(self, active: Path | None) -> RegisteredModel | None:
        """Return the rollback target: the latest earlier model that still exists."""
        for model in map(RegisteredModel.from_directory, reversed([None, *self._load_history()])):
            if model.directory != active and model.identity:
                return model
        return None

    def record_change(self, old: Path | None, new: Path | None, is_rollback: bool) -> None:
        """A rollback drops `old` from the history, so that the next one goes further back."""
        earlier = self._load_history()
        if not is_rollback:
            earlier = [directory for directory in earlier if directory not in (old, new)] + [old]
        kept = [self.make_relative_path(directory) for directory in earlier if directory != new]
        ModelHistory(earlier=kept).save(self._history_file)

    def make_relative_path(self, directory: Path | None) -> Path | None:
        """Relative to the data directory, so that it remains valid after a move or a restore."""
        if directory and directory.is_relative_to(self._store.data_directory):
            return directory.relative_to(self._store.data_directory)
        return directory

    def _load_history(self) -> list[Path | None]:
        with suppress(InputError, FileNotFoundError):
            earlier = ModelHistory.load(self._history_file).earlier
            return [directory and self._store.data_directory / directory for directory in earlier]
        return []


def require_configured_segmenter(config: SegmentationSettings, threads: int | None) -> Segmenter:
    try:
        return Segmenter(config.model, config.backend, threads=threads)
    except InputError as error:
        raise ModelUnavailableError(f"the configured model cannot be loaded: {error}") from error


def load_configured_segmenter(
    config: SegmentationSettings, threads: int | None
) -> tuple[Segmenter, str]:
    """For live analysis, which must detect cases: fall back to the shipped model, and say why."""
    try:
        return require_configured_segmenter(config, threads), ""
    except ModelUnavailableError as error:
        return Segmenter(threads=threads), f"The shipped model is in use instead: {error}"


def validate_model(directory: Path | None, backend: str | None) -> None:
    """Run one frame, so that a broken model is rejected now rather than during surgery."""
    frame_box = Box(0, 0, 1920, 1080)
    try:
        grey = np.full((*compute_input_size(frame_box.size)[::-1], 3), 128, np.uint8)
        Segmenter(directory, backend, threads=1).segment(grey, frame_box)
    except Exception as error:  # the runtimes have no common base class for their errors
        raise InputError(f"{MODEL_FILE} is damaged, or is not from `phacobox train`") from error
