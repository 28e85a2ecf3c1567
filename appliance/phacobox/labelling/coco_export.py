"""Exports labels as a COCO ZIP file, in the layout that CVAT and `phacobox train` read."""

import hashlib
import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from phacobox.analysis.eye_region import blank_regions, compute_eye_region, mask_outside
from phacobox.config.privacy import PrivacySettings
from phacobox.constants import ANATOMY
from phacobox.datasets.coco_writer import CocoWriter
from phacobox.datasets.masks import Masks, apply_occlusion
from phacobox.labelling.frame_store import JPEG_QUALITY, StoredFrame, encode_masks
from phacobox.storage.case_directory import CaseDirectory
from phacobox.util.geometry import Box
from phacobox.util.ids import ID_PATTERN
from phacobox.video.images import encode_jpeg

LABELS_MEMBER, IMAGES_DIRECTORY = "annotations/instances_default.json", "images/default"
# RLE by file stem and class. The COCO masks lack the anatomy that lies under instruments.
UNOCCLUDED_MEMBER = "unoccluded-masks.json"
# CVAT keeps an image's name and drops its other fields, so the name has what an import needs:
# the surgery, the frame's ID, and the state and digest of its masks at export.
EXPORTED_STEM = re.compile(
    f"(?P<surgery>s[0-9a-f]{{10}})_(?P<id>{ID_PATTERN})"
    "(?:_(?P<state>proposed|done)_(?P<digest>[0-9a-f]{8}))?"
)


def write_export(
    file: Path, frames: Sequence[StoredFrame], privacy: PrivacySettings, identified: bool
) -> None:
    """The file has no name, date or case ID. Only `identified` keeps pixels outside the eye."""
    coco, unoccluded = CocoWriter(description="Frames from Phacobox. They show patients."), {}
    with zipfile.ZipFile(file, "w") as archive:
        for frame in frames:
            label, masks = frame.label, frame.decode_masks()
            visible = find_exported_pixels(frame, masks, privacy, identified)
            masks = {name: mask & visible for name, mask in masks.items()}
            surgery = label.surgery or compute_pseudonym(frame.case_id)
            stem = f"{surgery}_{label.id}_{label.state}_{compute_mask_digest(masks)}"
            coco.add_frame(f"{stem}.jpg", label.size, surgery, masks, label.state == "proposed")
            unoccluded[stem] = encode_masks(masks)
            jpeg = frame.image_path.read_bytes()
            if not visible.all():
                jpeg = encode_jpeg(frame.read_rgb() * visible[..., None], JPEG_QUALITY)
            archive.writestr(zipfile.ZipInfo(f"{IMAGES_DIRECTORY}/{stem}.jpg"), jpeg)
        members = {LABELS_MEMBER: coco.to_json(), UNOCCLUDED_MEMBER: json.dumps(unoccluded)}
        for name, text in members.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)


def find_exported_pixels(
    frame: StoredFrame, masks: Masks, privacy: PrivacySettings, identified: bool
) -> np.ndarray:
    """Return a boolean image. The eye region comes from `masks`, and is empty without an eye."""
    label = frame.label
    visible = np.ones(label.size[::-1], bool)
    if not identified:
        eye = np.any([~visible, *(masks[name] for name in ANATOMY if name in masks)], axis=0)
        left, top, width, height = cv2.boundingRect(np.asarray(eye, np.uint8))
        region = compute_eye_region(left + width / 2, top + height / 2, max(width, height))
        visible = mask_outside(visible & bool(width), region, Box(0, 0, *label.size))
    if frame.case_id and label.shown and label.frame_size:  # Not imported from another camera.
        started_at = CaseDirectory(frame.owner_directory).load_case().started_at
        blank_regions(visible, privacy.get_regions(started_at), Box(*label.shown), label.frame_size)
    return visible


def compute_mask_digest(masks: Masks) -> str:
    """Hash `masks` as the COCO file has them."""
    encoded = json.dumps(encode_masks(apply_occlusion(masks)), sort_keys=True)
    return hashlib.sha256(encoded.encode()).hexdigest()[:8]


def compute_pseudonym(surgery: str) -> str:
    return "s" + hashlib.sha256(surgery.encode(errors="replace")).hexdigest()[:10]
