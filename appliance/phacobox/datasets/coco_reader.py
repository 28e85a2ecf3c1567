"""Reads labelled frames from a COCO directory, as Phacobox or CVAT writes it."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from phacobox.constants import CLASSES
from phacobox.errors import InputError
from phacobox.tables import normalise_name
from phacobox.util.geometry import Size
from phacobox.video.images import read_image
from phacobox.video.reader import MAX_FRAME_PIXELS

OTHER_INSTRUMENT = "other_instrument"  # neither a target nor background
COCO_FILE = "a COCO file of masks"
MAX_FRAMES, MAX_SHAPES, MAX_COCO_BYTES = 10_000, 200, 500_000_000
_CLASS_BY_KEY = {normalise_name(name): name for name in (*CLASSES, OTHER_INSTRUMENT)}
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class LabelledFrame:
    rgb: np.ndarray
    masks: list[tuple[str, np.ndarray]]
    surgery: str  # the directory's path if the image has no `surgery` field
    source_classes: dict[str, str]  # a class's finer name in the source data, where it has one
    lens_state: str


@dataclass(frozen=True)
class CocoImage:
    source: str
    file_name: str
    size: Size
    surgery: str  # empty if absent
    shapes: list[tuple[str, Any]]
    source_classes: dict[str, str]
    lens_state: str  # One of LENS_STATES; any other value means unknown.

    def decode_masks(self) -> Iterator[tuple[str, np.ndarray]]:
        with translate_json_errors(self.source, COCO_FILE):
            for name, shape in self.shapes:
                yield name, decode_mask(shape, self.size[::-1])


def read_labelled_frames(directory: Path) -> Iterator[LabelledFrame]:
    entries = [
        entry
        for file in _find_annotation_files(directory)
        for entry in parse_coco_images(file.read_bytes(), str(file))
    ]
    if len(entries) > MAX_FRAMES:
        raise InputError(f"{directory}: {len(entries)} frames; the limit is {MAX_FRAMES}")
    for entry in entries:
        # CVAT also exports unannotated frames, which must not be learned as background.
        if not entry.shapes and not entry.surgery:
            continue
        image_file = _find_image_file(directory / "images", entry)
        rgb = read_image(image_file)
        if rgb.shape[1::-1] != entry.size:
            raise InputError(f"{image_file}: its size differs from that in {entry.source}")
        surgery = entry.surgery or str(directory.resolve())
        masks = list(entry.decode_masks())
        yield LabelledFrame(rgb, masks, surgery, entry.source_classes, entry.lens_state)


def parse_coco_images(content: bytes, source: str) -> list[CocoImage]:
    with translate_json_errors(source, COCO_FILE):
        data = json.loads(content)
        if not 0 < len(data["images"]) <= MAX_FRAMES:
            raise InputError(f"{source}: {len(data['images'])} frames; it takes 1 to {MAX_FRAMES}")
        names = {category["id"]: category["name"] for category in data["categories"]}
        labels = defaultdict(list)
        source_classes: dict[Any, dict[str, str]] = defaultdict(dict)
        for annotation in data["annotations"]:
            name = resolve_class_name(names[annotation["category_id"]], source)
            labels[annotation["image_id"]].append((name, annotation["segmentation"]))
            source_classes[annotation["image_id"]][name] = str(annotation.get("source_class", ""))
        entries = []
        for image in data["images"]:
            size, shapes = (int(image["width"]), int(image["height"])), labels[image["id"]]
            if min(size) < 1 or size[0] * size[1] > MAX_FRAME_PIXELS or len(shapes) > MAX_SHAPES:
                limits = f"8192×4320 pixels and {MAX_SHAPES} masks"
                raise InputError(f"{source}: the limits for a frame are {limits}")
            name, surgery = str(image["file_name"]), str(image.get("surgery", ""))
            details = source_classes[image["id"]], str(image.get("lens_state"))
            entries.append(CocoImage(source, name, size, surgery, shapes, *details))
        return entries


def resolve_class_name(name: str, source: object) -> str:
    if normalise_name(name) not in _CLASS_BY_KEY:
        classes = ", ".join(_CLASS_BY_KEY.values())
        raise InputError(f"{source}: unknown class {name[:100]!r}; use {classes}")
    return _CLASS_BY_KEY[normalise_name(name)]


def decode_mask(segmentation: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Decode polygons, or compressed or uncompressed RLE. Raise ValueError otherwise."""
    if isinstance(segmentation, dict):
        if tuple(segmentation["size"]) != shape:
            raise ValueError("a mask's size differs from its image's")
        counts = segmentation["counts"]
        runs = counts if isinstance(counts, list) else list(_decode_counts(counts))
        # pycocotools would fill the rest of the mask with uninitialised memory.
        if sum(runs) != shape[0] * shape[1] or min(runs) < 0:
            raise ValueError("a mask's runs do not fill its image")
        encoded = rle.frPyObjects({"size": list(shape), "counts": runs}, *shape)
    else:
        polygons = [polygon for polygon in segmentation if len(polygon) >= 6]
        if not polygons:
            raise ValueError("a label has a box but no mask")
        if not all(abs(value) < 4 * max(shape) for polygon in polygons for value in polygon):
            raise ValueError("a polygon lies far outside its image")
        encoded = rle.merge(rle.frPyObjects(polygons, *shape))
    return np.asarray(rle.decode(encoded), bool)


def _decode_counts(text: str) -> Iterator[int]:
    """Decode COCO's compressed counts: 5 bits per character, delta-coded with a lag of 2."""
    count, value, shift, last, before_last = 0, 0, 0, 0, 0
    for character in text.encode("ascii"):
        value, shift = value | ((character - 48) & 31) << shift, shift + 5
        if shift > 40:
            raise ValueError("a mask's runs are too long")
        if not (character - 48) & 32:
            value -= (1 << shift) * bool((character - 48) & 16)
            before_last, last = last, value + (before_last if count > 2 else 0)
            yield last
            count, value, shift = count + 1, 0, 0


@contextmanager
def translate_json_errors(source: object, expected: str) -> Iterator[None]:
    """Raise a short InputError. An exception's repr can contain the whole file."""
    try:
        yield
    except _PARSE_ERRORS as error:
        cause = str(error) if isinstance(error, ValueError) else "its structure is wrong"
        if isinstance(error, KeyError):
            cause = f"{error} is missing"
        raise InputError(f"{source}: not {expected}: {cause[:100]}") from error


def _find_annotation_files(directory: Path) -> list[Path]:
    """CVAT writes one file per subset."""
    files = [*directory.glob("instances.json")] or [*directory.glob("annotations/instances*.json")]
    if not files:
        raise InputError(f"{directory}: expected instances.json or annotations/instances*.json")
    if sum(file.stat().st_size for file in files) > MAX_COCO_BYTES:
        raise InputError(f"{directory}: its labels are larger than {MAX_COCO_BYTES // 10**6} MB")
    return sorted(files)


def _find_image_file(images: Path, entry: CocoImage) -> Path:
    """The images of CVAT's instances_SUBSET.json are in images/SUBSET."""
    subset = Path(entry.source).stem.removeprefix("instances").removeprefix("_") or "default"
    is_cvat = Path(entry.source).parent.name == "annotations"  # names can repeat across subsets
    for directory in (images / subset, images) if is_cvat else (images, images / subset):
        for file in (directory / entry.file_name, directory / Path(entry.file_name).name):
            if file.is_file():
                return file
    raise InputError(f"{images / entry.file_name}: no such image")
