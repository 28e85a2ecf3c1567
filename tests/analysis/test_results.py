import csv
import json

import pytest
from tests.surgery.observation_builder import CENTRE, ROUTINE, SyntheticCase

from phacobox.analysis.results import build_result, write_results
from phacobox.errors import InputError
from phacobox.surgery.findings import find
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import read_result


def test_result_is_reproducible_from_stored_observations(tmp_path):
    case = SyntheticCase(400, 4).add_steps(ROUTINE)
    observations = case.build_observations(notices=["The video is cut short."])
    result = write_results(
        tmp_path, observations, find(observations), surgeon="A", date="2027-01-31"
    )
    assert result == read_result(tmp_path / "result.json")
    assert (result["duration_s"], result["frames_analysed"], result["flags"]) == (400, 1600, [])
    assert (result["model"], result["backend"], result["simulated"]) == (
        "test-model",
        "none",
        False,
    )
    assert result["notices"] == ["The video is cut short."]
    (phaco,) = (step for step in result["steps"] if step["step"] == "phaco")
    assert (phaco["start_s"], phaco["end_s"]) == (100, 195) and phaco["confidence"] >= 0.8
    assert {"step", "landmark", "path_px", "max_speed_px_s", "covered_area_pct"} < set(
        result["metrics"][0]
    )
    stored = Observations.load(tmp_path / "observations.npz")
    rewritten = write_results(
        tmp_path / "again", stored, find(stored), surgeon="A", date="2027-01-31"
    )
    assert rewritten == result
    assert not list(tmp_path.glob(".*"))


def test_tracks_have_one_row_per_detected_landmark(tmp_path):
    case = SyntheticCase(1, 10)
    case.show("blade", CENTRE + 10.25j, case.times_s == 0.5)
    write_results(tmp_path, case.build_observations(), case.compute_findings())
    header, *rows = csv.reader((tmp_path / "tracks.csv").read_text().splitlines())
    assert header == ["time_s", "landmark", "x_px", "y_px", "angle_deg"] and len(rows) == 21
    assert [float(row[0]) for row in rows] == sorted(float(row[0]) for row in rows)
    blade = next(row for row in rows if row[1] == "blade")
    assert [float(blade[column]) for column in (0, 2, 3, 4)] == [0.5, 479.5, 279.75, 270]


def test_a_video_without_an_eye_has_no_metrics(tmp_path):
    case = SyntheticCase(2).hide("limbus", slice(None))
    result = write_results(tmp_path, case.build_observations(), case.compute_findings())
    assert not result["eye_seen"] and result["metrics"] == result["steps"] == result["flags"] == []
    assert len((tmp_path / "tracks.csv").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "damaged"),
        ("[]", "damaged"),
        ("[" * 10**5, "damaged"),
        (json.dumps({"format": 99}), "newer"),
    ],
    ids=["empty", "a list", "nested", "newer"],
)
def test_invalid_result_is_rejected(tmp_path, text, cause):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(InputError, match=f"result.json.*{cause}"):
        read_result(tmp_path / "result.json")


@pytest.mark.parametrize(
    "change",
    [
        {"duration_s": "400"},
        {"technique": "laser"},
        {"width_px": 0},
        {"flags": [{"kind": "iris_prolapse"}]},
        {"steps": [{"step": "lunch", "start_s": 0, "end_s": 1}]},
        {"step_metrics": [{"step": "all", "idle_s": "long"}]},
        {"metrics": [{"step": "all", "path_px": float("nan")}]},
    ],
    ids=str,
)
def test_result_is_validated_and_keeps_unknown_fields(tmp_path, change):
    case, file = SyntheticCase(2), tmp_path / "result.json"
    result = build_result(case.build_observations(), case.compute_findings(), added_later=1)
    file.write_text(json.dumps(result))
    assert read_result(file) == result
    file.write_text(json.dumps(result | change))
    with pytest.raises(InputError, match="damaged"):
        read_result(file)
