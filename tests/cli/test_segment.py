import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from tools.accuracy.scoring import score_file

from phacobox.constants import PUPIL
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario


def test_masks_and_points_use_image_coordinates(tmp_path, run_cli):
    paintings = {
        name: EyeRenderer(seed=4, size=size).render(Scenario(seed=4).get_scene(45))
        for name, size in (("wide.JPG", (960, 540)), ("four-three.png", (400, 300)))
    }
    for name, painting in paintings.items():
        cv2.imwrite(str(tmp_path / name), painting.rgb[..., ::-1])
    (tmp_path / "notes.txt").write_text("not an image")
    assert run_cli("segment", tmp_path, "--out", tmp_path / "new" / "found.json")[0] == 0

    coco = COCO(tmp_path / "new" / "found.json")
    assert len(coco.imgs) == 2
    for image in coco.imgs.values():
        painting = paintings[image["file_name"]]
        (pupil,) = coco.loadAnns(coco.getAnnIds(image["id"], coco.getCatIds("pupil")))
        actual, expected = coco.annToMask(pupil) > 0, painting.labels == PUPIL
        assert (actual & expected).sum() / (actual | expected).sum() > 0.9
        assert np.linalg.norm(pupil["point"] - painting.points["pupil"]) < image["width"] / 200


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "no images"), (b"", "a.png: cannot"), (b"x", "a.png: cannot")]
)
def test_bad_input_is_named(tmp_path, run_cli, content, cause):
    if content is not None:
        (tmp_path / "a.png").write_bytes(content)
    status, _, error = run_cli("segment", tmp_path, "--out", tmp_path / "found.json")
    assert status == 2
    assert cause in error
    assert not (tmp_path / "found.json").exists()


def test_the_shipped_model_keeps_its_accuracy_on_real_surgery(real_data, tmp_path, run_cli):
    def scored(name):
        frames, found = real_data / "frames" / name, tmp_path / "found.json"
        run_cli("segment", frames / "images", "--out", found)
        return score_file(real_data, frames, found)

    same_site, other_site = scored("test"), scored("other-site")
    assert same_site["map50"] >= 0.90
    assert same_site["miou"] >= 0.75
    for landmark, most_px in (("pupil", 2.9), ("phaco", 9), ("second_instrument", 17)):
        assert same_site["landmarks"][landmark]["found"] >= 0.9
        assert same_site["landmarks"][landmark]["mean_px"] < most_px
    assert min(other_site["classes"][name]["iou"] for name in ("pupil", "limbus")) >= 0.85
    assert other_site["any_instrument_iou"] >= 0.5


def test_only_its_own_output_is_replaced(tmp_path, run_cli):
    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((64, 64, 3), np.uint8))
    (labels := tmp_path / "instances.json").write_text('{"images": []}')
    assert run_cli("segment", tmp_path, "--out", labels)[0] == 2
    assert labels.read_text() == '{"images": []}'
    for _ in range(2):
        assert run_cli("segment", tmp_path, "--out", tmp_path / "found.json")[0] == 0
