import numpy as np
import pytest
from tests.video.test_reader import write_test_pattern

from phacobox.video import seek
from phacobox.video.reader import VideoReader


def get_times_and_pixels(frames):
    return [(round(x.time_s, 3), x.to_rgb((32, 18)).tobytes()) for x in frames]


def assert_same_as_main_pass(parts, intervals):
    video = VideoReader(parts)
    all_frames = get_times_and_pixels(video.read_frames())
    read_interval = seek.make_interval_reader(parts, video.part_starts_s)
    for start_s, end_s in intervals:
        expected = [x for x in all_frames if start_s <= x[0] <= end_s]
        assert expected and get_times_and_pixels(read_interval(start_s, end_s)) == expected


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_seeking_matches_sequential_read(tmp_path, name):
    file = write_test_pattern(tmp_path / name, "" if name == "a.avi" else "-output_ts_offset 50")
    assert_same_as_main_pass([file], [(0, 0.5)])
    assert_same_as_main_pass([file], [(5.35, 6.2), (3, 3), (4.9, 5.1)])
    assert next(seek._read_frames_from(file, 5.35, 1.0)).time_s > 2


def test_interval_spans_parts(tmp_path):
    parts = [write_test_pattern(tmp_path / "a.mp4"), write_test_pattern(tmp_path / "b.mkv")]
    assert_same_as_main_pass(parts, [(7.5, 8.5), (8, 8.2), (15.5, 99)])


def test_interval_after_a_timestamp_reset(tmp_path):
    joined = tmp_path / "joined.ts"
    joined.write_bytes(
        write_test_pattern(tmp_path / "a.ts").read_bytes()
        + write_test_pattern(tmp_path / "b.ts", "-vf hflip").read_bytes()
    )
    assert_same_as_main_pass([joined], [(3, 4), (11, 12)])


def test_interval_past_the_end_is_empty(tmp_path):
    assert (
        list(seek.make_interval_reader([write_test_pattern(tmp_path / "a.mp4")], [0.0])(20, np.inf))
        == []
    )
