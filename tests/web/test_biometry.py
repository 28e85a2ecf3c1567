import io

import openpyxl
import pytest

from phacobox.iol import Biometry

HEADER = (
    "patient_id,eye,al_mm,lt_mm,leq_mm,decentration_mm,decentration_axis_deg,tilt_deg,tilt_axis_deg"
)
ROWS = [
    "P-1,OD,23.5,4.5,4.2,0.2,180,5,193",
    "P-1,OS,24.5,4.5,4.2,0.2,0,5,347",
    "P-2,OD,2.35,4.5,4.2,0.2,180,5,193",
]


def make_table(suffix, lines=(HEADER, *ROWS)):
    content = io.BytesIO("\n".join(lines).encode())
    if suffix == "xlsx":
        workbook = openpyxl.Workbook()
        for line in lines:
            workbook.active.append(line.split(","))
        workbook.save(content := io.BytesIO())
    return io.BytesIO(content.getvalue()), f"clinic.{suffix}"


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_lens_page_predicts_each_row_of_a_table(site, suffix):
    page = site["Trainee"].post_form("/lens", table=make_table(suffix)).text
    depth_mm = 1.6122 + 0.0346 * 23.5 + 0.5799 * 4.2 + 0.4158 * -0.2
    assert f"{depth_mm:.2f}" in page and "Row 3, patient P-1" in page
    assert f"clinic.{suffix}" in page and "is it in cm?" in page and ".upload" not in page
    page = site["Trainee"].post_form("/lens", table=make_table(suffix), patient="p-2").text
    assert "Row 4" in page and "Row 3" not in page
    page = site["Trainee"].post_form("/lens", 400, table=make_table(suffix, ["a,b", "1,2"])).text
    assert f"clinic.{suffix}" in page and ".upload" not in page


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_case_takes_only_its_own_row_of_a_table(site, suffix):
    teacher, case_id = site["Teacher"], site.add_case(patient="p-1", eye="OS")
    teacher.post_form(f"/cases/{case_id}/biometry", table=make_table(suffix))
    assert Biometry.from_json(site.load_annotations(case_id).biometry).values["al_mm"] == 24.5
    for details, expected in (({"patient": "P-9"}, "no row"), ({}, "patient reference and eye")):
        url = f"/cases/{site.add_case(**details)}/biometry"
        message = teacher.post_rejected(url, table=make_table(suffix))
        assert expected in message and message.startswith(f"“clinic.{suffix}”")


def test_table_of_one_eye_needs_no_patient_column(site):
    case_id = site.add_case(patient="P-7")
    table = make_table("csv", [line.partition(",")[2] for line in (HEADER, ROWS[0])])
    site["Teacher"].post_form(f"/cases/{case_id}/biometry", table=table)
    assert site.load_annotations(case_id).eye == "OD"


def test_fellow_eye_cannot_replace_attached_biometry(site):
    case_id = site.add_case()
    url = f"/cases/{case_id}/biometry"
    site["Teacher"].post_form(url, eye="OD", w2w_mm="12")
    assert "right eye" in site["Teacher"].post_rejected(url, eye="OS", w2w_mm="11")
    annotations = site.load_annotations(case_id)
    assert (annotations.eye, annotations.limbus_mm) == ("OD", 12)
