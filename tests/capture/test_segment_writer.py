import av
import pytest
from tools.soak.service_process import decode_frame_times
from tools.soak.videos import render_drapes

from phacobox.capture import segment_writer as module
from phacobox.capture.segment_writer import SegmentWriter
from phacobox.config.schema import RecordingSettings
from phacobox.video.encoder import open_encoder
from phacobox.video.frame import Frame
from phacobox.video.i420 import to_i420
from phacobox.video.mpegts import concatenate_segments

SIZE = (128, 72)


def record_frames(directory, times_s, **settings):
    writer = SegmentWriter(
        lambda start_s, *_: directory / f"{start_s:09.2f}.ts", RecordingSettings(**settings)
    )
    for time_s in times_s:
        frame = Frame(av.VideoFrame.from_ndarray(render_drapes(SIZE, time_s), "rgb24"), time_s)
        writer.add_frame(to_i420(frame, SIZE), time_s, wait=True)
    writer.close()
    return writer, sorted(directory.glob("*.ts"))


def test_each_segment_decodes_alone_and_is_synced(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(module, "fsync_path", synced.append)
    _, segments = record_frames(tmp_path, [n / 10 for n in range(5, 30)])
    assert [len(decode_frame_times(file)) for file in segments] == [5, 10, 10]
    assert synced == [path for file in segments for path in (file, tmp_path)]


@pytest.mark.parametrize("start_s", [0, 2**33 // 90000 - 1, 400_000], ids=["new", "wrap", "days"])
def test_concatenated_file_is_browser_compatible_at_any_uptime(tmp_path, start_s):
    times_s = [0, 0.1, 0.9, 1.5, 2.2, 40.0, 40.1]
    _, segments = record_frames(tmp_path, [start_s + time_s for time_s in times_s])
    concatenate_segments(segments, 0, 40.2, file := tmp_path / "video.mp4", simulated=False)
    assert decode_frame_times(file) == pytest.approx(times_s)
    content = file.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    with av.open(str(file)) as container:
        (stream,) = container.streams
        assert (stream.codec_context.name, stream.pix_fmt, stream.profile) == (
            "h264",
            "yuv420p",
            "Main",
        )
        assert container.duration == pytest.approx(40.2e6, abs=2000)
        container.seek(2_500_000)
        assert next(container.decode(stream)).time == pytest.approx(2.2)


def test_missing_encoder_falls_back_to_software(tmp_path):
    writer, _ = record_frames(tmp_path, [0, 0.1], encoder="h264_nvmpi")
    assert (writer.encoder_name, writer.recorded_count) == ("libx264", 2)


def test_a_write_that_fails_is_counted_and_leaves_nothing(tmp_path):
    writer, segments = record_frames(tmp_path / "absent", [0, 0.1, 1.0])
    assert (writer.recorded_count, writer.dropped_count, segments) == (0, 3, [])


class FakeHardwareEncoder:
    """libx264 with the defects of h264_v4l2m2m or h264_nvmpi."""

    name = "hardware"

    def __init__(self, encoder, defect):
        self._encoder, self._defect, self._sent_headers = encoder, defect, False

    def encode(self, frame):
        if frame and self._defect == "ignores forced keyframes":
            frame.pict_type = av.video.frame.PictureType.NONE
        return [self._strip_headers(packet) for packet in self._encoder.encode(frame)]

    def _strip_headers(self, packet):
        sent_headers, self._sent_headers = self._sent_headers, True
        if self._defect != "sends headers once" or not sent_headers or not packet.is_keyframe:
            return packet
        stripped = av.Packet(bytes(packet)[bytes(packet).index(b"\0\0\1\x65") :])
        stripped.pts, stripped.time_base, stripped.is_keyframe = packet.pts, packet.time_base, True
        return stripped


@pytest.mark.parametrize("defect", [None, "sends headers once", "ignores forced keyframes"])
def test_hardware_encoder_is_used_only_if_its_segments_decode_alone(tmp_path, monkeypatch, defect):
    def open_fake_encoder(names, *options):
        encoder = open_encoder(["libx264"], *options)
        return FakeHardwareEncoder(encoder, defect) if names[0] == "hardware" else encoder

    monkeypatch.setattr(module, "list_encoders", lambda _: ["hardware", "libx264"])
    monkeypatch.setattr(module, "open_encoder", open_fake_encoder)
    writer, segments = record_frames(tmp_path, [n / 10 for n in range(30)])
    assert writer.encoder_name == ("libx264" if defect else "hardware")
    assert [len(decode_frame_times(file)) for file in segments] == [10, 10, 10]
