"""The unit's frames to label: extracted from its cases, or imported."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phacobox.datasets.coco_reader import decode_mask
from phacobox.datasets.masks import Masks, encode_mask
from phacobox.errors import InputError
from phacobox.storage import labels
from phacobox.storage.labels import LABELS_DIRECTORY, FrameLabel, get_label_file, load_labels
from phacobox.storage.store import CaseNotFoundError, Store
from phacobox.util.files import lock_directory, write_file
from phacobox.util.geometry import Size
from phacobox.util.ids import ID_PATTERN
from phacobox.video.images import limit_size, read_image

IMPORTED = "imported"  # The owner of frames that belong to no case.
MAX_SIDE_PX = 1280  # Twice the training resolution.
JPEG_QUALITY = 95
MAX_FRAMES = 2000


@dataclass(frozen=True)
class StoredFrame:
    owner: str  # A case ID, or IMPORTED.
    owner_directory: Path
    label: FrameLabel

    @property
    def name(self) -> str:
        return f"{self.owner}-{self.label.id}"

    @property
    def case_id(self) -> str:
        return "" if self.owner == IMPORTED else self.owner

    @property
    def image_path(self) -> Path:
        return labels.get_label_image_file(self.owner_directory, self.label.id)

    def read_rgb(self) -> np.ndarray:
        return read_image(self.image_path)

    def decode_masks(self) -> Masks:
        shape = self.label.size[::-1]
        return {name: decode_mask(rle, shape) for name, rle in self.label.masks.items()}


class FrameStore:
    def __init__(self, store: Store) -> None:
        self.store = store

    def list_frames(self) -> list[StoredFrame]:
        """Include discarded frames. Sort by case, then by time."""
        paths = sorted(self.store.cases_directory.glob(f"*/{LABELS_DIRECTORY}"))
        owner_directories = {path.parent.name: path.parent for path in paths}
        owner_directories[IMPORTED] = self.store.site_directory
        return [
            StoredFrame(owner, owner_directory, label)
            for owner, owner_directory in owner_directories.items()
            for label in sorted(load_labels(owner_directory), key=lambda label: label.time_s)
        ]

    def load_frame(self, name: str) -> StoredFrame:
        """`name` may be untrusted."""
        if parts := re.fullmatch(f"({ID_PATTERN}|{IMPORTED})-({ID_PATTERN})", name):
            with suppress(CaseNotFoundError, FileNotFoundError):
                owner_directory = self._get_owner_directory(parts[1])
                label = FrameLabel.load(get_label_file(owner_directory, parts[2]))
                if label.state != "discarded":
                    return StoredFrame(parts[1], owner_directory, label)
        raise CaseNotFoundError("there is no such frame; its case may have been deleted")

    def add_frame(self, owner: str, label: FrameLabel, jpeg: bytes) -> StoredFrame:
        with self._lock_owner(owner) as owner_directory:
            write_file(labels.get_label_image_file(owner_directory, label.id), jpeg)
            label.save(get_label_file(owner_directory, label.id))
        return StoredFrame(owner, owner_directory, label)

    def save_masks(
        self,
        frame: StoredFrame,
        masks: dict[str, dict[str, object]],
        by: str,
        import_digest: str = "",
    ) -> None:
        with self._lock_owner(frame.owner) as owner_directory:
            label = self.load_frame(frame.name).label
            label.state, label.masks, label.by = "done", masks, by
            label.import_digest = import_digest
            label.save(get_label_file(owner_directory, label.id))

    def discard_frame(self, frame: StoredFrame) -> None:
        with self._lock_owner(frame.owner) as owner_directory:
            frame.image_path.unlink(missing_ok=True)
            if frame.case_id:
                label = frame.label.model_copy(update={"state": "discarded", "masks": {}})
                label.save(get_label_file(owner_directory, label.id))
            else:
                get_label_file(owner_directory, frame.label.id).unlink(missing_ok=True)

    def _get_owner_directory(self, owner: str) -> Path:
        if owner == IMPORTED:
            return self.store.site_directory
        return self.store.get_case_directory(owner).path

    @contextmanager
    def _lock_owner(self, owner: str) -> Iterator[Path]:
        """Serialise a change with any split, merge or deletion of the case."""
        owner_directory = self._get_owner_directory(owner)
        (directory := owner_directory / LABELS_DIRECTORY).mkdir(exist_ok=True)
        with lock_directory(directory) if owner == IMPORTED else self.store.lock_case(owner):
            yield owner_directory


def require_frame_capacity(frames: list[StoredFrame], added_count: int) -> None:
    if sum(frame.label.state != "discarded" for frame in frames) + added_count > MAX_FRAMES:
        raise InputError(f"a unit keeps up to {MAX_FRAMES:,} frames to label; discard some first")


def compute_stored_size(size: Size) -> Size:
    return limit_size(size, MAX_SIDE_PX)


def encode_masks(masks: Masks) -> dict[str, dict[str, object]]:
    return {name: encode_mask(mask) for name, mask in masks.items() if mask.any()}
