import csv
import json
import os

import pytest
from tests.surgery.observation_builder import SyntheticCase

from phacobox.analysis.results import build_result
from phacobox.report.charts import plot_learning_curve
from phacobox.surgery.ratings import read_ratings

HEADER = "case,rater,entry,use,sculpting,rotation,cracking,centring\n"


def write_result(directory, sweep_px=40, **fields):
    stage = SyntheticCase(6, 10).add_steps(
        [("phaco", 0, 6, ["phaco", "second_instrument"])], sweep_px
    )
    result = build_result(stage.build_observations(), stage.compute_findings([("phaco", 0, 6)])) | {
        "surgeon": "A",
        "date": None,
    }
    directory.mkdir(parents=True)
    (directory / "result.json").write_text(json.dumps(result | fields))


def read_rows(file):
    return list(csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines()))


@pytest.fixture
def results(tmp_path):
    """Six cases whose paths shorten month by month, named in the opposite order."""
    for month in range(1, 7):
        write_result(tmp_path / f"all/case{7 - month}", 100 - 10 * month, date=f"2027-0{month}-01")
    return tmp_path / "all"


def test_learning_curves_are_ordered_by_date_and_grouped(results, tmp_path, run_cli):
    write_result(results / "other", technique="msics", surgeon="=A<b>")
    write_result(results / "drawn", simulated=True, surgeon=" a")
    write_result(results / "blank", eye_seen=False, metrics=[], step_metrics=[])
    status, _, notices = run_cli("compare", results, results / "case1", "--out", tmp_path)
    assert status == 0 and "no eye was found: 1" in notices
    table = [
        row
        for row in read_rows(tmp_path / "metrics.csv")
        if (row["step"], row["metric"]) == ("phaco", "tip_path_mm")
    ]
    assert [(row["case"], row["case_number"]) for row in table] == [
        ("other", "1"),
        *((f"case{7 - number}", str(number)) for number in range(1, 7)),
        ("drawn", "1"),
    ]
    assert float(table[1]["value"]) == pytest.approx(2 * 6 * 90 / 40, rel=0.04)  # both tips
    assert not table[0]["surgeon"].startswith("=")
    page = (tmp_path / "compare.html").read_text(encoding="utf-8")
    assert page.count("<h2>") == 3 and "SIMULATED" in page and "<b>" not in page


def test_ratings_give_correlations_and_agreement(results, tmp_path, run_cli):
    ratings = tmp_path / "ratings.csv"
    lines = [
        f"CASE{7 - month},{rater}," + ",".join(str(base + (item < month)) for item in range(6))
        for month in range(1, 7)
        for rater, base in (("R1", 2), ("R2", 3))
    ]
    ratings.write_text(HEADER + "\n".join(lines))
    assert run_cli("compare", results, "--out", tmp_path, "--ratings", ratings)[0] == 0
    found = {
        (row["landmark"], row["metric"]): row for row in read_rows(tmp_path / "correlations.csv")
    }
    path = found["phaco", "path_px"]
    assert (path["cases"], float(path["spearman_rho"])) == ("6", -1) and float(
        path["ci95_high"]
    ) > -0.9
    assert found["", "duration_s"]["spearman_rho"] == ""  # it never varied
    (pair,) = read_rows(tmp_path / "agreement.csv")
    assert float(pair["spearman_rho"]) == 1 and float(pair["mean_difference"]) == -1
    assert float(pair["icc"]) < 0.3  # the same order, but a whole point apart

    run_cli("compare", results, "--out", tmp_path)
    assert not (tmp_path / "correlations.csv").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + "case9,R,1,1,1,1,1,1", "not among the results"),
        (HEADER + "case1,R,1,1,6,1,1,1", "not a rating from 1 to 5"),
        ("case,rater,score\ncase1,R,2\ncase1,r,3", "rated twice"),
        ("case,rater,entry\ncase1,R,2", "no column for use"),
        (
            HEADER.replace("rotation", "rotating").replace("\n", ",score\n") + "case1,R" + ",2" * 7,
            "no column for rotation (unused columns: 'rotating', 'score')",
        ),
        (HEADER, "no ratings"),
    ],
)
def test_invalid_ratings_are_rejected(results, tmp_path, run_cli, text, cause):
    (tmp_path / "ratings.csv").write_text(text)
    status, _, error = run_cli(
        "compare", results, "--out", tmp_path / "o", "--ratings", tmp_path / "ratings.csv"
    )
    assert status == 2 and "ratings.csv" in error and cause in error


@pytest.mark.parametrize(
    "fields", [{"metrics": 3}, {"surgeon": 7}, {"step_metrics": [{"step": "all", "idle_s": "x"}]}]
)
def test_damaged_result_is_rejected(tmp_path, run_cli, fields):
    write_result(tmp_path / "case", **fields)
    status, _, error = run_cli("compare", tmp_path / "case", "--out", tmp_path)
    assert status == 2 and "result.json: not a Phacobox result" in error


def test_directory_without_results_is_rejected(tmp_path, run_cli):
    assert run_cli("compare", tmp_path, "--out", tmp_path)[0] == 2


def test_a_learning_curve_skips_what_was_not_measured_and_stays_small():
    chart = plot_learning_curve([("a", 60, "/a"), ("b", None, None), ("c", 30, None)], "duration_s")
    assert [dot[2:] for dot in chart.dots] == [("a: 1:00", "/a"), ("c: 0:30", None)]
    assert chart.dots[0][1] == 0 and chart.y.ticks[0] == "0:00"
    many = plot_learning_curve([(str(n), n % 97, None) for n in range(5000)], "tip_path_mm")
    assert len(many.dots) == 150 and many.paths["cloud"] and many.paths["line"]
    assert not plot_learning_curve([("a", None, None)], "idle_s").y.ticks


def test_pixels_are_compared_at_one_width_and_clips_are_not_whole_cases(tmp_path, run_cli):
    for n in range(1, 6):
        write_result(tmp_path / f"all/{n}", 50 - n, width_px=960 // n)
    (tmp_path / "r.csv").write_text("case,score\n" + "".join(f"{n},{n}\n" for n in range(1, 6)))
    _, _, notices = run_cli(
        "compare", tmp_path / "all", "--out", tmp_path, "--ratings", tmp_path / "r.csv"
    )
    found = {
        (row["landmark"], row["metric"]): row for row in read_rows(tmp_path / "correlations.csv")
    }
    assert float(found["phaco", "path_px"]["spearman_rho"]) == 1
    assert "part of an operation: 5" in notices
    assert "Whole case" not in (tmp_path / "compare.html").read_text(encoding="utf-8")


def test_each_rater_has_one_name(tmp_path):
    names = ["रीना", "रानी", "Jos\u00e9", "jose\u0301"]
    lines = [f"{'aaab'[index]},{name},3" for index, name in enumerate(names)]
    (file := tmp_path / "r.csv").write_text("\n".join(["case,Assessor,score", *lines]), "utf-8")
    assert read_ratings(file, ["a", "b"]) == {"a": dict.fromkeys(names[:3], 3), "b": {names[2]: 3}}


def test_directory_name_that_is_not_utf_8_is_compared(tmp_path, run_cli):
    write_result(tmp_path / "all" / os.fsdecode(b"caf\xe9"), surgeon="José")
    assert run_cli("compare", tmp_path / "all", "--out", tmp_path)[0] == 0
    row = read_rows(tmp_path / "metrics.csv")[0]
    assert (row["case"], row["surgeon"]) == ("caf\\xe9", "José")


def test_a_doubtful_step_is_left_out(results, tmp_path, run_cli):
    steps = [{"step": "phaco", "start_s": 0, "end_s": 6, "confidence": 0.5}]
    write_result(results / "doubtful", steps=steps)
    assert run_cli("compare", results, "--out", tmp_path)[0] == 0
    rows = read_rows(tmp_path / "metrics.csv")
    assert {row["step"] for row in rows if row["case"] == "doubtful"} == {"all"}
    page = (tmp_path / "compare.html").read_text(encoding="utf-8")
    assert "With a doubtful step" in page and "<title>doubtful:" not in page
