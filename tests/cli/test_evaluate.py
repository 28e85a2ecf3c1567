import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from tests.surgery.complications.test_flags import NO, YES, build_observations

from phacobox.surgery.complications.flags import find_complications
from phacobox.surgery.complications.kinds import PROLAPSE
from phacobox.surgery.complications.verification_result import FlagVerification, VerificationResult
from phacobox.surgery.statistics import ConfusionMatrix, compute_wilson_interval

LABELS = "case,iris_prolapse\nfound,yes\nmissed,yes\nby-sam,no\nby-vlm,no\nclear,no\n"


def write_result(directory, look=None, vlm_kinds=(PROLAPSE,), technique="phaco", fps=5):
    observations = build_observations(
        *([(PROLAPSE, 3, 8, 2)] if look else []), duration_s=10, fps=fps
    )
    looks = [FlagVerification(PROLAPSE, 5.0, b"", *look)] if look else []
    found = find_complications(
        observations,
        [],
        VerificationResult("s", "v", looks=looks, sam_kinds=[PROLAPSE], vlm_kinds=list(vlm_kinds)),
    )
    rest = {"format": 1, "technique": technique, "eye_seen": True, "simulated": False}
    rest |= {"model": "m", "surgeon": None, "date": None, "metrics": [], "step_metrics": []}
    rest |= {"width_px": 960, "phacobox": "0", "backend": "", "notices": [], "duration_s": 10.0}
    rest |= {"frames_analysed": 50, "limbus_mm": 11.7, "limbus_measured": False}
    rest |= {"steps_given": False, "steps": []}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "result.json").write_text(json.dumps(rest | found.to_json()))


@pytest.fixture
def evaluate(run_cli, tmp_path):
    looks = {
        "found": (2, YES),
        "missed": None,
        "by-sam": (0, None),
        "by-vlm": (2, NO),
        "clear": None,
    }
    for name, look in looks.items():
        write_result(tmp_path / "cases" / name, look)

    def evaluate(labels, columns="stage found missed false_alarms cleared"):
        file, table = tmp_path / "labels.csv", tmp_path / "table.csv"
        file.write_text(labels)
        status, _, err = run_cli("evaluate", file, tmp_path / "cases", "--out", table)
        if status:
            return status, err
        rows = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
        return [" ".join(row[name] for name in columns.split()) for row in rows]

    return evaluate


def test_the_counts_after_each_stage(evaluate):
    assert evaluate(LABELS) == ["risk scores 1 1 2 1", "SAM 2 1 1 1 2", "VLM 1 1 0 3"]
    assert evaluate(LABELS, "sensitivity_pct specificity_pct f1_pct")[-1] == "50.0 100.0 66.7"


def test_labels_as_people_write_them(evaluate):
    typed = "Audit\n\nCase;Prolapse;PCR\nFOUND;Y;\nmissed;1;\nBy-Sam;No;\nby-vlm;FALSE;\nclear;0;\n"
    assert evaluate(typed)[-1] == "VLM 1 1 0 3"


def test_unqualified_vlm_has_its_own_row(evaluate, tmp_path):
    write_result(tmp_path / "cases" / "by-vlm", (2, NO), vlm_kinds=())
    assert evaluate(LABELS)[2:] == ["VLM 1 1 1 2", "VLM, had it a vote 1 1 0 3"]


def test_unmeasured_case_is_not_a_true_negative(evaluate, tmp_path):
    for name in ("missed", "clear"):
        write_result(tmp_path / "cases" / name, fps=1)
    assert evaluate(LABELS, "not_measured missed cleared")[-1] == "2 1 2"


def test_techniques_are_not_pooled(evaluate, tmp_path):
    write_result(tmp_path / "cases" / "clear", technique="msics")
    assert evaluate(LABELS, "technique cases")[::3] == ["msics 1", "phaco 4"]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (LABELS + "other,no\n", "row 7, column case: 'other' is not among"),
        (LABELS + "Found,no\n", "listed twice"),
        (LABELS.replace("missed,yes", "missed,maybe"), "'maybe' is not yes or no"),
        ("case,surgeon\nfound,A\n", "needs a column"),
        ("case,iris_prolapse\nfound,\n", "no case is labelled"),
    ],
)
def test_invalid_labels_are_rejected(evaluate, labels, cause):
    status, err = evaluate(labels)
    assert status == 2 and "labels.csv" in err and cause in err


def test_the_papers_row_for_iris_prolapse():
    table = ConfusionMatrix(found=9, missed=2, false_alarms=2, cleared=40)
    rates = table.sensitivity, table.specificity, table.f1
    assert [round(100 * rate.value, 1) for rate in rates] == [81.8, 95.2, 81.8]


@given(st.integers(0, 500), st.integers(1, 500))
def test_intervals_agree_with_scipy(hits, misses):
    expected = binomtest(hits, hits + misses).proportion_ci(method="wilson")
    assert compute_wilson_interval(hits, hits + misses)[1:] == pytest.approx(expected, abs=1e-6)
