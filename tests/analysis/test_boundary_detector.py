"""Case detection, with random keypoints as eyes."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phacobox.analysis import boundary_detector
from phacobox.analysis.boundary_detector import (
    BoundaryInput,
    CaseBoundaryDetector,
    RecordingInterval,
)
from phacobox.vision.vessel_features import VesselFeatures


@cache
def make_vessels(seed):
    rng = np.random.default_rng(seed)
    points = rng.uniform(-1.8, 1.8, (60, 2)).astype(np.float32)
    return VesselFeatures(points, rng.integers(0, 256, (60, 32), np.uint8))


class DetectorDriver:
    """Feeds frames at 2 fps, and records the detector's decisions."""

    def __init__(self):
        self.time_s, self.ended, self.paused = 0.0, [], []
        self.detector = CaseBoundaryDetector(
            self, 600, RecordingInterval("footage", 0.0), skip_armed=False
        )

    def begin_interval(self, interval):
        pass

    def pause_interval(self, interval):
        self.paused.append(self.time_s)

    def end_interval(self, interval, end_s, warning):
        self.ended.append((interval, end_s, warning))

    def feed_frames(self, seconds, seed=None, *, lens=False, blurred=False, **first):
        for number in range(round(seconds * 2)):
            vessels = None if seed is None or blurred else make_vessels(seed)
            step = "inject_lens" if lens else None
            extra = first if number == 0 else {}
            self.detector.process_frame(
                BoundaryInput(
                    self.time_s,
                    0,
                    seed is not None,
                    vessels_sampled=True,
                    vessels=vessels,
                    step=step,
                    **extra,
                )
            )
            self.time_s += 0.5
        return self

    def feed_no_signal(self, seconds):
        for _ in range(seconds):
            self.time_s += 1
            self.detector.advance_time(self.time_s)
        return self

    def send_command(self, command):
        self.detector.apply_command(command)
        return self

    def get_spans(self, kind="case"):
        if self.detector.interval.has_eye or self.detector.interval.manual:
            self.detector.finish_interval()
        return [
            (e.start_s, end_s) for e, end_s, _ in self.ended if e.kind == kind and end_s > e.start_s
        ]

    def get_warnings(self):
        self.get_spans()
        return [(e.start_warning, warning) for e, _, warning in self.ended if e.kind == "case"]


def test_a_case_starts_when_an_eye_appears_and_ends_soon_after_it_goes():
    driver = DetectorDriver().feed_frames(20).feed_frames(30, 1).feed_frames(700)
    assert driver.detector.interval.kind == "footage"
    assert driver.get_spans() == [(17, 54)]
    assert driver.paused == [65]


def test_brief_eye_detection_starts_no_case():
    assert (
        DetectorDriver()
        .feed_frames(5)
        .feed_frames(0.5, 1)
        .feed_frames(5)
        .feed_frames(0.5, 1)
        .feed_frames(5)
        .get_spans()
        == []
    )


@pytest.mark.parametrize("pause", [DetectorDriver.feed_frames, DetectorDriver.feed_no_signal])
@pytest.mark.parametrize("lens", [False, True])
def test_five_minute_pause_does_not_split(pause, lens):
    driver = pause(DetectorDriver().feed_frames(30, 1, lens=lens), 300).feed_frames(30, 1)
    assert driver.get_spans() == [(0, 360)] and driver.get_warnings() == [("", "")]


@pytest.mark.parametrize("turnover", [DetectorDriver.feed_frames, DetectorDriver.feed_no_signal])
def test_a_ten_second_turnover_does_not_join(turnover):
    driver = turnover(DetectorDriver().feed_frames(30, 1, lens=True), 10).feed_frames(30, 2)
    assert driver.get_spans() == [(0, 34), (37, 70)] and driver.get_warnings() == [("", "")] * 2


def test_a_switch_between_microscopes_needs_no_gap():
    driver = DetectorDriver().feed_frames(30, 1, lens=True).feed_frames(30, 2, is_scene_cut=True)
    assert driver.get_spans() == [(0, 30), (30, 60)]


def test_an_eye_that_changes_while_in_view_is_the_same_patient():
    assert DetectorDriver().feed_frames(30, 1).feed_frames(30, 2).feed_frames(5).feed_frames(
        30, 2
    ).get_spans() == [(0, 95)]


def test_brief_vessel_mismatch_does_not_split():
    assert DetectorDriver().feed_frames(30, 1).feed_frames(5).feed_frames(6, 2).feed_frames(
        30, 1
    ).get_spans() == [(0, 71)]


def test_eye_change_before_lens_insertion_adds_warning():
    driver = DetectorDriver().feed_frames(30, 1).feed_frames(10).feed_frames(30, 2)
    assert driver.get_warnings() == [
        ("", boundary_detector.NO_LENS_INSERTION_WARNING),
        (boundary_detector.NO_LENS_INSERTION_WARNING, ""),
    ]


def test_an_eye_that_cannot_be_recognised_after_a_gap_adds_warning():
    driver = DetectorDriver().feed_frames(30, 1).feed_frames(10).feed_frames(90, 1, blurred=True)
    assert driver.get_warnings() == [("", boundary_detector.UNVERIFIED_EYE_WARNING)]


def test_restarted_steps_split_at_the_gap():
    driver = (
        DetectorDriver()
        .feed_frames(30, 1, lens=True)
        .feed_frames(10)
        .feed_frames(40, 1)
        .feed_frames(10, 1, steps_restarted_s=50)
    )
    assert driver.get_spans() == [(0, 34), (37, 90)]
    assert driver.get_warnings() == [
        ("", boundary_detector.STEPS_RESTARTED_WARNING),
        (boundary_detector.STEPS_RESTARTED_WARNING, ""),
    ]


def test_manual_case_needs_no_eye():
    driver = (
        DetectorDriver()
        .feed_frames(10)
        .send_command("start")
        .feed_frames(1000)
        .send_command("stop")
        .feed_frames(10)
    )
    assert driver.get_spans() == [(9, 1009)]


def test_after_stop_only_another_eye_starts_a_case():
    driver = (
        DetectorDriver()
        .feed_frames(30, 1, lens=True)
        .send_command("stop")
        .feed_frames(20, 1)
        .feed_frames(10)
        .feed_frames(20, 2)
    )
    assert driver.get_spans() == [(0, 29), (57, 80)]


@pytest.mark.parametrize("gap_s", [10, 700])
def test_skip_withholds_the_next_patient_and_only_that_one(gap_s):
    driver = (
        DetectorDriver()
        .feed_frames(20, 1, lens=True)
        .send_command("skip")
        .feed_frames(10, 1)
        .feed_frames(gap_s)
    )
    driver.feed_frames(30, 2).feed_no_signal(300).feed_frames(30, 2, lens=True).feed_frames(
        10
    ).feed_frames(30, 3)
    first, third = driver.get_spans()
    (withheld,) = driver.get_spans("withheld")
    assert first == (0, pytest.approx(30, abs=1))
    assert withheld == (first[1], third[0])
    assert 0 < third[0] - (400 + gap_s) < 6


def test_armed_skip_withholds_an_unrecognised_eye():
    driver = (
        DetectorDriver()
        .feed_frames(20, 1)
        .send_command("skip")
        .feed_frames(10)
        .feed_frames(90, 2, blurred=True)
    )
    assert driver.get_spans() == [(0, 19)] and driver.get_spans("withheld") == [(19, 120)]


def test_skip_before_the_first_patient_withholds_at_once():
    driver = DetectorDriver().feed_frames(5).send_command("skip")
    assert driver.detector.interval.kind == "withheld"
    assert driver.feed_frames(20).feed_frames(30, 1).get_spans() == []


def test_skip_can_be_undone():
    assert DetectorDriver().send_command("skip").feed_frames(5).send_command("unskip").feed_frames(
        10
    ).feed_frames(20, 1).get_spans() == [(12, 35)]


def test_skip_never_expires_without_an_eye():
    driver = DetectorDriver().send_command("skip").feed_frames(3 * 3600).feed_frames(30, 1)
    assert driver.get_spans() == []


@pytest.mark.parametrize("command", ["skip", "discard"])
def test_skipped_patient_who_returns_after_a_long_pause_is_not_recorded(command):
    driver = DetectorDriver().feed_frames(5 * (command == "discard"), 1).send_command(command)
    driver.feed_frames(30, 1).feed_no_signal(3600).feed_frames(60, 1)
    assert driver.detector.interval.kind == "withheld"
    driver.feed_frames(10).feed_frames(60, 2)
    assert len(driver.get_spans()) == 1


def test_skip_ends_once_the_operation_has_finished_and_the_patient_has_left():
    driver = DetectorDriver().send_command("skip").feed_frames(30, 1, lens=True).feed_frames(700)
    assert driver.detector.interval.kind == "footage"


def test_neither_restarted_steps_nor_start_end_a_skip():
    driver = DetectorDriver().send_command("skip").feed_frames(60, 1, lens=True)
    driver.feed_frames(20, 1, steps_restarted_s=50).send_command("start").feed_frames(20, 1)
    assert driver.get_spans() == []


def test_discard_withholds_the_running_case_from_its_start():
    driver = (
        DetectorDriver()
        .feed_frames(10)
        .feed_frames(20, 1)
        .send_command("discard")
        .feed_frames(20, 1)
    )
    assert driver.get_spans() == [] and driver.get_spans("withheld") == [(7, 50)]


SCENES = st.one_of(
    st.tuples(
        st.just("feed_frames"), st.sampled_from([0.5, 2, 12]), st.sampled_from([None, 1, 2, 3])
    ),
    st.tuples(st.just("feed_no_signal"), st.sampled_from([3, 700])),
    st.tuples(
        st.just("send_command"), st.sampled_from(["start", "stop", "skip", "unskip", "discard"])
    ),
)


@settings(max_examples=150)
@given(st.lists(SCENES, min_size=4, max_size=14))
def test_intervals_never_overlap(scenes):
    driver = DetectorDriver()
    for name, *details in scenes:
        getattr(driver, name)(*details)
    spans = sorted(driver.get_spans() + driver.get_spans("withheld"))
    assert all(one[1] <= other[0] for one, other in pairwise(spans))
