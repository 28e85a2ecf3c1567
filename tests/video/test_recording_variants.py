"""Each variant gives the clean recording's frames, from every reader and after import."""

import numpy as np
import pytest
from tests.video.test_reader import H264, run_ffmpeg

from phacobox.batch.discovery import find_recordings
from phacobox.errors import InputError
from phacobox.video.concat import Clip, concatenate
from phacobox.video.reader import PART_ORDER_NOTICE, REPEATED_PART_NOTICE, VideoReader
from phacobox.video.seek import make_interval_reader

FRAME_COUNT = 40  # at 10 frames a second
SOURCE = "-f lavfi -i color=s=160x90:r=10:d=4,format=gray,geq=5*N"


def encode(file, options=""):
    run_ffmpeg(f"{SOURCE} {H264} -g 10 {options}", file)
    return file


def join_halves(directory, second_options, second_filter="null"):
    first = encode(directory / "1.ts", "-t 2")
    second = encode(directory / "2.ts", f"-ss 2 -vf {second_filter} {second_options}")
    (file := directory / "a.ts").write_bytes(first.read_bytes() + second.read_bytes())
    return file


def remux(directory, name, input_options="", options=""):
    source = encode(directory / "clean.mp4")
    run_ffmpeg(f"{input_options} -i {source} -c copy {options}", directory / name)
    return directory / name


def add_track(directory, name, frame_count):
    run_ffmpeg(f"-f lavfi -i testsrc2=s=320x180:r=10 -frames:v {frame_count}", directory / "x.mp4")
    return remux(directory, name, f"-i {directory / 'x.mp4'}", "-map 0 -map 1")


def describe(frames):
    return [(round(x.time_s, 2), round(x.to_rgb().mean() / 5), x.size) for x in frames]


SLOW_MOTION = "-metadata com.android.capture.fps=10 -movflags use_metadata_tags"
VARIANTS = {
    "aspect": (lambda path: join_halves(path, "", "scale=80:90,setsar=2"), None),
    "container aspect": (lambda path: encode(path / "a.mkv", "-s 80x90 -aspect 16:9"), None),
    "preview mp4": (lambda path: add_track(path, "a.mp4", 1), None),
    "preview mkv": (lambda path: add_track(path, "a.mkv", 1), None),
    "short track": (lambda path: add_track(path, "a.mp4", 3), "2 video tracks"),
    "decode order": (lambda path: remux(path, "a.mp4", "", "-bsf:v setts=pts=DTS"), None),
    "raw": (lambda path: encode(path / "a.h264"), None),
    "slow motion": (lambda path: remux(path, "a.mp4", "-itsscale 4", SLOW_MOTION), "0.25 times"),
    "time-lapse": (lambda path: remux(path, "a.mp4", "-itsscale 0.25", SLOW_MOTION), "4 times"),
    "real speed": (lambda path: remux(path, "a.mp4", "", SLOW_MOTION), None),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_gives_the_clean_frames(tmp_path, name):
    make, notice = VARIANTS[name]
    expected = [(number / 10, number, (160, 90)) for number in range(FRAME_COUNT)]
    video = VideoReader([file := make(tmp_path)])
    assert describe(video.read_frames()) == expected
    assert video.expected_duration_s == pytest.approx(4, abs=0.01)
    assert describe(make_interval_reader([file], [0.0])(3.2, 3.4)) == expected[32:35]
    result = concatenate([Clip(file)], stored := tmp_path / "stored.mp4", simulated=False)
    assert describe(VideoReader([stored]).read_frames()) == expected
    for notices in (video.notices, result.notices):
        assert [notice in text for text in notices] == ([True] if notice else [])


def test_transport_stream_continues_under_another_pid(tmp_path):
    """The demuxer holds back the last frame of the first PID, so that one frame is lost."""
    file = join_halves(tmp_path, "-mpegts_start_pid 0x300")
    concatenate([Clip(file)], stored := tmp_path / "stored.mp4", simulated=False)
    for video in (file, stored):
        numbers = [number for _, number, _ in describe(VideoReader([video]).read_frames())]
        assert numbers == sorted(numbers) and len(set(numbers)) >= FRAME_COUNT - 1


def test_concatenated_mp4_files_are_rejected(tmp_path):
    (file := tmp_path / "joined.mp4").write_bytes(encode(tmp_path / "a.mp4").read_bytes() * 2)
    with pytest.raises(InputError, match="several MP4 files"):
        VideoReader([file])


def test_repeated_part_is_reported(tmp_path):
    video = VideoReader([encode(tmp_path / "a.mp4", "-t 0.1")] * 2)
    assert len(list(video.read_frames())) == 2 and video.notices == [REPEATED_PART_NOTICE]


def test_remuxed_truncated_file_keeps_its_notice(tmp_path):
    file = encode(tmp_path / "a.mkv", "-vf noise=alls=30:allf=t")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    (notice,) = concatenate([Clip(file)], tmp_path / "stored.mp4", simulated=False).notices
    assert "cut short" in notice


def test_frames_with_repeated_timestamps_are_reported(tmp_path):
    file = encode(tmp_path / "a.mkv", "-bf 0 -bsf:v setts=ts=floor(N/2)*200")
    video = VideoReader([file])
    assert np.diff([frame.time_s for frame in video.read_frames()]) == pytest.approx(0.2)
    assert "20 frames with invalid timestamps" in video.notices[0]


@pytest.mark.parametrize(
    "times_by_name",
    [
        {"GH010041": "", "GH020041": "", "GH010042": ""},
        {"GOPR0041": "", "GP010041": "", "GOPR0042": ""},
        {"IMG_9999": "2024-01-01T09:00:00", "IMG_0001": "2024-01-01T09:10:00"},
        {"part2": "2024-03-01T09:00:00", "part10": "2024-01-01T09:10:00"},  # exported later
    ],
)
def test_parts_are_joined_in_the_order_of_recording(tmp_path, times_by_name):
    (tmp_path / "case").mkdir()
    (tmp_path / "case/scan.dcm").touch()
    parts = [
        encode(tmp_path / f"case/{name}.mp4", f"-t 0.1 -metadata creation_time={time}")
        for name, time in times_by_name.items()
    ]
    archive = find_recordings(tmp_path, by_folder=True, excluded=[])
    assert list(archive.recordings[0].parts) == parts
    assert [line.split(": ")[1] for line in archive.describe_skipped()] == ["case/scan.dcm"]
    video = VideoReader(parts[::-1])
    list(video.read_frames())
    assert (PART_ORDER_NOTICE in video.notices) == ("part2" not in times_by_name)
