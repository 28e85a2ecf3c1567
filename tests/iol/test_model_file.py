import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

from phacobox.errors import InputError
from phacobox.iol import PUBLISHED_MODEL, Biometry, parse_model, predict_eye, validate_form
from phacobox.iol.model import Regression
from phacobox.iol.model_file import serialise_model
from phacobox.iol.quantities import CORE_QUANTITIES

VALUES = dict(zip(CORE_QUANTITIES, (24, 4.5, 4.3, 0.2, 180, 5, 193), strict=True))


def round_trip_with_changes(target, **changes):
    parts = PUBLISHED_MODEL.parts | {target: replace(PUBLISHED_MODEL.parts[target], **changes)}
    return parse_model(serialise_model(replace(PUBLISHED_MODEL, parts=parts)).encode(), "m.json")


def test_a_file_in_format_1_keeps_its_meaning():
    vector = {
        "method": "linear",
        "inputs": [],
        "layers": [{"weights": [], "bias": [0.3, 0.4]}],
        "error_covariance": [[0.02, 0.01], [0.01, 0.02]],
        "average": [0, 0],
    }
    depth = {
        "method": "network",
        "inputs": ["al_mm"],
        "layers": [{"weights": [[0.5]], "bias": [-11]}, {"weights": [[2]], "bias": [3]}],
        "error_covariance": [[0.01]],
        "average": [],
    }
    data = {"kind": "phacobox-iol-model", "format": 1, "name": "Ours", "eyes": 60}
    data |= {"simulated": False, "usual": {"al_mm": [21, 23]}}
    data |= {"parts": {"decentration": vector, "tilt": vector, "equator": depth}}
    model = parse_model(json.dumps(data).encode(), "m.json")
    right, left = (predict_eye(Biometry(eye, VALUES), model) for eye in ("OD", "OS"))
    assert right["equator"]["depth"] == pytest.approx(2 * np.tanh(1) + 3, abs=1e-4)
    assert [(eye["tilt"]["x"], eye["tilt"]["region_axis_deg"]) for eye in (right, left)] == [
        (0.3, 45),
        (-0.3, 135),
    ]
    assert "21 to 23 mm" in right["cautions"][0]


def test_missing_optional_input_falls_back_to_published_model():
    regression = Regression(("cct_mm",), ((np.array([[2.0]]), np.array([4.0])),))
    model = round_trip_with_changes("equator", regression=regression)
    assert validate_form(Biometry("OD", VALUES).to_form(), model)[1] == {"cct_mm": "no value"}
    assert predict_eye(Biometry("OD", VALUES | {"cct_mm": 0.5}), model)["equator"]["depth"] == 5
    lens = predict_eye(Biometry("OD", VALUES), model)
    assert lens["equator"] == predict_eye(Biometry("OD", VALUES))["equator"]
    assert "published model was used" in lens["cautions"][0]


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "magic"},
        {"error_covariance": np.zeros((2, 2))},
        {"error_covariance": np.array([[1, 0.5], [0, 1]])},
        {"average": np.zeros(3)},
        {"regression": Regression(("post_tilt_deg",), ((np.ones((1, 2)), np.ones(2)),))},
        {"regression": Regression(("al_mm",), ((np.ones((2, 2)), np.ones(2)),))},
        {"regression": Regression(("al_mm",), ((np.full((1, 2), 1e300), np.ones(2)),))},
        {"regression": Regression(("al_mm", "lt_mm"), ())},
        {"regression": Regression(("al_mm", "lt_mm"), ((np.eye(2), np.ones(2)),) * 5)},
    ],
)
def test_damaged_model_is_rejected(changes):
    with pytest.raises(InputError, match=r"m\.json: the model is damaged"):
        round_trip_with_changes("tilt", **changes)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps({"kind": "phacobox-iol-model"}), "not a model file"),
        (b"[" * 100_000, "not a model file"),
        (b" " * 1_000_001, "limit"),
        (b'{"kind": "phacobox-iol-model", "format": 2}', "newer"),
        (b'{"kind": "phacobox-iol-model", "format": 1}', "'name' is missing"),
        (serialise_model(PUBLISHED_MODEL).replace("0.8774", "NaN").encode(), "damaged"),
    ],
    ids=range(6),
)
def test_non_model_file_is_rejected(content, cause):
    with pytest.raises(InputError, match=cause):
        parse_model(content, "m.json")
