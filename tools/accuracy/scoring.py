"""Runs the scorer that comes with the labelled frames."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from phacobox.vision.coco_export import segment_directory
from phacobox.vision.segmenter import Segmenter


def parse_data_directory(description: str | None) -> Path:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory that holds frames/")
    return Path(parser.parse_args().data).resolve()


def score_segmenter(
    data: Path, frames: Path, segmenter: Segmenter, image_directory: Path | None = None
) -> Any:
    """`image_directory` replaces the images of the COCO directory `frames`."""
    with tempfile.NamedTemporaryFile("w") as predictions:
        json.dump(segment_directory(image_directory or frames / "images", segmenter), predictions)
        predictions.flush()
        return score_file(data, frames, Path(predictions.name))


def score_file(data: Path, frames: Path, predictions: Path) -> Any:
    scorer, labels = data.parent / "tools" / "score.py", frames / "instances.json"
    return json.loads(
        subprocess.check_output([sys.executable, scorer, "--json", labels, predictions])
    )


def write_subset(frames: Path, output_directory: Path, key: str, values: Collection[Any]) -> Path:
    """Write a COCO directory of the images whose `key` is one of `values`."""
    coco = json.loads((frames / "instances.json").read_bytes())
    coco["images"] = [image for image in coco["images"] if image[key] in values]
    image_ids = {image["id"] for image in coco["images"]}
    coco["annotations"] = [label for label in coco["annotations"] if label["image_id"] in image_ids]
    (output_directory / "images").mkdir(parents=True)
    for image in coco["images"]:
        (output_directory / "images" / image["file_name"]).symlink_to(
            frames / "images" / image["file_name"]
        )
    (output_directory / "instances.json").write_text(json.dumps(coco))
    return output_directory
