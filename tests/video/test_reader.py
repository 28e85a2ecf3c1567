import subprocess

import numpy as np
import pytest

from phacobox.errors import InputError
from phacobox.util.geometry import Box
from phacobox.video.concat import Clip, concatenate
from phacobox.video.content_region import ContentRegionTracker
from phacobox.video.reader import VideoReader
from phacobox.video.timestamps import normalise_timestamps

H264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p"
UNTIMED_HEVC = "-c:v libx265 -pix_fmt yuv420p -x265-params log-level=0:vui-timing-info=0 -f hevc"
QUADRANT_COLOURS = np.array(
    [[(200, 40, 40), (40, 180, 60)], [(50, 60, 200), (220, 210, 190)]], np.uint8
)


def run_ffmpeg(options, *files, pixels=None):
    command = ["ffmpeg", "-v", "error", "-y", *options.split(), *files]
    subprocess.run(command, input=pixels, check=True)


def write_colour_card(file, options=H264, seconds=1):
    """Four known colours at 320x180 and 10 fps."""
    pixels = QUADRANT_COLOURS.repeat(90, 0).repeat(160, 1).tobytes() * 10 * seconds
    run_ffmpeg(f"-f rawvideo -pix_fmt rgb24 -s 320x180 -r 10 -i - {options}", file, pixels=pixels)
    return file


def write_test_pattern(file, options=""):
    run_ffmpeg(f"-f lavfi -i testsrc2=s=320x180:r=10:d=8 {H264} -g 10 {options}", file)
    return file


def sample_quadrants(frame, box=None):
    return frame.to_rgb((8, 8), box)[1::5, 1::5].astype(int)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", H264),
        ("a.mov", H264),
        ("a.mkv", H264),
        ("a.avi", H264),
        ("a.ts", H264),
        ("late.ts", f"{H264} -output_ts_offset 5000"),
        ("late.mkv", f"{H264} -output_ts_offset 50"),
        ("late.mp4", f"{H264} -output_ts_offset 50"),
        ("wrapping.ts", f"{H264} -output_ts_offset 95441.8"),
        ("mjpeg.avi", "-c:v mjpeg -pix_fmt yuvj422p"),
        ("xvid.avi", "-c:v mpeg4 -bf 2 -q:v 2"),
        ("ten-bit.mkv", "-c:v libx264 -pix_fmt yuv420p10le"),
        ("ten-bit-422.mkv", "-c:v ffv1 -pix_fmt yuv422p10le"),
        ("twelve-bit.mkv", "-c:v ffv1 -pix_fmt yuv444p12le"),
        ("prores.mov", "-c:v prores"),
        ("rgb.mkv", "-c:v ffv1 -pix_fmt bgr0"),
        ("709.mp4", f"{H264} -vf scale=out_color_matrix=bt709 -colorspace bt709"),
        ("full.mp4", f"{H264} -vf scale=out_range=pc -color_range pc"),
        ("raw.h264", H264),
        ("raw.hevc", "-c:v libx265 -pix_fmt yuv420p -x265-params log-level=0"),
        ("http: 100% ü.MP4", f"{H264} -f mp4"),
    ],
)
def test_every_format_gives_the_same_times_and_colours(tmp_path, name, options):
    video = VideoReader([write_colour_card(tmp_path / name, options)])
    frames = list(video.read_frames())
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(10) / 10, abs=0.002)
    assert (video.duration_s, video.expected_duration_s) == pytest.approx((1, 1), abs=0.002)
    assert video.notices == []
    assert np.abs(sample_quadrants(frames[4]) - QUADRANT_COLOURS).max() <= 6


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"], ids=["HLG", "PQ"])
def test_hdr_is_read_and_stored_in_its_true_colours(tmp_path, transfer):
    ordinary = "tin=bt709:pin=bt709:min=bt470bg:rin=tv"
    to_hdr = f"zscale={ordinary}:p=bt2020:m=bt2020nc:r=tv:npl=203:t={transfer},format=yuv420p10le"
    tags = f"-color_primaries bt2020 -colorspace bt2020nc -color_trc {transfer}"
    run_ffmpeg(
        f"-i {write_colour_card(tmp_path / 'a.mp4')} -vf {to_hdr} -c:v libx264 {tags}",
        tmp_path / "hdr.mp4",
    )
    concatenate([Clip(tmp_path / "hdr.mp4")], tmp_path / "stored.mp4", simulated=False)
    for name in ("hdr.mp4", "stored.mp4"):
        error = np.abs(
            sample_quadrants(next(VideoReader([tmp_path / name]).read_frames())) - QUADRANT_COLOURS
        )
        assert error.mean() < 8


def test_non_utf8_metadata_is_tolerated(tmp_path):
    file = write_colour_card(
        tmp_path / "a.avi", f"{H264} -metadata title=Caf? -metadata:s:v title=Caf?"
    )
    file.write_bytes(file.read_bytes().replace(b"Caf?", "Café".encode("latin-1")))
    assert len(list(VideoReader([file]).read_frames())) == 10


def test_edit_list_is_not_reported_as_truncation(tmp_path):
    """A clip trimmed on a phone has an edit list that hides its leading frames."""
    run_ffmpeg(
        f"-ss 3.5 -i {write_test_pattern(tmp_path / 'a.mp4', '-g 60')} -c copy",
        tmp_path / "trimmed.mov",
    )
    video = VideoReader([tmp_path / "trimmed.mov"])
    assert [f.time_s for f in video.read_frames()] == pytest.approx(np.arange(45) / 10)
    assert video.notices == []


def test_times_come_from_timestamps(tmp_path):
    video = VideoReader(
        [write_colour_card(tmp_path / "a.mp4", f"-vf setpts=N*N/TB -fps_mode vfr {H264}")]
    )
    assert [frame.time_s for frame in video.read_frames()] == pytest.approx(np.arange(10) ** 2)
    assert video.notices == []


def test_time_continues_after_a_timestamp_reset(tmp_path):
    joined = tmp_path / "joined.ts"
    joined.write_bytes(write_colour_card(tmp_path / "a.ts", seconds=2).read_bytes() * 2)
    times = [frame.time_s for frame in VideoReader([joined]).read_frames()]
    assert times == pytest.approx(np.arange(40) / 10, abs=0.002)


@pytest.mark.parametrize("hours", [2, 20])
def test_large_timestamp_jump_is_removed(tmp_path, hours):
    jump = f"-vf setpts=PTS+gte(N\\,5)*{hours}*3600/TB -fps_mode vfr {H264}"
    video = VideoReader([write_colour_card(tmp_path / "a.mkv", jump)])
    assert [frame.time_s for frame in video.read_frames()] == pytest.approx(np.arange(10) / 10)
    assert "clock jump" in video.notices[0] and len(video.notices) == 1


@pytest.mark.parametrize("stray_s", [600, -600, 90000, None])
def test_outlier_timestamp_is_interpolated(stray_s):
    timestamps = [7.0, 7.1, stray_s, 7.3, 47.3]
    assert dict(normalise_timestamps(enumerate(timestamps), 0.1)) == pytest.approx(
        {0: 0, 1: 0.1, 2: 0.2, 3: 0.3, 4: 40.3}
    )


def test_time_is_continuous_across_parts(tmp_path):
    video = VideoReader(
        [write_colour_card(tmp_path / "a.mp4"), write_colour_card(tmp_path / "b.ts")]
    )
    assert [f.time_s for f in video.read_frames()] == pytest.approx(np.arange(20) / 10, abs=0.002)
    assert video.part_starts_s == pytest.approx([0, 1])


@pytest.mark.parametrize(
    "turn",
    [(0, -1, 1, 0), (-1, 0, 0, -1), (0, 1, -1, 0), (-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0)],
)
def test_display_matrix_matches_ffmpeg(tmp_path, turn):
    tagged, upright = tmp_path / "tagged.mp4", tmp_path / "upright.mp4"

    def matrix(a, b, c, d):
        return np.array([a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30], ">i4").tobytes()

    before, header, after = write_colour_card(tmp_path / "a.mp4").read_bytes().partition(b"tkhd")
    tagged.write_bytes(before + header + after.replace(matrix(1, 0, 0, 1), matrix(*turn), 1))
    run_ffmpeg("-i", tagged, upright)
    actual, expected = (next(VideoReader([file]).read_frames()) for file in (tagged, upright))
    assert actual.size == expected.size == ((320, 180) if turn[0] else (180, 320))
    for box in (None, Box(0, 0, 80, 80), Box(100, 10, 70, 60)):
        assert np.abs(sample_quadrants(actual, box) - sample_quadrants(expected, box)).max() <= 6


def test_anamorphic_pixels_are_made_square(tmp_path):
    file = write_colour_card(tmp_path / "a.mp4", f"-vf scale=240:180,setsar=4/3 {H264}")
    frame = next(VideoReader([file]).read_frames())
    assert frame.size == (320, 180)
    assert np.abs(sample_quadrants(frame, Box(170, 0, 140, 80)) - QUADRANT_COLOURS[0, 1]).max() <= 6


def test_interlaced_motion_is_not_combed(tmp_path):
    fields = np.zeros((180, 320), np.uint8)
    fields[::2, 100:140] = fields[1::2, 200:240] = 255
    options = (
        f"-f rawvideo -pix_fmt gray -s 320x180 -i - -vf setfield=tff -flags +ildct+ilme {H264}"
    )
    run_ffmpeg(options, tmp_path / "a.mp4", pixels=fields.tobytes() * 3)
    rgb = next(VideoReader([tmp_path / "a.mp4"]).read_frames()).to_rgb()
    assert rgb[:, 110:130].min() > 200
    assert rgb[:, 210:230].max() < 50


@pytest.mark.parametrize(
    ("padding", "picture"),
    [
        ("480:180:80:0", (80, 0, 320, 180)),
        ("320:240:0:30", (0, 30, 320, 180)),
        ("320:180", (0, 0, 320, 180)),
    ],
)
def test_content_region_excludes_black_bars(tmp_path, padding, picture):
    frame = next(
        VideoReader(
            [write_colour_card(tmp_path / "a.mp4", f"-vf pad={padding} {H264}")]
        ).read_frames()
    )
    assert ContentRegionTracker().update(frame) == pytest.approx(picture, abs=6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", "-movflags faststart"),
        ("fragments.mp4", "-movflags frag_keyframe+empty_moov"),
        ("a.mkv", ""),
        ("unclosed.mkv", "-live 1"),
        ("a.avi", ""),
        ("a.ts", ""),
    ],
)
def test_truncated_file_is_read_to_its_end(tmp_path, name, options):
    file = write_test_pattern(tmp_path / name, options)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 11 // 20 | 1])
    video = VideoReader([file])
    assert 30 < len(list(video.read_frames())) < 55
    assert len(video.notices) == 1
    assert "cut short" in video.notices[0]
    assert video.expected_duration_s == pytest.approx(video.duration_s, abs=0.5)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_longer_audio_is_not_reported_as_truncation(tmp_path, name):
    run_ffmpeg(
        f"-f lavfi -i testsrc2=r=10:d=1 -f lavfi -i sine=d=4 {H264} -c:a aac", tmp_path / name
    )
    video = VideoReader([tmp_path / name])
    assert len(list(video.read_frames())) == 10
    assert video.notices == []


def test_decoding_resumes_after_corrupt_data(tmp_path):
    file = write_test_pattern(tmp_path / "a.mp4")
    data = bytearray(file.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 6000] = bytes(6000)
    file.write_bytes(data)
    video = VideoReader([file])
    assert list(video.read_frames())[-1].time_s == pytest.approx(7.9)
    assert "damaged" in video.notices[0]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda file: None, "no such file"),
        (lambda file: file.mkdir(), "phacobox batch"),
        (lambda file: file.touch(), "empty"),
        (lambda file: file.write_bytes(bytes(128) + b"DICM" + bytes(999)), "DICOM"),
        (lambda file: write_colour_card(file, UNTIMED_HEVC), "does not declare its frame rate"),
        (lambda file: file.write_text("notes\n" * 500), "not a video"),
        (lambda file: file.write_text("ffconcat version 1.0\nfile good.mp4\n"), "not a video"),
        (lambda file: run_ffmpeg("-f lavfi -i testsrc2 -frames:v 1 -f mjpeg", file), "not a video"),
        (lambda file: run_ffmpeg("-f lavfi -i sine=d=1", file), "no video"),
        (lambda file: file.write_bytes(write_test_pattern(file).read_bytes()[:20000]), "cut off"),
        (lambda file: write_colour_card(file, f"-s 32x18 {H264}"), "limits"),
    ],
)
def test_invalid_part_is_rejected_on_construction(tmp_path, make, cause):
    make(tmp_path / "bad.mp4")
    with pytest.raises(InputError, match=f"bad.mp4: .*{cause}"):
        VideoReader([write_colour_card(tmp_path / "good.mp4"), tmp_path / "bad.mp4"])


@pytest.mark.parametrize(("size", "differs"), [("2560x1440", True), ("320x180", False)])
def test_fast_decode_affects_only_large_frames(tmp_path, size, differs):
    run_ffmpeg(f"-f lavfi -i testsrc2=s={size} -frames:v 4 {H264}", tmp_path / "a.mp4")
    exact, quick = (
        list(VideoReader([tmp_path / "a.mp4"]).read_frames(fast_decode=x)) for x in (0, 1)
    )
    pairs = list(zip(exact, quick, strict=True))
    assert (
        any((one.sample_luma(1) != other.sample_luma(1)).any() for one, other in pairs) == differs
    )
    for one, other in pairs:
        assert np.abs(one.to_rgb((512, 288)).astype(int) - other.to_rgb((512, 288))).mean() < 0.1
