import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phacobox.errors import InputError
from phacobox.surgery.complications.flags import find_complications
from phacobox.surgery.complications.kinds import KINDS, PROLAPSE, RUPTURE, VITREOUS
from phacobox.surgery.complications.scores import THRESHOLDS, OnlineRiskEstimator
from phacobox.surgery.complications.verdicts import decide_verdicts
from phacobox.surgery.complications.verification_result import (
    FlagVerification,
    VerificationResult,
    VlmAnswer,
)
from phacobox.surgery.observations import (
    RISK_DTYPE,
    Observations,
    ObservationSource,
    create_empty_frames,
)

WOUNDS, PHACO, WASH = ("wounds", 2, 8), ("phaco", 20, 50), ("irrigation_aspiration", 60, 90)
STEPS = [WOUNDS, PHACO, WASH, ("inject_lens", 100, 110)]
YES, MAYBE = VlmAnswer("yes", "high", ""), VlmAnswer("yes", "medium", "")
NO, UNSURE = VlmAnswer("no", "high", ""), VlmAnswer("unsure", "low", "")


def build_observations(*signs, duration_s=120, fps=5):
    """Each sign is (kind, start_s, end_s, size in thresholds)."""
    risks = np.zeros(duration_s * fps, RISK_DTYPE)
    risks["time_s"] = np.arange(len(risks)) / fps
    for kind, start_s, end_s, size in signs:
        rows = (risks["time_s"] >= start_s) & (risks["time_s"] < end_s)
        risks["size"][rows, KINDS.index(kind), 0] = size * THRESHOLDS[kind]
        risks["place"][rows, KINDS.index(kind), 0] = (1, 0, 0, 0)
    return Observations(ObservationSource(duration_s), create_empty_frames(0), risks=risks)


def find_flag_spans(observations, steps=STEPS, verification=None):
    flags = find_complications(observations, steps, verification).flags
    return [(x.kind, round(x.start_s), round(x.end_s)) for x in flags]


def test_persistent_sign_is_flagged_over_its_interval():
    (flag,) = find_complications(build_observations((RUPTURE, 70, 76, 2)), STEPS).flags
    assert (flag.kind, flag.start_s, flag.end_s) == (RUPTURE, 70, pytest.approx(75.8))
    assert (flag.score, flag.verdict) == (pytest.approx(2, abs=0.01), "unverified")
    assert flag.start_s <= flag.frame_s <= flag.end_s


def test_brief_or_moving_sign_is_not_flagged():
    assert find_flag_spans(build_observations((PROLAPSE, 30, 30.9, 9))) == []
    jumping = build_observations((PROLAPSE, 30, 40, 9))
    turns = np.arange(len(jumping.risks)) * 2.4
    jumping.risks["place"][:, 0, 0, :2] = np.column_stack([np.cos(turns), np.sin(turns)])
    assert find_flag_spans(jumping) == []


def test_a_tool_passing_over_a_sign_does_not_split_its_flag():
    assert find_flag_spans(build_observations((RUPTURE, 65, 70, 2), (RUPTURE, 73, 80, 2))) == [
        (RUPTURE, 65, 80)
    ]


def test_the_five_highest_segments_are_kept():
    signs = [(PROLAPSE, 10 + 12 * i, 14 + 12 * i, 9 - i) for i in range(8)]
    assert [start for _, start, _ in find_flag_spans(build_observations(*signs))] == [
        10,
        22,
        34,
        46,
        58,
    ]


@pytest.mark.parametrize(
    ("steps", "rupture", "vitreous"),
    [
        (STEPS, (60, 90), (60, 120)),
        ([WOUNDS, PHACO], (50, 120), (50, 120)),
        ([("nucleus_delivery", 30, 40)], (40, 120), (40, 120)),
        ([("phaco", 20, 119.9)], (0, 120), (0, 120)),
        ([], (0, 120), (0, 120)),
    ],
)
def test_where_each_kind_is_searched(steps, rupture, vitreous):
    found = find_complications(build_observations(), steps)
    assert [x.spans for x in found.searches.values()] == [[(0, 120)], [rupture], [vitreous]]


def test_sign_outside_search_window_is_not_flagged():
    signs = [(kind, 30, 40, 2) for kind in KINDS]
    assert find_flag_spans(build_observations(*signs)) == [(PROLAPSE, 30, 40)]


@pytest.mark.parametrize("kind", KINDS)
def test_baseline_sign_is_flagged_only_if_it_grows(kind):
    assert find_flag_spans(build_observations((kind, 0, 120, 1.5))) == []
    assert find_flag_spans(build_observations((kind, 0, 120, 1.5), (kind, 70, 80, 3))) == [
        (kind, 70, 80)
    ]


def test_a_recording_that_starts_late_or_a_prolapse_at_the_wound_is_no_baseline():
    assert find_flag_spans(build_observations((PROLAPSE, 0, 120, 2)), STEPS[1:]) == [
        (PROLAPSE, 0, 120)
    ]
    assert find_flag_spans(build_observations((PROLAPSE, 4, 120, 2))) == [(PROLAPSE, 4, 120)]


def test_a_search_that_saw_nothing_is_not_an_all_clear():
    hidden = build_observations()
    hidden.risks["size"][250:, KINDS.index(RUPTURE)] = np.nan
    outcomes = [x.outcome for x in find_complications(hidden, STEPS).searches.values()]
    assert outcomes == ["no_flag", "not_measured", "no_flag"]
    hidden.risks["size"][350:400, KINDS.index(RUPTURE)] = 0
    assert find_complications(hidden, STEPS).searches[RUPTURE].outcome == "partly_measured"
    sparse = find_complications(build_observations(fps=1), STEPS)
    assert {x.outcome for x in sparse.searches.values()} == {"not_measured"}


@pytest.mark.parametrize(
    ("kind", "answers", "expected"),
    [
        (PROLAPSE, [NO, VlmAnswer("yes", "low", ""), UNSURE], "dismissed confirmed dismissed"),
        (RUPTURE, [NO, UNSURE, YES], "dismissed confirmed confirmed"),
        (VITREOUS, [YES, NO], "confirmed dismissed"),
        (VITREOUS, [MAYBE, MAYBE], "confirmed confirmed"),
        (VITREOUS, [MAYBE, VlmAnswer("yes", "low", ""), UNSURE], "dismissed dismissed dismissed"),
        (VITREOUS, [MAYBE, None], "unverified unverified"),
    ],
)
def test_the_papers_case_rules_apply_only_to_a_model_that_passed(kind, answers, expected):
    responses = [(None, answer) for answer in answers]
    assert decide_verdicts(kind, responses, False, vlm_qualified=True) == expected.split()
    assert set(decide_verdicts(kind, responses, False, vlm_qualified=False)) == {"unverified"}


def test_sam_dismisses_only_when_qualified_and_never_confirms():
    responses = [(0.1, None), (3.0, None)]
    assert decide_verdicts(PROLAPSE, responses, True, False) == ["dismissed", "unverified"]
    assert decide_verdicts(PROLAPSE, responses, False, False) == ["unverified"] * 2


def test_stored_verification_applies_after_step_correction(tmp_path):
    observations = build_observations((RUPTURE, 52, 56, 2), (RUPTURE, 70, 80, 2))
    look = FlagVerification(RUPTURE, 75.0, b"\xff\xd8 jpeg", 1.8, YES)
    VerificationResult("sam", "vlm", True, looks=[look], vlm_kinds=[RUPTURE]).save(
        tmp_path / "look"
    )
    verification = VerificationResult.load(tmp_path / "look")
    found = find_complications(observations, [("irrigation_aspiration", 50, 78)], verification)
    assert [flag.verdict for flag in found.flags] == ["unverified", "confirmed"]
    assert found.flags[1].image == look.picture
    assert found.pending_flags == found.flags[:1]


def test_missing_corrupt_or_newer_verification_file(tmp_path):
    file = tmp_path / "look.npz"
    assert VerificationResult.load(file) is None
    file.write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match="damaged"):
        VerificationResult.load(file)
    np.savez(file, header=b'{"format": 99}')
    with pytest.raises(InputError, match="newer"):
        VerificationResult.load(file)


def test_whole_case_tracking_removes_flags_only_when_qualified():
    tracked = VerificationResult(risks=build_observations((PROLAPSE, 30, 35, 2)).risks[:300])
    observations = build_observations((PROLAPSE, 12, 18, 2), (PROLAPSE, 100, 105, 2))
    assert [span[1] for span in find_flag_spans(observations, verification=tracked)] == [
        12,
        30,
        100,
    ]
    tracked.sam_kinds = [PROLAPSE]
    assert find_flag_spans(observations, verification=tracked) == [
        (PROLAPSE, 30, 35),
        (PROLAPSE, 100, 105),
    ]


def test_live_risks_follow_the_curve():
    live, rows = OnlineRiskEstimator(), build_observations((VITREOUS, 4, 8, 2), duration_s=12).risks
    assert live.get_latest() == dict.fromkeys(KINDS)
    seen = []
    for row in np.split(rows, len(rows)):
        live.add(row)
        seen.append(live.get_latest()[VITREOUS])
    assert [seen[i] for i in (15, 30, 55)] == [0, pytest.approx(2, abs=0.01), 0]


@given(st.integers(0, 2**32), st.integers(0, 200))
def test_flags_lie_within_search_windows(seed, count):
    rng = np.random.default_rng(seed)
    risks = np.zeros(count, RISK_DTYPE)
    risks["time_s"] = np.cumsum(rng.choice([0.2, 0.2, 0.2, 0.33, 3], count))
    risks["size"] = rng.exponential(4, risks["size"].shape)
    risks["size"][rng.random((count, len(KINDS))) < 0.2] = np.nan
    found = find_complications(
        Observations(ObservationSource(600), create_empty_frames(0), risks=risks), STEPS
    )
    for flag in found.flags:
        ((start_s, end_s),) = found.searches[flag.kind].spans
        assert start_s <= flag.start_s <= flag.frame_s <= flag.end_s <= end_s
    json.dumps(found.to_json(), allow_nan=False)


def get_outcome_after_dismissal(observations):
    flags = find_complications(observations, STEPS).flags
    looks = [FlagVerification(x.kind, x.frame_s, b"", sam_score=0.1) for x in flags]
    found = find_complications(
        observations, STEPS, VerificationResult(looks=looks, sam_kinds=[PROLAPSE])
    )
    assert {flag.verdict for flag in found.flags} == {"dismissed"}
    return found.searches[PROLAPSE].outcome


def test_dismissed_flags_clear_only_a_search_that_saw_and_listed_everything():
    signs = [(PROLAPSE, start_s, start_s + 4, 2) for start_s in range(20, 110, 15)]
    assert get_outcome_after_dismissal(build_observations(*signs[:5])) == "dismissed"
    assert get_outcome_after_dismissal(build_observations(*signs)) == "partly_measured"
    partly_visible = build_observations(signs[0])
    partly_visible.risks["size"][partly_visible.risks["time_s"] > 30] = np.nan
    assert get_outcome_after_dismissal(partly_visible) == "partly_measured"


def test_another_kind_of_file_is_not_taken_for_observations(tmp_path):
    np.save(tmp_path / "plain.npy", np.zeros(3))
    with pytest.raises(InputError, match="not a file of observations"):
        Observations.load(tmp_path / "plain.npy")
