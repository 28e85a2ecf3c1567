import pytest
from tests.storage.fixtures import run_jobs
from tests.video.test_reader import H264, run_ffmpeg

from phacobox.analysis.aspect_ratio import estimate_width_scale
from phacobox.cases.importer import import_recording
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.simulator.video import write_simulation
from phacobox.storage.case import VIDEO_FILE
from phacobox.storage.store import Store
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import OBSERVATIONS_FILE, RESULT_FILE, read_result
from phacobox.video.reader import VideoReader

SIZE = (960, 540)


@pytest.fixture(scope="module")
def scale_width(tmp_path_factory):
    directory = tmp_path_factory.mktemp("aspect")
    write_simulation(directory / "a.mp4", Scenario(seed=1, duration_s=10), EyeRenderer(seed=1), 1)

    def scale_width(factor):
        options = f"-i {directory / 'a.mp4'} -vf scale={SIZE[0] * factor}:{SIZE[1]},setsar=1 {H264}"
        run_ffmpeg(options, directory / f"{factor}.mp4")
        return directory / f"{factor}.mp4"

    return scale_width


@pytest.mark.parametrize("factor", [1, 0.75, 0.5, 4 / 3])
def test_untagged_distortion_is_measured_from_the_eye(scale_width, segmenter, factor):
    video = VideoReader([scale_width(factor)])
    assert estimate_width_scale(video, segmenter) == pytest.approx(1 / factor)


@pytest.mark.parametrize("has_results", [False, True])
def test_stored_video_and_observations_have_the_corrected_shape(
    scale_width, run_cli, tmp_path, has_results
):
    file, store = scale_width(0.75), Store(tmp_path / "data")
    if has_results:
        assert "multiplied by 1.33" in run_cli("analyze", file, "--out", tmp_path / "out")[2]
    case_id = import_recording(store, [file], results=tmp_path / "out" if has_results else None)
    run_jobs(store, case_id)
    directory = store.get_case_directory(case_id).path
    assert next(VideoReader([directory / VIDEO_FILE]).read_frames()).size == SIZE
    assert tuple(Observations.load(directory / OBSERVATIONS_FILE).frames["size"][0]) == SIZE
    assert sum("multiplied by" in x for x in read_result(directory / RESULT_FILE)["notices"]) == 1
