import json
import zipfile

import cv2
import numpy as np
import pytest

from phacobox.config.privacy import PrivacySettings
from phacobox.datasets.masks import encode_mask
from phacobox.errors import InputError
from phacobox.labelling.coco_export import LABELS_MEMBER, write_export
from phacobox.labelling.coco_import import import_labels
from phacobox.labelling.frame_store import IMPORTED, FrameStore, encode_masks
from phacobox.storage.labels import FrameLabel
from phacobox.storage.store import Store
from phacobox.video.images import encode_jpeg

SIZE = (160, 96)


def draw_box(left, top, width, height):
    mask = np.zeros(SIZE[::-1], bool)
    mask[top : top + height, left : left + width] = True
    return mask


# The eye region is x 50 to 110. The blade runs from the pupil to the edge of the frame.
MASKS = {
    "pupil": draw_box(70, 38, 20, 20),
    "limbus": draw_box(60, 28, 40, 40),
    "blade": draw_box(80, 46, 80, 4),
}


@pytest.fixture
def frames(tmp_path):
    frames = FrameStore(Store(tmp_path / "unit"))
    add_frame(frames, MASKS)
    return frames


def add_frame(frames, masks):
    label = FrameLabel(size=SIZE, state="done", masks=encode_masks(masks), surgery="s0123456789")
    frames.add_frame(IMPORTED, label, encode_jpeg(np.full((*SIZE[::-1], 3), 200, np.uint8)))


def export(frames, identified=False):
    file = frames.store.data_directory.with_name("labels.zip")
    write_export(file, frames.list_frames(), PrivacySettings(), identified)
    return file


def import_file(frames, file):
    return import_labels(frames, file, file.name, "Teacher", PrivacySettings())


def edit_export(file, pupil, copies=1):
    """Return the labels alone, with another pupil in the last copy of the frame."""
    coco = json.loads(zipfile.ZipFile(file).read(LABELS_MEMBER))
    [image], annotations = coco["images"], coco["annotations"]
    coco["images"] = [image | {"id": number} for number in range(copies)]
    coco["annotations"] = [x | {"image_id": n} for n in range(copies) for x in annotations]
    coco["annotations"][-len(annotations)]["segmentation"] = encode_mask(pupil & ~MASKS["blade"])
    (edited := file.with_suffix(".json")).write_text(json.dumps(coco))
    return edited


def read_masks(frames):
    return {frame.label.id: frame.label.masks for frame in frames.list_frames()}


@pytest.mark.parametrize("identified", [False, True])
def test_whole_frames_leave_only_when_identified(frames, identified):
    add_frame(frames, {})
    archive = zipfile.ZipFile(export(frames, identified))
    jpegs = (archive.read(name) for name in archive.namelist() if name.endswith(".jpg"))
    images = [cv2.imdecode(np.frombuffer(x, np.uint8), cv2.IMREAD_GRAYSCALE) for x in jpegs]
    lit_areas = sorted(np.count_nonzero(image > 100) for image in images)
    assert lit_areas == ([160 * 96] * 2 if identified else [0, 60 * 60])


def test_empty_frames_and_occluded_anatomy_reach_another_unit(frames, tmp_path):
    add_frame(frames, {})
    other = FrameStore(Store(tmp_path / "other"))
    assert len(import_file(other, export(frames, identified=True))["added"]) == 2
    assert read_masks(other) == read_masks(frames)
    assert len(import_file(frames, export(frames))["unchanged"]) == 2


@pytest.mark.parametrize("identified", [False, True])
def test_corrections_keep_what_the_export_omitted(frames, identified):
    exported = export(frames, identified)
    for pupil in (draw_box(68, 38, 22, 20), draw_box(66, 38, 24, 20)):
        assert list(import_file(frames, edit_export(exported, pupil))) == ["updated"]
        assert list(read_masks(frames).values()) == [encode_masks(MASKS | {"pupil": pupil})]
    assert list(import_file(frames, exported)) == ["in conflict"]


def test_a_frame_edited_since_the_export_is_a_conflict(frames):
    exported, [frame] = export(frames), frames.list_frames()
    frames.save_masks(frame, encode_masks(MASKS | {"pupil": draw_box(72, 40, 9, 9)}), "Teacher")
    before = read_masks(frames)
    for file in (exported, edit_export(exported, draw_box(68, 38, 22, 20))):
        [name] = import_file(frames, file)["in conflict"]
        assert frame.label.id in name and read_masks(frames) == before


def test_a_frame_listed_twice_with_different_masks_is_a_conflict(frames):
    before, exported = read_masks(frames), export(frames)
    assert list(import_file(frames, edit_export(exported, MASKS["pupil"], 2))) == ["unchanged"]
    differing = edit_export(exported, draw_box(68, 38, 22, 20), copies=2)
    assert list(import_file(frames, differing)) == ["in conflict"] and read_masks(frames) == before


def test_a_truncated_zip_is_reported_as_damaged(frames):
    (file := export(frames)).write_bytes(file.read_bytes()[:-40])
    with pytest.raises(InputError, match="ZIP file is damaged"):
        import_file(frames, file)
