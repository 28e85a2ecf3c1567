import numpy as np
from tests.surgery.observation_builder import CENTRE, SyntheticCase

from phacobox.surgery.tracking import track_landmarks


def count_detections(case):
    tracks = track_landmarks(case.frames)
    return {name: len(t.frame) for name, t in tracks.items() if name not in ("pupil", "limbus")}


def test_majority_vote_corrects_intermittent_class():
    case = SyntheticCase(4)
    tip, flickers = CENTRE + 30 * case.times_s, np.arange(120) % 7 < 2
    case.show("cannula", tip, ~flickers).show("forceps", tip, flickers)
    assert count_detections(case) == {"cannula": 120}


def test_secondary_class_scores_count_in_vote():
    case = SyntheticCase(3)
    thirds = np.arange(90) % 3
    case.show("cannula", CENTRE, score=0.45)
    for third, name in enumerate(("forceps", "second_instrument", "blade")):
        case.show(name, CENTRE, thirds == third, score=0.7)
    assert count_detections(case) == {"cannula": 90}


def test_adjacent_tips_keep_their_classes():
    case = SyntheticCase(4)
    swapped = case.select_interval(1, 1.5)
    for name, other, tip, angle in (
        ("cannula", "forceps", CENTRE, 270),
        ("forceps", "cannula", CENTRE + 4, 350),
    ):
        case.show(name, tip, ~swapped, angle).show(other, tip, swapped, angle)
    tracks = track_landmarks(case.frames)
    assert set(tracks["cannula"].angle_deg) == {270} and set(tracks["forceps"].angle_deg) == {350}


def test_simultaneous_instruments_get_distinct_classes():
    case = SyntheticCase(4)
    both = case.select_interval(3, 4)
    case.show("cannula", CENTRE, case.select_interval(0, 2) | both, 270)
    case.show("cannula", CENTRE + 200, case.select_interval(2.1, 3), 0, score=0.6)
    case.show("forceps", CENTRE + 200, both, 0, score=0.5)
    tracks = track_landmarks(case.frames)
    assert sum(count_detections(case).values()) == 60 + 27 + 2 * 30
    assert all((np.diff(track.frame) > 0).all() for track in tracks.values())


def test_cut_between_instruments_at_same_position():
    case = SyntheticCase(5)
    case.show("lens_injector", CENTRE, case.times_s < 4).show("cannula", CENTRE, case.times_s >= 4)
    assert count_detections(case) == {"cannula": 30, "lens_injector": 120}


def test_sparse_frames_keep_every_detection_as_it_was():
    case = SyntheticCase(30, 1 / 3)
    lone = np.arange(10) == 4
    assert count_detections(case.show("cannula", CENTRE, ~lone).show("forceps", CENTRE, lone)) == {
        "forceps": 1,
        "cannula": 9,
    }
