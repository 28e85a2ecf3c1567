"""The contract that every back end keeps."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from phacobox.errors import InputError
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.vision import backends, yolact
from phacobox.vision.coco_export import segment_image
from phacobox.vision.segmenter import (
    GPU_MODEL_FILE,
    MODEL_FILE,
    SHIPPED_MODEL,
    Segmenter,
    select_best_detections,
)


@pytest.fixture(scope="module", params=backends.list_backends())
def name(request):
    return request.param


@pytest.fixture(scope="module")
def backend(name):
    return backends.BACKENDS[name](SHIPPED_MODEL / MODEL_FILE, 2, 2)


def render_phaco_scene(size=(512, 288)):
    script = Scenario(seed=2)
    _, start, end = script.steps[4]
    return EyeRenderer(seed=2, size=size).render(script.get_scene((start + end) / 2))


@pytest.mark.parametrize(("width", "height"), [(512, 288), (448, 320), (288, 512)])
def test_output_shapes_follow_the_image_size(backend, width, height):
    prototypes, cells = backend.infer(np.zeros((height, width, 3), np.uint8))
    assert prototypes.shape == (height // 4, width // 4, yolact.PROTOTYPES)
    assert cells.shape == (height // 16, width // 16, yolact.CELL_CHANNELS)
    assert prototypes.dtype == cells.dtype == np.float32


def test_concurrent_results_are_independent(backend):
    images = [np.roll(render_phaco_scene().rgb, 20 * shift, axis=1) for shift in range(8)]

    def cells(image):
        return backend.infer(image)[1].copy()

    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(list(pool.map(cells, images)), list(map(cells, images)))


def test_backend_locates_tips_and_reports_its_name(name):
    painting, segmenter = render_phaco_scene(), Segmenter(backend=name)
    detections = select_best_detections(segment_image(painting.rgb, segmenter))
    assert set(detections) == {"pupil", "limbus", "phaco", "second_instrument"}
    for landmark, point in painting.points.items():
        assert np.linalg.norm(detections[landmark].shape.point - point) < 5
    assert segmenter.backend_name.startswith(name)


def test_cuda_gets_the_float16_graph_which_agrees_with_int8(tmp_path, monkeypatch):
    """The session itself stays on the CPU."""
    rgb, opened = render_phaco_scene().rgb, []
    expected = select_best_detections(segment_image(rgb, Segmenter(backend="onnxruntime")))

    def open_session(model, threads):
        opened.append(model.name)
        return onnxruntime.InferenceSession(model, None, ["CPUExecutionProvider"])

    monkeypatch.setattr(backends, "has_cuda", lambda: True)
    monkeypatch.setattr(backends, "open_session", open_session)
    detections = select_best_detections(segment_image(rgb, Segmenter(backend="onnxruntime")))
    assert set(detections) == set(expected)
    for name, detection in detections.items():
        assert np.linalg.norm(detection.shape.point - expected[name].shape.point) < 1.5
    (tmp_path / MODEL_FILE).symlink_to(SHIPPED_MODEL / MODEL_FILE)
    Segmenter(tmp_path, "onnxruntime")
    assert opened == [GPU_MODEL_FILE, MODEL_FILE]


def test_a_corrupt_model_is_rejected(name, tmp_path):
    with pytest.raises(InputError, match="not a model directory"):
        Segmenter(tmp_path, name)
    (tmp_path / MODEL_FILE).write_bytes(b"not a network")
    with pytest.raises(InputError, match="cannot load"):
        Segmenter(tmp_path, name)


def test_concurrent_first_calls_do_not_deadlock(name):
    """In a new process, since the runtimes set themselves up on first use."""
    program = f"""
import sys, threading, numpy
from concurrent.futures import ThreadPoolExecutor
from phacobox.util.geometry import Box
from phacobox.vision.segmenter import Segmenter
sys.setswitchinterval(1e-6)
segmenter, together = Segmenter(backend={name!r}, callers=8), threading.Barrier(8)
def look(_):
    together.wait()
    return segmenter.segment(numpy.zeros((64, 64, 3), "u1"), Box(0, 0, 64, 64))
print(len(list(ThreadPoolExecutor(8).map(look, range(8)))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=120).strip() == b"8"
