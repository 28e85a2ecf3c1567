"""Converts an unpacked public data set to a COCO directory."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from phacobox.datasets.coco_reader import MAX_FRAMES
from phacobox.datasets.coco_writer import IMAGES_DIRECTORY, INSTANCES_FILE, CocoWriter
from phacobox.datasets.masks import Masks
from phacobox.errors import InputError
from phacobox.util.geometry import Size
from phacobox.util.parallel import get_cpu_count, map_in_order
from phacobox.video.images import read_image
from phacobox.vision.coco_export import IMAGE_SUFFIXES


@dataclass(frozen=True)
class DatasetLayout:
    """Each surgery has a directory, with subdirectories of images and of labels."""

    title: str
    credit: str
    terms: str
    example: str  # an image path
    images_directory: str
    labels_directory: str
    label_suffix: str  # appended to the image's file name
    get_surgery_id: Callable[[str], str]  # from the directory name
    read_masks: Callable[[Path, Size], Masks]


@dataclass(frozen=True)
class ImagePair:
    image: Path
    labels: Path
    surgery: str


def find_labelled_images(root: Path, layout: DatasetLayout) -> tuple[list[ImagePair], int]:
    """Search at any depth. Also return the number of images without labels."""
    if not root.is_dir():
        raise InputError(f"{root}: not a directory; unpack the download first")
    pairs: dict[str, ImagePair] = {}
    unlabelled_count = 0
    for directory, images, labels in _find_surgeries(root, layout):
        for image in sorted(images.iterdir()):
            if image.name.startswith(".") or image.suffix.lower() not in IMAGE_SUFFIXES:
                continue
            file = labels / (image.name + layout.label_suffix)
            pair = ImagePair(image, file, layout.get_surgery_id(directory.name))
            if not file.is_file():
                unlabelled_count += 1
            elif pairs.setdefault(image.name, pair) != pair:
                other = pairs[image.name].image
                raise InputError(f"{image}: also at {other}; give a directory with one copy")
    if not pairs:
        raise InputError(f"{root}: no labelled {layout.title} frames, such as {layout.example}")
    if len(pairs) > MAX_FRAMES:
        raise InputError(f"{root}: {len(pairs)} frames, and the limit is {MAX_FRAMES}")
    return list(pairs.values()), unlabelled_count


def convert_dataset(
    pairs: list[ImagePair],
    layout: DatasetLayout,
    output_directory: Path,
    on_frame: Callable[[], object],
) -> CocoWriter:
    """`output_directory` is created atomically."""
    if output_directory.is_file() or any(output_directory.glob("*")):
        raise InputError(f"{output_directory}: this exists already; give a new directory")
    output_directory = output_directory.resolve()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    writer = CocoWriter(description=layout.title, contributor=layout.credit, terms=layout.terms)
    with tempfile.TemporaryDirectory(prefix=".", dir=output_directory.parent) as scratch:
        staging_directory = Path(scratch) / "staging"
        (staging_directory / IMAGES_DIRECTORY).mkdir(parents=True)

        def read_pair(pair: ImagePair) -> tuple[ImagePair, Size, Masks]:
            height, width = read_image(pair.image).shape[:2]
            shutil.copyfile(pair.image, staging_directory / IMAGES_DIRECTORY / pair.image.name)
            return pair, (width, height), layout.read_masks(pair.labels, (width, height))

        for pair, size, masks in map_in_order(read_pair, pairs, get_cpu_count()):
            writer.add_frame(pair.image.name, size, pair.surgery, masks)
            on_frame()
        (staging_directory / INSTANCES_FILE).write_text(writer.to_json())
        staging_directory.replace(output_directory)
    return writer


def _find_surgeries(root: Path, layout: DatasetLayout) -> Iterator[tuple[Path, Path, Path]]:
    for parent, names, _ in os.walk(root.resolve()):
        names[:] = sorted(name for name in names if name[0] != "." and name != "__MACOSX")
        found = {name.lower(): Path(parent) / name for name in names}
        if {layout.images_directory, layout.labels_directory} <= found.keys():
            names.clear()
            yield Path(parent), found[layout.images_directory], found[layout.labels_directory]
