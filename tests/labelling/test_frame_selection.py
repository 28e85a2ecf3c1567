from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from phacobox.constants import CLASS_INDEX, INSTRUMENTS
from phacobox.labelling.frame_selection import MIN_SEPARATION_S, find_candidates, select_frames
from phacobox.surgery.observations import create_empty_frames


def make_candidates(*intervals, duration_s=300, blurred=(0, 0)):
    """A well-seen eye, then each of (class, start_s, end_s, score)."""
    frames = create_empty_frames(duration_s * 10)
    frames["time_s"], frames["focus"] = np.arange(len(frames)) / 10, 1
    frames["score"][:, :2] = 0.99
    for name, start_s, end_s, score in intervals:
        frames["score"][start_s * 10 : end_s * 10, CLASS_INDEX[name]] = score
    frames["focus"][blurred[0] * 10 : blurred[1] * 10] = 0.2
    return find_candidates(frames)


def test_every_instrument_is_covered_however_briefly_it_shows():
    brief = [(name, 10 + 5 * n, 11 + 5 * n, 0.99) for n, name in enumerate(INSTRUMENTS)]
    selected = select_frames(
        {"a": make_candidates(*brief, ("phaco", 100, 300, 0.6))}, {}, {}, len(INSTRUMENTS)
    )
    assert {selection.instrument for selection in selected} == set(INSTRUMENTS)


def test_labelled_classes_have_lower_priority():
    cases = {"a": make_candidates(("phaco", 0, 100, 0.6), ("blade", 200, 201, 0.99))}
    assert select_frames(cases, {}, {}, 1)[0].instrument == "phaco"
    assert select_frames(cases, {}, {"phaco": 5}, 1)[0].instrument == "blade"


def test_uncertain_frames_are_preferred_unless_blurred():
    intervals = ("phaco", 0, 300, 0.99), ("phaco", 50, 52, 0.5), ("phaco", 150, 152, 0.7)
    assert 50 <= select_frames({"a": make_candidates(*intervals)}, {}, {}, 1)[0].time_s < 52
    assert (
        150
        <= select_frames({"a": make_candidates(*intervals, blurred=(50, 52))}, {}, {}, 1)[0].time_s
        < 152
    )


def test_detection_gaps_are_selected_only_during_surgery():
    lost = [
        (name, a, b, 0)
        for name in ("pupil", "limbus")
        for a, b in ((0, 60), (100, 104), (260, 300))
    ]
    times_s = [
        selection.time_s for selection in select_frames({"a": make_candidates(*lost)}, {}, {}, 20)
    ]
    assert 100 <= times_s[0] < 104 and all(60 <= time_s < 260 for time_s in times_s)
    never = make_candidates(("pupil", 0, 300, 0), ("limbus", 0, 300, 0))
    assert len(select_frames({"a": never}, {}, {}, 5)) == 5


def test_frames_are_spread_over_the_cases():
    selected = select_frames(
        dict.fromkeys("abc", make_candidates(("phaco", 0, 300, 0.9))), {}, {}, 6
    )
    assert sorted(selection.case_id for selection in selected) == list("aabbcc")


@given(st.integers(1, 30), st.lists(st.floats(0, 30), max_size=4), st.floats(0, 1))
def test_selected_frames_keep_the_minimum_separation(duration_s, taken, score):
    selected = select_frames(
        {"a": make_candidates(("cannula", 0, 9, score), duration_s=duration_s)},
        {"a": taken},
        {},
        20,
    )
    times_s = [selection.time_s for selection in selected]
    assert all(abs(a - b) >= MIN_SEPARATION_S for a, b in combinations(times_s, 2))
    assert all(abs(a - b) >= MIN_SEPARATION_S for a in times_s for b in taken)
    assert times_s or taken
