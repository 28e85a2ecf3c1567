"""Cataract-1K: a Supervisely file of polygons for each frame."""

import json
import re
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from phacobox.datasets.coco_reader import translate_json_errors
from phacobox.datasets.converter import DatasetLayout
from phacobox.datasets.masks import Masks, merge_by_label
from phacobox.errors import InputError
from phacobox.util.geometry import Size

MAX_ANNOTATION_BYTES = 10_000_000
# Its "Cornea" is the limbus disc. Two classes have a second spelling.
CLASSES = {
    "Cornea": "limbus",
    "cornea1": "limbus",
    "Pupil": "pupil",
    "pupil1": "pupil",
    "Lens": None,
    "Slit Knife": "blade",
    "Incision Knife": "blade",
    "Gauge": "cannula",
    "Capsulorhexis Cystotome": "cannula",
    "Spatula": "second_instrument",
    "Phacoemulsification Tip": "phaco",
    "Irrigation-Aspiration": "irrigation_aspiration",
    "Lens Injector": "lens_injector",
    "Katena Forceps": "forceps",
    "Capsulorhexis Forceps": "forceps",
}


def read_masks(file: Path, size: Size) -> Masks:
    if file.stat().st_size > MAX_ANNOTATION_BYTES:
        raise InputError(f"{file}: larger than the limit of {MAX_ANNOTATION_BYTES // 10**6} MB")
    with translate_json_errors(file, "a Supervisely file of polygons"):
        frame = json.loads(file.read_bytes())
        if (frame["size"]["width"], frame["size"]["height"]) != size:
            raise InputError(f"{file}: its size differs from the image's")
        for shape in frame["objects"]:
            if shape["classTitle"] not in CLASSES:
                raise InputError(f"{file}: {shape['classTitle']!r} is not a class of Cataract-1K")
        labelled = ((CLASSES[shape["classTitle"]], shape) for shape in frame["objects"])
        return merge_by_label(
            (label, _rasterise_polygon(shape["points"], size)) for label, shape in labelled if label
        )


def _rasterise_polygon(points: dict[str, Any], size: Size) -> np.ndarray:
    mask = np.zeros(size[::-1], np.uint8)
    for value, rings in ((1, [points["exterior"]]), (0, points.get("interior", []))):
        for ring in filter(None, rings):
            corners = np.array(ring, float).reshape(len(ring), 2)
            if not (np.abs(corners) < 4 * max(size)).all():
                raise ValueError("a polygon lies far outside the image")
            cv2.fillPoly(mask, [corners.round().astype(np.int32)], [value])
    return mask.view(bool)


CATARACT_1K = DatasetLayout(
    title="Cataract-1K",
    credit="Ghamsarian and colleagues, Klagenfurt",
    terms="CC BY 4.0. Its polygons were converted to masks, and its classes merged.",
    example="case_5013/img/case5013_01.png, beside case_5013/ann",
    images_directory="img",
    labels_directory="ann",
    label_suffix=".json",
    get_surgery_id=lambda name: "cataract1k-" + re.sub(r"(?i)^case_?", "", name),
    read_masks=read_masks,
)
