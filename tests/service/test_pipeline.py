"""From frames to stored cases, with the real encoder, segmentation model and store."""

import json

import numpy as np
import pytest
from tests.service.harness import PipelineHarness
from tools.soak.service_process import decode_frame_times
from tools.soak.videos import SimulatedPatient, render_drapes

from phacobox.backup.create import TRUNCATED_CASE_WARNING, create_backup
from phacobox.backup.restore import restore_backup
from phacobox.cases.editing import convert_footage_to_case
from phacobox.cases.job_handlers import JobRunner
from phacobox.config.schema import Config
from phacobox.service.ipc.messages import LiveStatus
from phacobox.service.live.case_writer import INTERRUPTED_WARNING
from phacobox.storage.store import Store
from phacobox.surgery.observations import Observations
from phacobox.video.reader import VideoReader


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "data")


@pytest.fixture
def harness(store, segmenter):
    return PipelineHarness(store, segmenter)


def list_buffered_files(store):
    return [file for file in store.segment_buffer.directory.rglob("*") if file.is_file()]


def test_video_is_split_into_cases_and_footage_without_frame_loss(harness):
    first, second = harness.play_scenes(
        6, SimulatedPatient(1, 24), 10, SimulatedPatient(2, 8)
    ).finish()
    assert [(f.load_case().span.start_s, f.load_case().span.end_s) for f in (first, second)] == [
        (3, 34),
        (37, 48),
    ]
    everything = [first, second, *harness.list_stored("footage")]
    assert (
        sum(len(decode_frame_times(directory.find_video())) for directory in everything) == 48 * 3
    )
    observations = Observations.load(first.path / "observations.npz")
    assert observations.frames["time_s"] == pytest.approx(
        decode_frame_times(first.find_video()), abs=1e-3
    )
    assert "phaco" in [step["step"] for step in first.load_result()["steps"]]
    assert first.load_case().state == "ready" and not list_buffered_files(harness.store)


def test_status_and_alerts_follow_the_operation(harness):
    harness.play_scenes(SimulatedPatient(1, 4), 3, SimulatedPatient(1, 9))
    status = LiveStatus()
    harness.session.update_status(status, include_outlines=True)
    assert status.case_id and status.eye_in_view and status.risks and "limbus" in status.outlines
    assert status.landmarks["pupil"] == pytest.approx((0.5, 0.5), abs=0.08)
    (case,) = harness.finish()
    alert_times_s = [
        alert.time_s for alert in case.load_case().alerts if alert.kind == "eye_left_view"
    ]
    assert alert_times_s == [pytest.approx(4, abs=0.4)]


def test_frames_that_live_analysis_skipped_are_caught_up(harness):
    harness.play_scenes(SimulatedPatient(1, 3)).play_scenes(
        SimulatedPatient(1, 2), analysed=False
    ).play_scenes(SimulatedPatient(1, 2))
    (case,) = harness.finish()
    observations = Observations.load(case.path / "observations.npz")
    assert observations.frames["time_s"] == pytest.approx(np.arange(21) / 3, abs=1e-3)
    assert not any("still being analysed" in notice for notice in case.load_result()["notices"])


def test_a_change_of_resolution_gives_one_case_of_one_size(harness):
    (case,) = (
        harness.play_scenes(SimulatedPatient(1, 4))
        .play_scenes(SimulatedPatient(1, 2), size=(400, 300))
        .finish()
    )
    frames = list(VideoReader([case.find_video()]).read_frames())
    assert len(frames) == 18 and {frame.size for frame in frames} == {(320, 180)}
    observations = Observations.load(case.path / "observations.npz")
    assert (
        observations.frames["size"] == (320, 180)
    ).all() and harness.recorder.status.size_changes == 1


def test_a_lost_signal_leaves_a_gap_in_time_and_one_case(harness):
    harness.play_scenes(SimulatedPatient(1, 3))
    for second in range(3, 303):
        harness.feed_frame(np.zeros((180, 320, 3), np.uint8), second)
    assert harness.recorder.status.signal == "no_signal"
    harness.time_s = 303
    (case,) = harness.play_scenes(SimulatedPatient(1, 3)).finish()
    assert case.load_case().duration_s == pytest.approx(306, abs=0.1)
    assert decode_frame_times(case.find_video())[-9] == pytest.approx(303)


def test_footage_is_stored_and_can_become_a_case(harness):
    assert harness.play_scenes(4).finish() == []
    (footage,) = harness.list_stored("footage")
    convert_footage_to_case(harness.store, footage.path.name)
    JobRunner(harness.store, Config()).run_pending_jobs(footage.path.name)
    assert footage.load_case().kind == "case" and footage.load_result()["frames_analysed"] == 12


def test_fast_source_is_decimated_to_30_fps(store):
    harness = PipelineHarness(store)
    for number in range(180):
        harness.feed_frame(render_drapes((128, 72), number / 60), number / 60)
    harness.finish()
    assert np.diff(decode_frame_times(harness.list_stored("footage")[0].find_video()))[
        -60:
    ] == pytest.approx(1 / 30, abs=1e-3)


def test_a_running_case_is_listed_with_a_playlist_and_survives_a_crash(harness, run_cli):
    harness.play_scenes(SimulatedPatient(1, 7)).crash()
    (listed,) = json.loads(run_cli("cases", "--data", harness.store.data_directory, "--json")[1])
    assert listed["duration_s"] == pytest.approx(7, abs=0.1) and listed["state"] == "recording"
    assert len(decode_frame_times(listed["recording"])) == 21
    (case,) = PipelineHarness(harness.store).finish()
    assert (
        case.load_case().doubtful_end == INTERRUPTED_WARNING
        and case.load_result()["frames_analysed"] == 21
    )


@pytest.mark.parametrize("remnant", [b"", bytes(5000), "half"], ids=["empty", "zeros", "half"])
def test_truncated_segment_does_not_affect_other_segments(harness, remnant):
    harness.play_scenes(SimulatedPatient(1, 4)).crash()
    last = max(harness.store.segment_buffer.directory.rglob("*.ts"))
    last.write_bytes(
        last.read_bytes()[: last.stat().st_size // 2] if remnant == "half" else remnant
    )
    (case,) = PipelineHarness(harness.store).finish()
    assert (
        len(list(VideoReader([case.find_video()]).read_frames())) >= 9
        and case.load_case().state == "ready"
    )


def test_nothing_of_a_skipped_patient_is_left_even_across_restarts(harness, segmenter):
    harness.play_scenes(SimulatedPatient(1, 5))
    harness.session.apply_command("skip")
    harness.play_scenes(3, SimulatedPatient(2, 3)).crash()  # Before the eye change is detected.
    again = PipelineHarness(harness.store, segmenter).play_scenes(SimulatedPatient(2, 4))
    again.crash()
    third = PipelineHarness(harness.store, segmenter).play_scenes(SimulatedPatient(2, 4))
    assert third.session.withholding and third.recorder.status.frames
    third.session.apply_command("unskip")
    (case,) = third.finish()
    assert case.load_case().duration_s == pytest.approx(5, abs=0.1) and not third.list_stored(
        "footage"
    )
    assert (
        not list_buffered_files(harness.store)
        and len(list(harness.store.cases_directory.iterdir())) == 1
    )
    assert not list(harness.store.private_directory.iterdir())


def test_running_case_is_backed_up_to_its_last_segment(harness, tmp_path):
    harness.play_scenes(SimulatedPatient(1, 4)).crash()
    create_backup(harness.store, tmp_path / "usb", "twelve letters")
    other = Store(tmp_path / "other")
    restore_backup(other, tmp_path / "usb", "twelve letters")
    (row,) = other.list_cases()
    JobRunner(other, Config()).run_pending_jobs(row["id"])
    directory = other.get_case_directory(row["id"])
    assert (
        directory.load_case().doubtful_end == TRUNCATED_CASE_WARNING
        and directory.load_result()["frames_analysed"] == 12
    )
    assert harness.store.get_case_directory(row["id"]).load_case().is_running


def test_a_real_operation_is_one_case_and_another_eye_is_the_next(harness, real_data):
    clips = real_data / "clips"
    for frame in VideoReader([clips / "surgery-timelapse.mp4"]).read_frames():
        harness.feed_frame(frame.to_rgb((640, 360)), frame.time_s)
    for frame in VideoReader([clips / "other-site-motion.mp4"]).read_frames():
        harness.feed_frame(frame.to_rgb(), 640 + frame.time_s)
    harness.session.finish_case(interrupted=False)
    harness.crash()
    spans = [directory.load_case().span for directory in harness.list_stored("case")]
    assert [round(span.start_s, -1) for span in spans] == [0, 640]
