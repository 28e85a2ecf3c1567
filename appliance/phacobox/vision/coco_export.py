"""Segments a directory of still images into a COCO dataset."""

from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle
from tqdm import tqdm

from phacobox.constants import CLASS_INDEX
from phacobox.errors import InputError
from phacobox.util.geometry import Box
from phacobox.util.parallel import map_in_order
from phacobox.video.content_region import find_non_black_box
from phacobox.video.frame import resize_antialiased
from phacobox.video.images import read_image
from phacobox.vision.segmenter import Detection, Segmenter, compute_input_size

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
CocoRecord = dict[str, Any]


def segment_directory(directory: Path, segmenter: Segmenter) -> CocoRecord:
    files = sorted(
        file
        for file in directory.iterdir()
        if file.suffix.lower() in IMAGE_SUFFIXES and not file.name.startswith(".")
    )
    if not files:
        raise InputError(f"{directory}: no images in this directory ({', '.join(IMAGE_SUFFIXES)})")
    images: list[CocoRecord] = []
    annotations: list[CocoRecord] = []
    results = map_in_order(lambda file: _segment_file(file, segmenter), files, segmenter.callers)
    for image, image_annotations in tqdm(results, total=len(files), unit=" images", disable=None):
        images.append({"id": len(images) + 1, **image})
        for annotation in image_annotations:
            annotations.append({"id": len(annotations) + 1, "image_id": len(images), **annotation})
    return {
        "info": {"model": segmenter.model_name, "backend": segmenter.backend_name},
        "images": images,
        "categories": [{"id": index + 1, "name": name} for name, index in CLASS_INDEX.items()],
        "annotations": annotations,
    }


def segment_image(rgb: np.ndarray, segmenter: Segmenter) -> list[Detection]:
    frame = Box(0, 0, rgb.shape[1], rgb.shape[0])
    left, top, width, height = content_box = (
        find_non_black_box(rgb[::8, ::8].max(axis=2), frame.size) or frame
    )
    resized = resize_antialiased(
        rgb[top : top + height, left : left + width], compute_input_size(content_box.size)
    )
    return segmenter.segment(resized, content_box)


def _segment_file(file: Path, segmenter: Segmenter) -> tuple[CocoRecord, list[CocoRecord]]:
    rgb = read_image(file)
    frame = Box(0, 0, rgb.shape[1], rgb.shape[0])
    image_annotations = [
        _build_annotation(detection, frame) for detection in segment_image(rgb, segmenter)
    ]
    return {"file_name": file.name, "width": frame.width, "height": frame.height}, image_annotations


def _build_annotation(detection: Detection, frame: Box) -> CocoRecord:
    encoded = rle.encode(np.asfortranarray(detection.shape.render_mask(frame).view(np.uint8)))
    return {
        "category_id": CLASS_INDEX[detection.name] + 1,
        "segmentation": {"size": encoded["size"], "counts": encoded["counts"].decode()},
        "bbox": rle.toBbox(encoded).tolist(),
        "area": int(rle.area(encoded)),
        "iscrowd": 0,
        "score": round(detection.score, 4),
        "point": detection.shape.point.round(2).tolist(),
        "angle_deg": round(detection.shape.angle_deg, 1),
    }
