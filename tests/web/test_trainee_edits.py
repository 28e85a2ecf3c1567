"""Edits that need a teacher."""

import pytest

from phacobox.storage.annotations import ANNOTATIONS_FILE, FlagReview

STEPS = {"step": "phaco", "start": "10", "end": "30"}
BIOMETRY = {"eye": "OD", "w2w_mm": "12"}


@pytest.mark.parametrize(
    ("path", "form", "overwrites"),
    [
        ("steps", STEPS, [("steps", STEPS | {"end": "20"}), ("steps/reset", {})]),
        ("star", {"starred": "yes"}, [("star", {"starred": "no"})]),
        ("operators", {"phaco": "Fellow"}, [("operators", {"phaco": ""})]),
        (
            "biometry",
            BIOMETRY,
            [("biometry", BIOMETRY | {"w2w_mm": "11"}), ("biometry/remove", {})],
        ),
    ],
)
def test_trainee_can_undo_own_entry_but_not_a_teachers(site, path, form, overwrites):
    case_id = site.add_case(surgeon="Trainee")
    url, trainee = f"/cases/{case_id}", site["Trainee"]
    trainee.post_form(f"{url}/{path}", **form)
    trainee.post_form(f"{url}/{overwrites[-1][0]}", **overwrites[-1][1])
    site["Teacher"].post_form(f"{url}/{path}", **form)
    before = site.load_annotations(case_id)
    for other_path, other_form in overwrites:
        assert "only a teacher" in trainee.post_rejected(f"{url}/{other_path}", 403, **other_form)
    assert site.load_annotations(case_id) == before


def test_trainee_cannot_change_steps_that_a_teacher_saved_unchanged(site):
    case_id = site.add_case(surgeon="Trainee")
    url, trainee = f"/cases/{case_id}/steps", site["Trainee"]
    trainee.post_form(url, **STEPS)
    site["Teacher"].post_form(url, **STEPS)
    for form in (STEPS, STEPS | {"end": "20"}):
        trainee.post_rejected(url, 403, **form)
    assert site.load_annotations(case_id).steps_by_teacher


def test_star_of_unknown_author_needs_a_teacher(site):
    case_id = site.add_case(surgeon="Trainee")
    file = site.store.get_case_directory(case_id).path / ANNOTATIONS_FILE
    file.write_text('{"surgeon": "Trainee", "starred": true}')
    site["Trainee"].post_rejected(f"/cases/{case_id}/star", 403, starred="no")


def test_trainee_cannot_move_a_complication_out_of_their_rate(site):
    steps = site.load_result(site.add_case())["steps"]
    phaco = next(step for step in steps if step["step"] == "phaco")
    time_s = (phaco["start_s"] + phaco["end_s"]) / 2
    review = FlagReview(kind="capsule_rupture", verdict="confirmed", start_s=time_s, end_s=time_s)
    following = steps[steps.index(phaco) + 1]
    case_id = site.add_case(surgeon="Trainee", reviews=[review])
    url, trainee = f"/cases/{case_id}", site["Trainee"]

    def make_steps_form(boundary_s):
        edited = {"phaco": {"end_s": boundary_s}, following["step"]: {"start_s": boundary_s}}
        rows = [step | edited.get(step["step"], {}) for step in steps]
        times = {end: [f"{row[f'{end}_s']:.3f}" for row in rows] for end in ("start", "end")}
        return {"step": [row["step"] for row in rows], **times}

    trainee.post_form(f"{url}/operators", **{following["step"]: "Fellow"})
    trainee.post_form(f"{url}/steps", **make_steps_form(time_s + 1))
    for path, form in (
        ("operators", {"phaco": "Fellow"}),
        ("steps", make_steps_form(time_s - 1)),
        ("steps", {"step": "phaco", "start": "1", "end": "40"}),  # It would become a clip.
        ("details", {"technique": "msics"}),
    ):
        assert "needs a teacher" in trainee.post_rejected(f"{url}/{path}", 403, **form)
    assert "1 of 1;" in trainee.get_text("/progress")
    site["Teacher"].post_form(f"{url}/operators", phaco="Fellow")
    assert "0 of 1;" in trainee.get_text("/progress")
