import json

import numpy as np
import pytest
from tests.datasets.test_converter import SHAPE, make_box_mask, write_image

from phacobox.datasets.coco_reader import parse_coco_images, read_labelled_frames
from phacobox.datasets.coco_writer import CocoWriter
from phacobox.errors import InputError


def format_coco(is_draft=False):
    writer = CocoWriter()
    writer.add_frame("a.png", SHAPE[::-1], "s", {"pupil": make_box_mask(1, 1, 9, 9)}, is_draft)
    return writer.to_json()


@pytest.mark.parametrize("is_draft", [False, True])
def test_only_drafts_are_marked_as_crowd(is_draft):
    assert {x["iscrowd"] for x in json.loads(format_coco(is_draft))["annotations"]} == {is_draft}


def test_every_cvat_subset_is_read_with_its_own_images(tmp_path):
    (tmp_path / "annotations").mkdir()
    for subset, level in (("Train", 10), ("Validation_2", 20)):
        (tmp_path / f"annotations/instances_{subset}.json").write_text(format_coco())
        write_image(tmp_path / f"images/{subset}/a.png", np.full(SHAPE, level, np.uint8))
    assert [frame.rgb.max() for frame in read_labelled_frames(tmp_path)] == [10, 20]


@pytest.mark.parametrize(
    "content", [b"PK\x03\x04" + b"\xff" * 9999, b"{}", b"[1]", b"[" * 99999], ids=range(4)
)
def test_parse_error_is_short_and_has_no_repr(content):
    with pytest.raises(InputError, match="x: not a COCO file") as caught:
        parse_coco_images(content, "x")
    assert len(str(caught.value)) < 150 and "Error" not in str(caught.value)
