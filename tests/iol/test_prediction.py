import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from phacobox.errors import InputError
from phacobox.iol import PUBLISHED_MODEL, Biometry, get_form_fields, predict_eye, validate_form
from phacobox.iol.prediction_regions import compute_ellipse_95, compute_exceedance
from phacobox.iol.quantities import CORE_QUANTITIES, QUANTITIES

TYPICAL = dict(zip(CORE_QUANTITIES, (24, 4.5, 4.3, 0.2, 180, 5, 193), strict=True))
TYPICAL_FORM = {"eye": "OD"} | {name: str(value) for name, value in TYPICAL.items()}


def get_components(lens):
    vectors = [lens[name][letter] for name in ("decentration", "tilt") for letter in "xy"]
    return [*vectors, lens["equator"]["depth"]]


@pytest.mark.parametrize(("eye", "sign"), [("OD", 1), ("OS", -1)])
def test_worked_example(eye, sign):
    """The same scan in each eye: decentration (−0.1, 0.1732) mm, tilt (−4.3301, −2.5)°."""
    values = TYPICAL | {"decentration_axis_deg": 120, "tilt_axis_deg": 210}
    dx, dy, tx, ty = -0.1 * sign, 0.173205, -4.330127 * sign, -2.5
    expected = [
        sign * (-0.2617 + 0.0084 * 24 + 0.0249 * 4.5 + 0.8774 * dx + 0.1012 * dy),
        0.9593 - 0.0240 * 24 - 0.0676 * 4.5 + 0.0840 * dx + 0.6057 * dy,
        sign * (-0.7084 - 0.4488 - 0.0864 + 1.7220 * dx - 0.0663 * dy + 0.6647 * tx + 0.0077 * ty),
        -2.6208 + 2.1456 - 1.10745 + 0.9502 * dx + 1.6167 * dy - 0.1387 * tx + 0.3697 * ty,
        1.6122 + 0.0346 * 24 + 0.5799 * 4.3 + 0.4158 * dx,
    ]
    assert get_components(predict_eye(Biometry(eye, values))) == pytest.approx(expected, abs=1e-4)


@given(
    st.fixed_dictionaries(
        {
            name: st.floats(QUANTITIES[name].minimum, QUANTITIES[name].maximum)
            for name in CORE_QUANTITIES
        }
    )
)
def test_a_mirrored_eye_has_the_mirrored_prediction(values):
    mirrored = {name: (180 - v) % 360 if "axis" in name else v for name, v in values.items()}
    right, left = predict_eye(Biometry("OD", values)), predict_eye(Biometry("OS", mirrored))
    assert get_components(left) == pytest.approx(
        np.multiply(get_components(right), (-1, 1, -1, 1, 1)), abs=2e-4
    )
    for name in ("decentration", "tilt"):
        for figure in ("magnitude", "chance", "average_chance"):
            assert left[name][figure] == pytest.approx(right[name][figure], abs=2e-4)
        assert (left[name]["axis_deg"] + right[name]["axis_deg"]) % 360 == pytest.approx(
            180, abs=0.02
        )


def test_regions_and_probabilities_match_the_paper():
    lens = predict_eye(Biometry("OD", TYPICAL))
    assert lens["equator"]["high"] - lens["equator"]["low"] == pytest.approx(0.6)
    for name, area, limit, average in (
        ("decentration", 0.33, 0.4, np.hypot(0.07, 0.07)),
        ("tilt", 17.93, 7, np.hypot(4.92, 1.47)),
    ):
        figures, sd = lens[name], np.sqrt(area / np.pi / stats.chi2.ppf(0.95, 2))
        assert np.pi * figures["region_major"] ** 2 == pytest.approx(area, rel=1e-3)
        for key, centre in (("chance", figures["magnitude"]), ("average_chance", average)):
            assert figures[key] == pytest.approx(
                stats.rice.sf(limit, centre / sd, scale=sd), abs=2e-4
            )


@given(st.floats(0, 3), st.floats(0.01, 2))
def test_isotropic_probability_matches_rice_distribution(centre, sd):
    chance = compute_exceedance(1, np.array([[0.6, -0.8]]) * centre, sd**2 * np.eye(2))
    assert chance[0] == pytest.approx(stats.rice.sf(1, centre / sd, scale=sd), abs=1e-4)


def test_correlated_probability_matches_numerical_integral():
    covariance, centre = np.array([[0.03, -0.015], [-0.015, 0.012]]), np.array([0.25, 0.1])
    density = stats.multivariate_normal(centre, covariance).pdf
    inside, _ = integrate.dblquad(
        lambda r, turn: r * density([r * np.cos(turn), r * np.sin(turn)]), 0, 2 * np.pi, 0, 0.4
    )
    assert compute_exceedance(0.4, centre[None], covariance)[0] == pytest.approx(
        1 - inside, abs=1e-6
    )


def test_ellipse_axis_follows_the_largest_variance():
    ellipse = compute_ellipse_95(np.array([[2.5, -1.5], [-1.5, 2.5]]))
    assert ellipse == pytest.approx((2 * 2.447747, 2.447747, 135))


@pytest.mark.parametrize(
    ("eye", "changes", "exclusions", "caution"),
    [
        ("OD", {}, (), None),
        ("OS", {"tilt_axis_deg": 347}, (), None),
        ("OS", {"tilt_axis_deg": 10}, (), None),
        ("OS", {}, (), "sides swapped"),
        ("OD", {"tilt_axis_deg": 347}, (), "sides swapped"),
        ("OD", {"tilt_axis_deg": 90}, (), "tilt axis is outside"),
        ("OD", {"al_mm": 31}, (), "axial length is outside"),
        ("OD", {}, ("weak_zonules",), "weak zonules were excluded"),
        ("OD", {}, ("previous_surgery",), "earlier eye surgery were excluded"),
    ],
)
def test_cautions(eye, changes, exclusions, caution):
    cautions = predict_eye(Biometry(eye, TYPICAL | changes, exclusions))["cautions"]
    assert [caution in each for each in cautions] == ([True] if caution else [])


def test_biometry_round_trips_through_json_and_form():
    form = TYPICAL_FORM | {
        "eye": "left",
        "lt_mm": " 4,500 mm",
        "w2w_mm": "12.1",
        "weak_zonules": "on",
    }
    biometry, errors = validate_form(form)
    assert errors == {}
    assert biometry == Biometry("OS", TYPICAL | {"w2w_mm": 12.1}, ("weak_zonules",))
    assert Biometry.from_json(json.loads(json.dumps(biometry.to_json()))) == biometry
    assert validate_form(biometry.to_form()) == (biometry, {})
    assert {field.name for field in get_form_fields()} >= set(form)


def test_every_faulty_field_gets_its_own_message():
    form = TYPICAL_FORM | {
        "eye": "",
        "al_mm": "2.4",
        "lt_mm": "",
        "tilt_deg": "nan",
        "w2w_mm": "11700",
    }
    assert validate_form(form) == (
        None,
        {
            "eye": "no side; give OD (right) or OS (left)",
            "al_mm": "2.4 is impossible: axial length is 14 to 40 mm; is it in cm?",
            "lt_mm": "no value",
            "tilt_deg": "'nan' is not a number",
            "w2w_mm": "11700 is impossible: white-to-white is 8 to 16 mm; is it in µm?",
        },
    )


def test_a_case_may_have_white_to_white_alone():
    form = {"eye": "OD", "w2w_mm": "12"}
    biometry, _ = validate_form(form, for_case=True)
    assert (biometry.w2w_mm, predict_eye(biometry, PUBLISHED_MODEL)) == (12, None)
    assert set(validate_form(form)[1]) == set(CORE_QUANTITIES)
    biometry, _ = validate_form(form | {"al_mm": "24"}, for_case=True)
    assert (biometry.w2w_mm, predict_eye(biometry)) == (12, None)
    assert "lt_mm" in validate_form(form | {"tilt_deg": "5"}, for_case=True)[1]


@pytest.mark.parametrize(
    "changes",
    [
        {"format": 2},
        {"eye": "OU"},
        {"eye": None},
        {"values": {"al_mm": 240}},
        {"values": {"al_mm": "24"}},
        {"values": {"al_mm": float("nan")}},
        {"values": {"name": 1}},
        {"exclusions": 3},
    ],
)
def test_invalid_record_is_rejected(changes):
    with pytest.raises(InputError, match="biometry"):
        Biometry.from_json(Biometry("OD", TYPICAL).to_json() | changes)


def test_predicting_imports_no_heavy_library():
    code = "import sys, phacobox.cli.iol; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy", "pandas", "sklearn", "statsmodels", "cv2", "jinja2"} & set(loaded)
