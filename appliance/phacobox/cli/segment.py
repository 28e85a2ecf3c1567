"""`phacobox segment`: masks and landmarks for still images, as a COCO file."""

import argparse
import json
from pathlib import Path

from phacobox.errors import InputError
from phacobox.util.files import write_file
from phacobox.vision.coco_export import segment_directory
from phacobox.vision.segmenter import Segmenter


def run(arguments: argparse.Namespace) -> None:
    if arguments.out.is_file() and not _is_own_output(arguments.out):
        raise InputError(f"{arguments.out}: not a result of `segment`; choose another --out")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    coco = segment_directory(arguments.images, Segmenter(arguments.model, arguments.backend))
    write_file(arguments.out, json.dumps(coco))
    print(f"Segmented {len(coco['images'])} images: {arguments.out}")


def _is_own_output(file: Path) -> bool:
    """Any other COCO file may hold the only copy of manual labels. An empty file holds nothing."""
    prefix = b'{"info": {"model": '
    with file.open("rb") as stream:
        return stream.read(len(prefix)) in (prefix, b"")
