import argparse
import csv
import json
import re

import openpyxl
import pytest

from phacobox.cli.analyze import load_biometry_options
from phacobox.cli.arguments.analysis import add_biometry_options
from phacobox.errors import InputError
from phacobox.iol.columns import BiometrySources
from phacobox.iol.quantities import CORE_QUANTITIES, OPTIONAL_QUANTITIES, POSTOPERATIVE_QUANTITIES
from phacobox.iol.simulation import simulate_eyes
from phacobox.iol.table_reader import BiometryTable
from phacobox.tables import write_csv

HEADER = "eye,al_mm,lt_mm,leq_mm,decentration_mm,decentration_axis_deg,tilt_deg,tilt_axis_deg"
RIGHT, LEFT = "OD,23.5,4.6,4.3,0.2,180,5,193", "OS,25.125,4.2,4.6,0.3,40,6,347"
ADDED = [
    "iol_decentration_x_mm",
    "iol_decentration_y_mm",
    "iol_tilt_x_deg",
    "iol_tilt_y_deg",
    "iol_equator_mm",
]
EXPECTED = [
    ["-0.1252", "0.0675", "-4.8275", "-1.5821", "4.8357"],
    ["0.1282", "0.1699", "5.5638", "-1.003", "5.0535"],
]
IOLMASTER = """IOLMaster 700 export

Pat_ID;Acquisition_Date;Eye_Side;AL;R1;R2;ACD;AQD;LT;CCT;W2W
007;01.02.2024;OD;23,5;7,81;7,7;3,1;2,55;4,7;0,55;11,9
007;01.02.2024;OS;25,125;7,8;7,6;3,2;2,66;4,3;0,54;12,1
"""
CASIA = """Nr,Auge,Dicke,Equator,Dec,Dec Ax,Tilt,Tilt Ax,CCT,ACD[Endo.]
007,L,4.2,4.6,0.3,40,6,347,530,2.6
007,R,4.6,4.3,0.2,180,5,193,540,2.5
"""
MAPPING = """name,heading
patient_id,Nr
eye,Auge
lt_mm,Dicke
leq_mm,Equator
decentration_mm,Dec
decentration_axis_deg,Dec Ax
tilt_axis_deg,Tilt Ax
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def save(directory):
    def write(name, *lines):
        (directory / name).write_text("\n".join(lines), encoding="utf-8")
        return directory / name

    return write


@pytest.fixture
def predict(run_cli, directory):
    def run(*arguments):
        status, _, err = run_cli("iol", "predict", *arguments, "--out", "out.csv")
        out = directory / "out.csv"
        rows = list(csv.DictReader(out.read_text("utf-8").splitlines())) if out.exists() else None
        return status, err, rows

    return run


def get_predictions(rows):
    return [[row[name] for name in ADDED] for row in rows]


def test_output_columns_and_values(save, predict):
    status, err, rows = predict(save("in.csv", f"{HEADER},note", f"{RIGHT},=1+1", f"{LEFT},-2"))
    assert (status, err, get_predictions(rows)) == (0, "", EXPECTED)
    assert list(rows[0])[:14] == [*HEADER.split(","), "note", *ADDED]
    assert [row["note"] for row in rows] == ["'=1+1", "-2"]


def test_format_variants_give_the_same_output(save, predict):
    clean = predict(save("in.csv", HEADER, RIGHT, LEFT))
    european = f"{HEADER.upper()}\n{RIGHT}\n\n{LEFT}".replace(",", ";").replace(".", ",")
    european = european.replace("OD", "r").replace("OS", "Left").replace(";193", ";193°")
    assert predict(save("in.csv", "Our eyes, 2024", european)) == clean
    book = openpyxl.Workbook()
    book.active.append(["Our eyes"])
    book.active.append(HEADER.split(","))
    for side, *numbers in (RIGHT.split(","), LEFT.split(",")):
        book.active.append([side, *map(float, numbers)])
    book.save("in.xlsx")
    assert predict("in.xlsx") == clean


def test_its_own_output_can_be_predicted_again(save, predict, directory):
    first = predict(save("in.csv", HEADER, RIGHT, LEFT))
    assert predict((directory / "out.csv").rename("again.csv")) == first


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("OD", "", "column eye: no side"),
        ("OD", "OU", "column eye: 'OU' is not a side"),
        ("OD", "1", "column eye: '1' is not a side"),
        ("OD", "R?", "column eye: 'R?' is not a side"),
        ("23.5", "23500", "column al_mm: 23500 is impossible: axial length is 14 to 40 mm; is it"),
        ("23.5", "23.5 cm", "column al_mm: '23.5 cm' is not a number"),
        ("4.6", "---", "column lt_mm: no value"),
        ("0.2", "-0.2", "column decentration_mm: -0.2 is impossible"),
        ("193", "400", "column tilt_axis_deg: 400 is impossible"),
        ("23.5", "23,5", "more cells than headings"),
    ],
)
def test_a_bad_row_is_reported_and_kept(save, predict, old, new, message):
    status, err, rows = predict(save("in.csv", "Title", HEADER, RIGHT.replace(old, new), LEFT))
    assert status == 2
    assert re.search(rf"in\.csv, row 3[,:] {re.escape(message)}", err)
    assert get_predictions(rows) == [[""] * 5, EXPECTED[1]]
    assert message in rows[0]["iol_problem"]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([HEADER], "no rows"),
        ([HEADER.replace("eye", "case"), RIGHT], "no column eye"),
        ([HEADER.replace("leq_mm", "leq_um"), RIGHT], "no column for leq_mm"),
        ([HEADER, RIGHT.replace("OD", "both")], "nothing was written"),
        ([HEADER, *(RIGHT.replace("193", f"3.{n}") for n in range(1, 6))], "radians"),
    ],
)
def test_an_unusable_table_writes_nothing(save, predict, lines, cause):
    status, err, rows = predict(save("in.csv", *lines))
    assert (status, rows) == (2, None)
    assert "in.csv" in err and cause in err


def test_the_input_is_never_overwritten(save, run_cli):
    table = save("in.csv", HEADER, RIGHT)
    assert run_cli("iol", "predict", table, "--out", "in.csv")[0] == 2
    assert table.read_text() == f"{HEADER}\n{RIGHT}"


@pytest.fixture
def joined(save, predict):
    def run(casia=CASIA, mapping=MAPPING):
        tables = save("z.csv", IOLMASTER), "--casia", save("c.csv", casia)
        return predict(*tables, "--mapping", save("m.csv", mapping))

    return run


def test_an_iolmaster_export_joins_a_casia_table(joined):
    status, err, rows = joined(CASIA + CASIA.splitlines()[1])
    assert (status, err, get_predictions(rows)) == (0, "", EXPECTED)
    kept = ("Pat_ID", "Acquisition_Date", "R1", "LT", "lt_mm")
    assert [rows[0][name] for name in kept] == ["007", "01.02.2024", "7.81", "4.7", "4.6"]


def test_casia_units_are_converted(save):
    sources = BiometrySources(
        save("z.csv", IOLMASTER), save("c.csv", CASIA), None, save("m.csv", MAPPING)
    )
    values = BiometryTable(sources, CORE_QUANTITIES, OPTIONAL_QUANTITIES).eyes.values
    assert [values[name].tolist() for name in OPTIONAL_QUANTITIES] == [
        [0.54, 0.53],
        [3.04, 3.13],
        [11.9, 12.1],
    ]


@pytest.mark.parametrize(
    ("casia", "messages"),
    [
        (CASIA.replace("007,R", "7,R"), ["z.csv, row 4: no row of", "Not used: .*c.csv, row 3"]),
        (CASIA + "007,R,4.5,4.3,0.2,180,5,193,540,2.5", ["z.csv, row 4: rows 3 and 4 of"]),
        (CASIA.replace("007,R", "1.2E+11,R"), ["Not used: .*c.csv, row 3, column Nr: .*rounded"]),
        (CASIA.replace("4.3", "43"), ["c.csv, row 3, column Equator: 43 is impossible"]),
        (CASIA.replace("007,R", "007,"), ["Not used: .*c.csv, row 3, column Auge: no side"]),
    ],
)
def test_ambiguous_join_is_rejected(joined, casia, messages):
    status, err, rows = joined(casia)
    assert (status, get_predictions(rows)) == (2, [[""] * 5, EXPECTED[1]])
    assert all(re.search(message, err) for message in messages)


@pytest.mark.parametrize(
    ("mapping", "cause"),
    [
        (MAPPING.replace("Dicke", "Dike"), "lt_mm is mapped to 'Dike'"),
        (MAPPING + "thickness,Dicke", "row 9, column name: 'thickness' is not among"),
        (MAPPING + "lt_mm,Dec", "mapped twice"),
        (MAPPING.replace("Equator", "Dicke"), "'Dicke' is already mapped to lt_mm"),
    ],
)
def test_invalid_mapping_is_rejected(joined, mapping, cause):
    status, err, rows = joined(mapping=mapping)
    assert (status, rows) == (2, None)
    assert cause in err


def test_the_report_draws_each_eye_with_its_own_sides(save, predict, directory):
    predict(save("in.csv", f"patient,{HEADER}", f"<b>,{RIGHT}", f"b,{LEFT}"), "--report", "r.html")
    body = (directory / "r.html").read_text("utf-8").split("<body>")[1]
    right, left = body.split("<article")[1:]
    assert "patient &lt;b&gt;" in right
    assert "◂ Temporal" in right and "Nasal ▸" in right and "◂ Nasal" not in right
    assert "◂ Nasal" in left and "Temporal ▸" in left and "Nasal ▸" not in left
    # Both implants sit temporally and above the centre, where y is negative in SVG.
    for page, sign in ((right, -1), (left, 1)):
        x, y = re.search(r'class="predicted"[^>]*translate\((\S+) (\S+)\)', page).groups()
        assert float(x) * sign > 0 > float(y)
    assert " style=" not in body and "<script" not in body


def test_biometry_for_a_case(save):
    def attach(*arguments):
        add_biometry_options(parser := argparse.ArgumentParser())
        return load_biometry_options(parser.parse_args([str(each) for each in arguments]))

    assert attach() == (None, {})
    both = save("in.csv", f"{HEADER},WTW", f"{RIGHT},11.5", f"{LEFT},")
    w2w, extra = attach("--biometry", both, "--eye", "right")
    assert (w2w, extra["lens"]["equator"]["depth"]) == (11.5, 4.8357)
    assert attach("--biometry", both, "--eye", "OS")[0] is None
    w2w, extra = attach("--biometry", save("z.csv", IOLMASTER), "--patient", "007", "--eye", "OS")
    assert (w2w, extra["lens"]) == (12.1, None)
    blank = save("blank.csv", f"{HEADER},WTW", f"{RIGHT},11.5", "OS,25.1,4.2,,,,,,12.2")
    w2w, extra = attach("--biometry", blank, "--eye", "OS")
    assert (w2w, extra["lens"]) == (12.2, None)
    with pytest.raises(InputError, match="rows 2 and 3 could each be this eye"):
        attach("--biometry", both)
    with pytest.raises(InputError, match="no row has this patient"):
        attach("--biometry", "z.csv", "--patient", "8")


def simulate_rows(count):
    header, rows = simulate_eyes(count, "linear").to_table()
    return [dict(zip(header, row, strict=True)) for row in rows]


def save_rows(file, rows):
    write_csv(file, list(rows[0]), [list(row.values()) for row in rows])
    return file


def test_fit_then_predict_with_its_model(run_cli, predict, directory):
    rows = [row | {"weak_zonules": "no"} for row in simulate_rows(90)]
    rows[0]["al_mm"], rows[1]["weak_zonules"], rows[2]["w2w_mm"] = "<long>", "yes", ""
    table = save_rows(directory / "in.csv", rows)
    status, _, err = run_cli("iol", "fit", table, "--out", "fit")
    assert status == 2 and "row 2, column al_mm" in err and not (directory / "fit").exists()

    options = "--skip-bad-rows", "--method", "network", "--name", "<Ours>"
    assert run_cli("iol", "fit", table, "--out", "fit", *options)[0] == 0
    report = (directory / "fit/report.html").read_text("utf-8")
    for shown in (
        "SIMULATED",
        "&lt;Ours&gt; · 88 eyes",
        "&lt;long&gt;",
        "Left out for weak zonules",
    ):
        assert shown in report
    assert "Not a candidate: white-to-white, missing in 1 of 88 eyes" in report
    assert report.count("<svg") == 14 and not re.search(r"\bnan\b", report)
    model = json.loads((directory / "fit/model.json").read_text())
    assert {part["method"] for part in model["parts"].values()} == {"network"}

    new = simulate_rows(300)[100:]
    status, _, predicted = predict(
        save_rows(directory / "new.csv", new), "--model", "fit/model.json"
    )
    misses = [
        abs(float(row["iol_equator_mm"]) - eye["post_acd_mm"] - eye["post_lt_mm"] / 2)
        for row, eye in zip(predicted, new, strict=True)
    ]
    assert status == 0 and sum(misses) / len(misses) < 0.2
    assert "simulated" in predicted[0]["iol_model"]


def test_a_fit_to_eyes_that_never_vary_gives_a_usable_model(run_cli, predict, directory):
    rows = [simulate_rows(1)[0] | {"patient_id": patient} for patient in range(50)]
    assert run_cli("iol", "fit", save_rows(directory / "in.csv", rows), "--out", "fit")[0] == 0
    _, _, predicted = predict("in.csv", "--model", "fit/model.json")
    assert float(predicted[0]["iol_tilt_deg"]) == pytest.approx(rows[0]["post_tilt_deg"])


def test_a_scan_after_surgery_may_have_the_same_headings(save):
    mapping = MAPPING + "\n".join(
        f"post_{line}" for line in [*MAPPING.splitlines()[5:], "lt_mm,Dicke", "tilt_deg,Tilt"]
    )
    after = CASIA.replace("R,4.6", "R,0.8").replace("L,4.2", "L,0.7").replace(",2.5", ",4")
    sources = BiometrySources(
        save("z.csv", IOLMASTER),
        save("c.csv", CASIA),
        save("a.csv", after),
        save("m.csv", mapping, "post_aqd_mm,ACD[Endo.]"),
    )
    cohort = BiometryTable(
        sources, (*CORE_QUANTITIES, *POSTOPERATIVE_QUANTITIES), OPTIONAL_QUANTITIES
    )
    first = [cohort.eyes.values[name][0] for name in ("lt_mm", "post_lt_mm", "post_acd_mm")]
    assert (cohort.row_errors, first) == ({}, [4.6, 0.8, 4.54])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows[:60], "too few eyes: 60 usable, from 45 patients"),
        (lambda rows: [*rows, rows[5]], "row 7: a later row has this patient and eye"),
        (lambda rows: [rows[0] | {"patient_id": ""}, *rows[1:]], "row 2: no patient ID"),
        (lambda rows: [dict(list(row.items())[1:]) for row in rows], "--one-eye-per-patient"),
        (lambda rows: [dict(list(row.items())[:-1]) for row in rows], "no column for post_acd_mm"),
    ],
)
def test_invalid_training_table_is_rejected(run_cli, directory, change, cause):
    table = save_rows(directory / "in.csv", change(simulate_rows(100)))
    status, _, err = run_cli("iol", "fit", table, "--out", "fit")
    assert status == 2 and cause in err
