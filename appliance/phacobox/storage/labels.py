"""Labelled frames. Each is stored in its case's directory, so deleting the case deletes it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from phacobox.errors import InputError
from phacobox.storage.json_document import JsonDocument
from phacobox.util.files import write_file
from phacobox.util.ids import ID_PATTERN, generate_id

LABELS_DIRECTORY = "labels"


class FrameLabel(JsonDocument):
    """One frame. A discarded one keeps only its time, so that it is not proposed again."""

    id: str = Field(default_factory=generate_id, pattern=f"^{ID_PATTERN}$")
    state: Literal["proposed", "done", "discarded"] = "proposed"
    size: tuple[int, int]  # of its image
    masks: dict[str, dict[str, Any]] = {}  # COCO RLE by class, each whole where another covers it
    why: str = ""  # the reason for proposing it
    by: str = ""
    time_s: float = 0.0
    shown: tuple[int, int, int, int] | None = None  # the crop of the video frame
    frame_size: tuple[int, int] | None = None
    import_digest: str = ""  # of `masks`, if an import was the last to change them
    surgery: str = ""  # only for a frame that came from no stored case


def get_label_file(directory: Path, label_id: str) -> Path:
    """`directory` is a case directory or, for imported frames, the site directory."""
    return directory / LABELS_DIRECTORY / f"{label_id}.json"


def get_label_image_file(directory: Path, label_id: str) -> Path:
    return get_label_file(directory, label_id).with_suffix(".jpg")


def load_labels(directory: Path) -> Iterator[FrameLabel]:
    """Damaged label files are skipped and left unchanged."""
    for file in sorted((directory / LABELS_DIRECTORY).glob("[!.]*.json")):
        with suppress(InputError, FileNotFoundError):
            yield FrameLabel.load(file)


def copy_labels(source: Path, target: Path, start_s: float, end_s: float, shift_s: float) -> None:
    """Copy the labels from `start_s` to `end_s` into the staged case directory `target`."""
    for label in load_labels(source):
        if start_s <= label.time_s < end_s:
            (target / LABELS_DIRECTORY).mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                image = get_label_image_file(source, label.id).read_bytes()
                write_file(get_label_image_file(target, label.id), image)
            label.time_s += shift_s
            label.save(get_label_file(target, label.id))


def delete_unfinished_labels(directory: Path) -> None:
    """Called when a case's video is removed. Finished labels are kept."""
    for label in load_labels(directory):
        if label.state != "done":
            get_label_image_file(directory, label.id).unlink(missing_ok=True)
            get_label_file(directory, label.id).unlink(missing_ok=True)
