"""Builds the instances.json of a COCO directory."""

import json
from collections import Counter
from typing import Any

from pycocotools import mask as rle

from phacobox.datasets.coco_reader import OTHER_INSTRUMENT
from phacobox.datasets.masks import LABELS, Masks, apply_occlusion, encode_mask
from phacobox.util.geometry import Size

INSTANCES_FILE, IMAGES_DIRECTORY = "instances.json", "images"


class CocoWriter:
    def __init__(self, **info: str) -> None:
        self._info = info
        self.images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []
        self.frame_counts: Counter[str] = Counter()

    def add_frame(
        self, name: str, size: Size, surgery: str, masks: Masks, is_draft: bool = False
    ) -> None:
        """A draft has iscrowd 1. With 0, CVAT can export its masks as polygons, which differ."""
        image = {"file_name": name, "width": size[0], "height": size[1], "surgery": surgery}
        self.images.append({"id": len(self.images) + 1, **image})
        for label, mask in apply_occlusion(masks).items():
            encoded = encode_mask(mask)
            self.frame_counts[label] += 1
            self._annotations.append({
                "id": len(self._annotations) + 1,
                "image_id": len(self.images),
                "category_id": LABELS.index(label) + 1,
                "segmentation": encoded,
                "bbox": rle.toBbox(encoded).tolist(),
                "area": int(rle.area(encoded)),
                "iscrowd": int(is_draft or label == OTHER_INSTRUMENT),
            })  # fmt: skip

    def to_json(self) -> str:
        categories = [{"id": number, "name": name} for number, name in enumerate(LABELS, start=1)]
        lists = {"images": self.images, "categories": categories, "annotations": self._annotations}
        return json.dumps({"info": self._info, "licenses": [], **lists}) + "\n"
