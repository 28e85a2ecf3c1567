import io
import re

from phacobox.admin.rubrics import load_hospital_rubric

SCALE = {"name": "Ours", "lowest_score": "1", "highest_score": "5"}


def upload_rubric(site, table):
    file = io.BytesIO(table.encode()), "rubric.csv"
    site["Teacher"].post_form("/settings/rubric", rubric=file, **SCALE)
    return load_hospital_rubric(site.store)


def test_ratings_are_kept_and_charted_by_rubric_version(site):
    case_id, teacher = site.add_case(surgeon="Trainee"), site["Teacher"]
    for table, score in (("item\nFlow\n", 2), ("item\nTissue handling\n", 5), ("item\nFlow\n", 3)):
        rubric = upload_rubric(site, table)
        teacher.post_form(f"/cases/{case_id}/rating", rubric=rubric.version, score_0=score)
        teacher.post_form("/settings/rubric/remove")
    ratings = site.load_annotations(case_id).ratings
    assert {(x.rubric, x.scores[0].item, x.scores[0].score) for x in ratings} == {
        ("Ours", "Flow", 3),
        ("Ours (version 2)", "Tissue handling", 5),
    }
    rows = site.store.query("SELECT mean FROM case_ratings ORDER BY rubric")
    assert [row["mean"] for row in rows] == [3, 5]
    assert "Ours (version 2)" in teacher.get_text("/progress?surgeon=Trainee")


def test_level_columns_become_the_guide_and_other_columns_are_named(site):
    table = "Item,1 Novice,Competent (3),5 Expert,Weight,2019\nFlow,Stops often,,Fluent,2,x\n"
    assert upload_rubric(site, table).items[0].guide == "1 Novice: Stops often · 5 Expert: Fluent"
    assert re.search("not used: Weight, 2019", site["Teacher"].get_text("/settings/rubric"))
