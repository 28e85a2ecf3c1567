"""CaDIS: a greyscale image of class IDs for each frame."""

import re
from pathlib import Path

import cv2
import numpy as np

from phacobox.datasets.coco_reader import OTHER_INSTRUMENT
from phacobox.datasets.converter import DatasetLayout
from phacobox.datasets.masks import Masks, merge_by_label
from phacobox.errors import InputError
from phacobox.util.geometry import Size
from phacobox.video.images import read_image

# By class ID. Its "Cornea" is the sclera, which is background here.
CLASSES = (
    ("Pupil", "pupil"),
    ("Surgical Tape", None),
    ("Hand", None),
    ("Eye Retractors", None),
    ("Iris", "limbus"),
    ("Skin", None),
    ("Cornea", None),
    ("Hydrodissection Cannula", "cannula"),
    ("Viscoelastic Cannula", "cannula"),
    ("Capsulorhexis Cystotome", "cannula"),
    ("Rycroft Cannula", "cannula"),
    ("Bonn Forceps", "forceps"),
    ("Primary Knife", "blade"),
    ("Phacoemulsifier Handpiece", "phaco"),
    ("Lens Injector", "lens_injector"),
    ("I/A Handpiece", "irrigation_aspiration"),
    ("Secondary Knife", "blade"),
    ("Micromanipulator", "second_instrument"),
    ("I/A Handpiece Handle", "irrigation_aspiration"),
    ("Capsulorhexis Forceps", "forceps"),
    ("Rycroft Cannula Handle", "cannula"),
    ("Phacoemulsifier Handpiece Handle", "phaco"),
    ("Capsulorhexis Cystotome Handle", "cannula"),
    ("Secondary Knife Handle", "blade"),
    ("Lens Injector Handle", "lens_injector"),
    ("Suture Needle", OTHER_INSTRUMENT),
    ("Needle Holder", OTHER_INSTRUMENT),
    ("Charleux Cannula", "cannula"),
    ("Primary Knife Handle", "blade"),
    ("Vitrectomy Handpiece", OTHER_INSTRUMENT),
    ("Mendez Ring", OTHER_INSTRUMENT),
    ("Marker", OTHER_INSTRUMENT),
    ("Hydrodissection Cannula Handle", "cannula"),
    ("Troutman Forceps", "forceps"),
    ("Cotton", "sponge"),
    ("Iris Hooks", OTHER_INSTRUMENT),
)


def read_masks(file: Path, size: Size) -> Masks:
    class_ids, green, blue = cv2.split(read_image(file))
    if class_ids.shape != size[::-1]:
        raise InputError(f"{file}: its size differs from the image's")
    if class_ids.max() >= len(CLASSES) or (class_ids != green).any() or (class_ids != blue).any():
        raise InputError(f"{file}: not a greyscale image of class IDs below {len(CLASSES)}")
    present = np.flatnonzero(np.bincount(class_ids.ravel())).tolist()
    return merge_by_label((label, class_ids == n) for n in present if (label := CLASSES[n][1]))


CADIS = DatasetLayout(
    title="CaDIS",
    credit="Grammatikopoulou and colleagues, Digital Surgery, on the CATARACTS videos of Al Hajj "
    "and colleagues, Brest University Hospital",
    terms="For research and evaluation only: no licence for commercial use is known.",
    example="Video01/Images/Video1_frame000090.png, beside Video01/Labels",
    images_directory="images",
    labels_directory="labels",
    label_suffix="",
    get_surgery_id=lambda name: "cadis-" + re.sub(r"(?i)^video0*", "", name),
    read_masks=read_masks,
)
