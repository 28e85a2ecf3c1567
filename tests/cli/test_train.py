import json

import cv2
import numpy as np
import pytest

from phacobox.constants import CLASSES, LIMBUS
from phacobox.datasets.coco_reader import read_labelled_frames
from phacobox.errors import InputError
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox_models.comparison import Measure, ModelComparison


def write_labelled_directory(directory, surgeries):
    """Two simulated frames of each surgery, with polygons and class names as people type them."""
    (directory / "images").mkdir(parents=True)
    images, labels = [], []
    for seed in range(surgeries):
        for time_s in (20, 45):
            painting, number = (
                EyeRenderer(seed).render(Scenario(seed).get_scene(time_s)),
                len(images),
            )
            cv2.imwrite(str(directory / "images" / f"{number}.png"), painting.rgb[..., ::-1])
            size = {"width": 640, "height": 360}
            images.append({"id": number, "file_name": f"{number}.png", "surgery": seed, **size})
            for label in range(len(CLASSES)):
                mask = painting.labels <= LIMBUS if label == LIMBUS else painting.labels == label
                pieces = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, 2)[0]
                if polygons := [piece.ravel().tolist() for piece in pieces if len(piece) > 2]:
                    labels.append(
                        {"image_id": number, "category_id": label, "segmentation": polygons}
                    )
    categories = [
        {"id": i, "name": name.replace("_", " ").title()} for i, name in enumerate(CLASSES)
    ]
    coco = {"images": images, "annotations": labels, "categories": categories}
    (directory / "instances.json").write_text(json.dumps(coco))
    return directory


def test_cvat_layout_gives_same_frames(tmp_path):
    ours = list(read_labelled_frames(write_labelled_directory(tmp_path, 1)))
    (tmp_path / "annotations").mkdir()
    (tmp_path / "instances.json").rename(tmp_path / "annotations" / "instances_default.json")
    theirs = list(read_labelled_frames(tmp_path))
    assert [name for name, _ in theirs[1].masks] == [
        "pupil",
        "limbus",
        "second_instrument",
        "phaco",
    ]
    np.testing.assert_array_equal(ours[1].masks[3][1], theirs[1].masks[3][1])


def test_unlabelled_frame_is_skipped(tmp_path):
    file = write_labelled_directory(tmp_path, 2) / "instances.json"
    coco = json.loads(file.read_text())
    coco["annotations"] = [label for label in coco["annotations"] if label["image_id"] < 2]
    del coco["images"][3]["surgery"]  # as from CVAT; the site's own empty frame stays
    file.write_text(json.dumps(coco))
    assert [bool(frame.masks) for frame in read_labelled_frames(tmp_path)] == [True, True, False]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"Pupil"', '"Retina"', "unknown class 'Retina'"),
        ('"0.png"', '"9.png"', "9.png: no such image"),
        ('"width": 640', '"width": 600', "0.png: its size"),
        ('"segmentation": [[', '"segmentation": [], "was": [[', "a box but no mask"),
        ('"segmentation": [[', '"segmentation": [[1e12, 0, ', "far outside"),
        ("{", "[", "not a COCO file"),
    ],
)
def test_bad_labels_are_refused_with_the_cause(tmp_path, old, new, cause):
    file = write_labelled_directory(tmp_path, 1) / "instances.json"
    file.write_text(file.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=cause):
        list(read_labelled_frames(tmp_path))


@pytest.mark.slow
def test_training_gives_a_model_that_the_commands_use(tmp_path, run_cli):
    frames, model = write_labelled_directory(tmp_path / "frames", 1), tmp_path / "model"
    status, out, _ = run_cli("train", frames, "--out", model, "--steps", 2)
    card = (model / "MODEL_CARD.md").read_text()
    assert status == 0 and "--model" not in out
    assert "too few surgeries to tell" in out and "too few surgeries to tell" in card
    assert len(list(model.iterdir())) == 4

    run_cli("segment", frames / "images", "--out", tmp_path / "found.json", "--model", model)
    found = json.loads((tmp_path / "found.json").read_bytes())
    assert f"# Model {found['info']['model']}" in card
    assert sum(a["category_id"] == 1 for a in found["annotations"]) == 2
    status, _, error = run_cli("train", frames, "--out", model)
    assert status == 2
    assert "already holds a model" in error


@pytest.mark.slow
@pytest.mark.parametrize(("error_count", "expected_status"), [(2, 0), (9, 0), (16, 1)])
def test_only_a_better_model_is_recommended(
    tmp_path, run_cli, monkeypatch, error_count, expected_status
):
    def fine_tune_model(examples, *_):
        assert {example.surgery for example in examples} == {"0", "2"}
        return ModelComparison(1, [Measure("Instrument errors", 9, error_count, -2)])

    monkeypatch.setattr("phacobox_models.fine_tune.fine_tune_model", fine_tune_model)
    status, out, _ = run_cli("train", write_labelled_directory(tmp_path, 3), "--out", tmp_path)
    assert (status, "Use it with --model" in out) == (expected_status, error_count == 2)
