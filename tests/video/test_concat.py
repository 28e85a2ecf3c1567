import av
import numpy as np
import pytest

from phacobox.video.concat import Clip, concatenate
from phacobox.video.reader import VideoReader
from phacobox.video.seek import find_split_time, read_missing_frames


def write_numbered_video(
    file, codec="libx264", size=(128, 72), pix_fmt="yuv420p", sound=False, **options
):
    """Three seconds, whose brightness is the frame's number."""
    with av.open(str(file), "w") as output:
        output.metadata["title"] = "Ada Patient"
        stream = output.add_stream(
            codec, 10, options, width=size[0], height=size[1], pix_fmt=pix_fmt
        )
        if sound:
            audio = output.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), "f4"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            output.mux(audio.encode(silence))
        for number in range(30):
            frame = av.VideoFrame.from_ndarray(np.full((*size[::-1], 3), 8 * number, "u1"), "rgb24")
            frame.pts = number
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file


def read_numbers_and_times(file):
    frames = list(VideoReader([file]).read_frames())
    return [round(f.to_rgb()[36, 64].mean() / 8) for f in frames], [
        round(f.time_s, 2) for f in frames
    ]


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("b-frames.mp4", {"sound": True}),
        ("plain.mkv", {"bf": "0"}),
        ("stream.ts", {}),
        ("old.avi", {"codec": "mpeg4"}),
        ("deep.mp4", {"pix_fmt": "yuv444p"}),
        ("odd.avi", {"codec": "mjpeg", "pix_fmt": "yuvj420p", "size": (129, 73)}),
    ],
)
def test_output_is_h264_without_audio_or_metadata(tmp_path, name, how):
    part, file = write_numbered_video(tmp_path / name, **how), tmp_path / "video.mp4"
    assert concatenate([Clip(part), Clip(part)], file, False).duration_s == pytest.approx(
        6, abs=0.01
    )
    assert read_numbers_and_times(file) == ([*range(30)] * 2, [n / 10 for n in range(60)])
    with av.open(str(file)) as container:
        assert [(s.codec_context.name, s.pix_fmt) for s in container.streams] == [
            ("h264", "yuv420p")
        ]
    assert b"Ada" not in file.read_bytes()


def test_playable_video_is_remuxed(tmp_path):
    part, file = write_numbered_video(tmp_path / "part.mp4"), tmp_path / "video.mp4"
    concatenate([Clip(part)], file, False)
    packets = [[bytes(p) for p in av.open(str(f)).demux(video=0)] for f in (part, file)]
    assert packets[0] == packets[1]


def test_parts_of_different_sizes_are_resized(tmp_path):
    clips = [
        Clip(write_numbered_video(tmp_path / "a.mp4")),
        Clip(write_numbered_video(tmp_path / "b.mp4", size=(96, 96))),
    ]
    assert concatenate(clips, file := tmp_path / "video.mp4", False).resized
    assert read_numbers_and_times(file)[0] == [*range(30)] * 2


@pytest.mark.parametrize(
    ("options", "cut"),
    [({"bf": "0", "g": "10", "sc_threshold": "0"}, 20), ({"sc_threshold": "0"}, 18)],
)
def test_split_loses_and_repeats_no_frame(tmp_path, options, cut):
    part = write_numbered_video(tmp_path / "part.mp4", **options)
    cut_s = find_split_time(part, 1.75)
    concatenate([Clip(part, end_s=cut_s)], before := tmp_path / "before.mp4", False)
    concatenate([Clip(part, start_s=cut_s)], after := tmp_path / "after.mp4", False)
    assert read_numbers_and_times(before)[0] == [*range(cut)]
    assert read_numbers_and_times(after) == ([*range(cut, 30)], [n / 10 for n in range(30 - cut)])


@pytest.mark.parametrize("b_frames", ["0", "3"])
def test_only_missing_frames_are_returned(tmp_path, b_frames):
    part = write_numbered_video(tmp_path / "part.mp4", bf=b_frames, g="10")
    missing = list(read_missing_frames(part, lambda time_s: round(time_s * 10) not in (3, 4, 27)))
    assert [round(frame.to_rgb().mean() / 8) for frame in missing] == [3, 4, 27]
