"""Small synthetic data sets in the published layouts."""

import json

import cv2
import numpy as np
import pytest

from phacobox.datasets import cadis
from phacobox.datasets.coco_reader import read_labelled_frames

SHAPE = (60, 80)


def write_image(file, pixels):
    file.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(file), pixels)


def make_box_mask(left, top, right, bottom):
    mask = np.zeros(SHAPE, bool)
    mask[top : bottom + 1, left : right + 1] = True
    return mask


def make_box_polygon(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def write_cadis_frame(root, class_ids, video=3):
    name = f"Video{video}_frame000090.png"
    write_image(root / f"CaDISv2/Video{video:02}/Images/{name}", np.full((*SHAPE, 3), 90, np.uint8))
    write_image(file := root / f"CaDISv2/Video{video:02}/Labels/{name}", class_ids)
    return file


def write_cataract_frame(root, *shapes, case=5013):
    directory = root / f"Annotations/Images-and-Supervisely-Annotations/case_{case}"
    write_image(directory / f"img/case{case}_01.png", np.full((*SHAPE, 3), 90, np.uint8))
    objects = [
        {"classTitle": title, "points": {"exterior": ring, "interior": holes}}
        for title, ring, *holes in shapes
    ]
    (directory / "ann").mkdir(exist_ok=True)
    file = directory / f"ann/case{case}_01.png.json"
    file.write_text(json.dumps({"size": {"height": 60, "width": 80}, "objects": objects}))
    return file


def assert_masks(frame, **expected):
    assert {name: mask.tolist() for name, mask in frame.masks} == {
        n: m.tolist() for n, m in expected.items()
    }


def test_cadis(tmp_path, run_cli):
    iris, pupil, hook = (
        make_box_mask(20, 10, 60, 50),
        make_box_mask(30, 20, 50, 40),
        make_box_mask(0, 0, 3, 3),
    )
    tip, handle = make_box_mask(40, 28, 65, 31), make_box_mask(66, 26, 79, 33)
    class_ids = np.full(SHAPE, 6, np.uint8)  # its "Cornea"
    for number, mask in (
        (4, iris),
        (0, pupil),
        (13, tip),
        (21, handle),
        (35, hook),
        (3, make_box_mask(0, 55, 79, 59)),
    ):
        class_ids[mask] = number
    write_cadis_frame(tmp_path / "set", class_ids)
    write_cadis_frame(tmp_path / "set", np.dstack([class_ids] * 3), video=20)
    write_cadis_frame(tmp_path / "set", class_ids, video=21).unlink()

    status, out, err = run_cli("dataset", "CaDIS", tmp_path / "set", "--out", tmp_path / "coco")

    assert status == 0 and "research" in out and "left out: 1" in err
    frames = list(read_labelled_frames(tmp_path / "coco"))
    assert [frame.surgery for frame in frames] == ["cadis-3", "cadis-20"]
    for frame in frames:
        assert_masks(
            frame, pupil=pupil & ~tip, limbus=iris & ~tip, phaco=tip | handle, other_instrument=hook
        )


def test_cataract_1k(tmp_path, run_cli):
    write_cataract_frame(
        tmp_path / "set",
        ("Katena Forceps", make_box_polygon(0, 25, 35, 35), make_box_polygon(5, 29, 30, 31)),
        ("Lens", make_box_polygon(25, 15, 55, 45)),
        ("pupil1", make_box_polygon(30, 20, 50, 40)),
        ("Cornea", make_box_polygon(20, 10, 60, 50)),
    )
    assert run_cli("dataset", "cataract-1k", tmp_path / "set", "--out", tmp_path / "coco")[0] == 0
    [frame] = read_labelled_frames(tmp_path / "coco")
    jaws = make_box_mask(0, 25, 35, 35) & ~make_box_mask(5, 29, 30, 31)
    assert_masks(
        frame,
        pupil=make_box_mask(30, 20, 50, 40) & ~jaws,
        limbus=make_box_mask(20, 10, 60, 50) & ~jaws,
        forceps=jaws,
    )
    assert frame.surgery == "cataract1k-5013"
    assert "CC BY" in json.loads((tmp_path / "coco/instances.json").read_text())["info"]["terms"]


@pytest.mark.parametrize(
    ("name", "make", "said"),
    [
        (
            "cadis",
            lambda root: write_cadis_frame(root, np.full(SHAPE, 36, np.uint8)),
            "class IDs",
        ),
        (
            "cadis",
            lambda root: write_cadis_frame(root, np.full((*SHAPE, 3), (1, 2, 3), np.uint8)),
            "grey",
        ),
        ("cadis", lambda root: write_cadis_frame(root, np.zeros((9, 9), np.uint8)), "its size"),
        ("cadis", write_cataract_frame, "no labelled CaDIS frames"),
        (
            "cataract-1k",
            lambda root: write_cataract_frame(root, ("Hook", [])),
            "'Hook' is not a class",
        ),
        (
            "cataract-1k",
            lambda root: write_cataract_frame(root, ("Pupil", [[1e99, 0]] * 3)),
            "outside",
        ),
        (
            "cataract-1k",
            lambda root: write_cataract_frame(root).write_text("[1"),
            "not a Supervisely",
        ),
        ("cataract-1k", lambda root: [write_cataract_frame(root / x) for x in "ab"], "one copy"),
        ("cataract-1k", lambda root: root.write_text("a ZIP file"), "unpack the download"),
    ],
)
def test_invalid_dataset_writes_no_output(tmp_path, run_cli, name, make, said):
    make(tmp_path / "set")
    status, _, err = run_cli("dataset", name, tmp_path / "set", "--out", tmp_path / "coco")
    assert status == 2 and said in err and str(tmp_path / "set") in err
    assert [file.name for file in tmp_path.iterdir()] == ["set"]


def test_nothing_is_overwritten(tmp_path, run_cli):
    write_cataract_frame(tmp_path)
    assert "exists already" in run_cli("dataset", "cataract-1k", tmp_path, "--out", tmp_path)[2]


def test_the_classes_are_those_that_the_shipped_model_learnt(real_data):
    from phacobox.datasets import cataract_1k

    for name, table in (("train", dict(cadis.CLASSES)), ("other-site", cataract_1k.CLASSES)):
        data = json.loads((real_data / "frames" / name / "instances.json").read_bytes())
        labels = {category["id"]: category["name"] for category in data["categories"]}
        pairs = {(x["source_class"], labels[x["category_id"]]) for x in data["annotations"]}
        assert pairs - {("Pupil+Iris", "limbus")} <= table.items()
