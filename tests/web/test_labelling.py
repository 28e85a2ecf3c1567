import io
import json
import zipfile

import cv2
import numpy as np
import pytest

from phacobox.cases import editing
from phacobox.cases.retention import remove_video
from phacobox.config.loader import save_config
from phacobox.datasets.coco_reader import read_labelled_frames
from phacobox.labelling.frame_store import FrameStore

PATIENT = "MRN-778899"


def list_frames(site):
    return FrameStore(site.store).list_frames()


def extract_frame(site, case_id, at):
    return site["Teacher"].post_form(f"/cases/{case_id}/label", at=at).json["location"]


def finish_frame(site, address, **rows):
    """Each mask is a band of whole rows."""
    width, height = FrameStore(site.store).load_frame(address.rpartition("/")[2]).label.size
    masks = {
        name: [a * width, (b - a) * width, (height - b) * width] for name, (a, b) in rows.items()
    }
    return site["Teacher"].post_form(address, masks=json.dumps(masks)).json["location"]


def get_mask_rows(masks):
    return {name: np.flatnonzero(mask.any(axis=1)).tolist() for name, mask in dict(masks).items()}


def export_labels(site, frames="done", **fields):
    with site["Teacher"].post_form("/labels/export", frames=frames, **fields) as response:
        return response.data


def upload_labels(site, content, status=200):
    answer = (
        site["Teacher"]
        .post_form("/labels/import", status, labels=(io.BytesIO(content), "cvat.zip"))
        .json
    )
    return answer.get("error") or site.list_events()[-1].detail


def make_zip(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def make_coco(
    name="theatre/a.png", size=(80, 60), label="Pupil", shape=([10, 10, 30, 10, 30, 20, 10, 20],)
):
    images = [{"id": 1, "file_name": name, "width": size[0], "height": size[1], "surgery": PATIENT}]
    labels = (
        [{"image_id": 1, "category_id": 7, "segmentation": shape, "iscrowd": 1}] if shape else []
    )
    return json.dumps(
        {"images": images, "categories": [{"id": 7, "name": label}], "annotations": labels}
    ).encode()


IMAGE_MEMBER = {
    "images/train/theatre/a.png": cv2.imencode(".png", np.zeros((60, 80, 3), np.uint8))[1].tobytes()
}


def test_proposed_frames_export_as_training_set(site, tmp_path):
    teacher = site["Teacher"]
    assert "no analysed case" in teacher.post_rejected("/labels/propose", number_of_frames=2)
    cases = [site.add_case(patient=PATIENT), site.add_case()]
    teacher.post_form("/labels/propose", number_of_frames=3)
    proposed = list_frames(site)
    assert {frame.case_id for frame in proposed} == set(cases) and len(proposed) == 3
    assert any(frame.label.masks for frame in proposed)  # the model's draft
    first, second, third = (f"/labels/frames/{frame.name}" for frame in proposed)
    assert first in teacher.get_text("/labels") and "Clear this mask" in teacher.get_text(first)

    assert finish_frame(site, first, limbus=(10, 14), pupil=(12, 16), blade=(13, 14)) == second
    assert teacher.post_form(f"{second}/discard").json["location"] == third
    assert (
        teacher.get(f"{second}/picture.jpg").status_code == 404
        and not proposed[1].image_path.exists()
    )
    site["Engineer"].post_form("/settings/input/regions", left=40, top=40, width=20, height=20)
    site["Engineer"].post_form("/settings/input/regions")  # it still holds for these cases
    content = export_labels(site, identified="yes")

    zipfile.ZipFile(io.BytesIO(content)).extractall(tmp_path / "coco")
    [frame] = read_labelled_frames(tmp_path / "coco")  # and no draft
    assert get_mask_rows(frame.masks) == {
        "pupil": [12, 14, 15],
        "limbus": [10, 11, 12, 14, 15],
        "blade": [13],
    }
    height, width = frame.rgb.shape[:2]
    middle = (
        slice(round(height * 0.42), round(height * 0.58)),
        slice(round(width * 0.42), round(width * 0.58)),
    )
    assert frame.rgb[middle].max() < 8 < proposed[0].read_rgb()[middle].mean()
    text = (tmp_path / "coco/annotations/instances_default.json").read_text()
    assert not any(private in text for private in (*cases, PATIENT, "Teacher", "2026-"))
    assert (site.list_events()[-1].action, site.list_events()[-1].case_id) == (
        "exported frames with their labels",
        proposed[0].case_id,
    )
    assert upload_labels(site, export_labels(site, "proposed")) in (
        "1 frame unchanged",
        "1 frame left out, unlabelled",
    )
    assert [frame.label.state for frame in list_frames(site)] == ["done", "discarded", "proposed"]


def test_only_teachers_access_frames(site):
    case_id = site.add_case(surgeon="Trainee", example=True)
    address = extract_frame(site, case_id, "0:20")
    for name in ("Engineer", "Trainee"):
        for url in ("/labels", address, f"{address}/picture.jpg"):
            assert site[name].get(url).status_code == 403
        for url in (address, f"{address}/click", "/labels/export", f"/cases/{case_id}/label"):
            site[name].post_form(url, 403)
    assert site["Teacher"].get(f"{address}/picture.jpg?small").mimetype == "image/jpeg"
    assert site.list_events()[-1][1:4] == ("Teacher", "viewed frames to label", case_id)


def test_frames_follow_case_split_and_deletion(site):
    case_id, other = site.add_case(), site.add_case()
    for owner, at in ((case_id, "5"), (case_id, "40"), (other, "10")):
        finish_frame(site, extract_frame(site, owner, at), pupil=(1, 2))
    extract_frame(site, other, "20")
    content = export_labels(site)
    remove_video(site.store, other)
    early, late = editing.split_case(site.store, case_id, 20)
    cut_s = site.store.get_case_directory(early).load_case().duration_s
    times_s = {frame.case_id: frame.label.time_s for frame in list_frames(site)}
    assert (
        times_s == pytest.approx({early: 5, late: 40 - cut_s, other: 10})
        and len(list_frames(site)) == 3
    )

    site.store.delete_case(late), site.store.delete_case(other)

    assert sorted(upload_labels(site, content).split("; ")) == [
        "1 frame unchanged",
        "2 frames left out, deleted",
    ]
    assert [file.parents[1].name for file in site.store.data_directory.rglob("*.jpg")] == [early]


def test_draft_imported_after_retention_belongs_to_its_case(site):
    finish_frame(site, extract_frame(site, case_id := site.add_case(), "20"), pupil=(1, 2))
    content, [frame] = export_labels(site), list_frames(site)
    frame.label.model_copy(update={"state": "proposed"}).save(frame.image_path.with_suffix(".json"))
    remove_video(site.store, case_id)
    assert upload_labels(site, content) == "1 frame added"
    assert [frame.case_id for frame in list_frames(site)] == [case_id]


def test_importing_unmodified_draft_changes_nothing(site):
    fixed, gone = site.add_case(), site.add_case()
    address, _ = extract_frame(site, fixed, "20"), extract_frame(site, gone, "20")
    drafts = export_labels(site, "proposed")
    finish_frame(site, address, pupil=(1, 2))
    remove_video(site.store, gone)
    assert sorted(upload_labels(site, drafts).split("; ")) == [
        "1 frame left out, in conflict",
        "1 frame left out, unlabelled",
    ]
    assert [get_mask_rows(frame.decode_masks()) for frame in list_frames(site)] == [{"pupil": [1]}]


def test_no_model_runs_during_an_operation(site, service):
    address = extract_frame(site, case_id := site.add_case(), "20")
    service.status.live.operating = True
    for url in (f"{address}/prepare", "/labels/propose", f"/cases/{case_id}/label"):
        assert "during an operation" in site["Teacher"].post_rejected(
            url, 409, at=1, number_of_frames=1
        )
    finish_frame(site, address, pupil=(1, 2))


def test_cvat_corrections_import_without_images(site):
    extract_frame(site, site.add_case(), "20")
    [frame], names = (
        list_frames(site),
        zipfile.ZipFile(io.BytesIO(export_labels(site, "proposed", identified="yes"))).namelist(),
    )
    name, (width, height) = names[0].rpartition("/")[2], frame.label.size
    assert (
        upload_labels(site, make_coco(name, (width, height), shape=()))
        == "1 frame left out, unlabelled"
    )
    assert "not of its size" in upload_labels(site, make_coco(name), 400)
    plain_rle = {"size": [height, width], "counts": [3, 2, width * height - 5]}
    labels = make_coco(name, (width, height), "Second instrument", plain_rle)
    assert (
        upload_labels(site, make_zip({"annotations/instances_Train.json": labels}))
        == "1 frame updated"
    )
    [frame] = list_frames(site)
    assert frame.label.state == "done" and get_mask_rows(frame.decode_masks()) == {
        "second_instrument": [3, 4]
    }


def test_external_frames_are_imported(site):
    content = make_zip({"annotations/instances_default.json": make_coco(), **IMAGE_MEMBER})
    assert upload_labels(site, content) == "1 frame added"
    assert upload_labels(site, content) == "1 frame unchanged"
    [frame] = list_frames(site)
    assert (
        get_mask_rows(frame.decode_masks())["pupil"] == list(range(10, 20))
        and PATIENT not in frame.label.surgery
    )
    assert "(imported)" in site["Teacher"].get_text("/labels")
    site["Teacher"].post_form(f"/labels/frames/{frame.name}/discard")
    assert not list_frames(site) and not frame.image_path.exists()


def test_bad_input_changes_nothing(site):
    short = {"size": [60, 80], "counts": [3, 2]}
    good = {"instances_a.json": make_coco(), **IMAGE_MEMBER}
    for content, text in (
        (b"no labels", "not a COCO file"),
        (make_coco(), "images must be in the ZIP file"),
        (make_zip(IMAGE_MEMBER), "instances*.json"),
        (make_zip(good).replace(b"category_id", b"CATEGORY_ID"), "damaged"),
        (make_zip(good | {"instances_b.json": make_coco(label="iris")}), "unknown class 'iris'"),
        (make_zip(good | {"instances_b.json": make_coco(shape=short)}), "do not fill"),
        (
            make_zip(good | {"instances_b.json": make_coco(size=(99999, 99999))}),
            "limits for a frame",
        ),
        (
            make_zip(good | {"instances_b.json": make_coco("b.png"), "b.png": "?"}),
            "b.png: cannot be read",
        ),
    ):
        assert text in upload_labels(site, content, 400)
        assert not list_frames(site)
    address = extract_frame(site, site.add_case(), "20")
    for masks in (
        "",
        "[]",
        '{"pupil": [1]}',
        '{"iris": []}',
        '{"pupil": "x"}',
        '{"pupil": [1e99]}',
    ):
        assert "mask data is invalid" in site["Teacher"].post_rejected(address, masks=masks)
    save_config(site.store.data_directory, {"second_look": {"sam": "off"}})
    assert "switched off" in site["Teacher"].post_rejected(f"{address}/prepare")
    assert list_frames(site)[0].label.state == "proposed"
