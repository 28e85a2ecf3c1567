"""Checks of the segmentation and verification models. They use simulated surgery only."""

import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import av

from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.analysis.verification.model_loader import (
    MANIFEST_FILE,
    get_sam_directory,
    open_vlm,
    verify_manifest,
)
from phacobox.analysis.verification.qualification import load_qualified_kinds
from phacobox.box import host
from phacobox.box.doctor.result import CheckContext, CheckResult
from phacobox.cases.importer import import_recording
from phacobox.cases.job_handlers import JobRunner
from phacobox.errors import InputError
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.simulator.video import write_simulation
from phacobox.storage.store import Store
from phacobox.video.frame import Frame
from phacobox.video.reader import VideoReader
from phacobox.vision.segmenter import Segmenter
from phacobox.vision.vlm_client import VlmError

JETSON_FILE, NVIDIA_DEVICE = Path("/etc/nv_tegra_release"), Path("/dev/nvidiactl")
GPU_OFFLOAD_PROBE = "import llama_cpp; print(bool(llama_cpp.llama_supports_gpu_offload()))"
FPS, MIN_FPS = 30, 10
MAX_BENCHMARK_FRAMES, MAX_BENCHMARK_S = 90, 3
CASE_S, CASE_FPS = 30, 5
REINSTALL_FIX = "Choose the shipped model under Settings, or run the installer again."
FETCH_MODELS_FIX = "Run `phacobox models fetch`, and build with --models."
VLM_SERVER_FIX = "Check its URL and key under Settings, and the provisioning file's vlm_ settings."
VLM_FILES_FIX = "Build with --wheel and a llama-cpp-python for this processor. It needs libgomp1."


def require_working_model() -> None:
    """Raise InputError unless the shipped model works here. Run before and after an update."""
    if not _detects_eye(Segmenter()):
        raise InputError("the segmentation model detects no eye in a simulated frame")


def check_backend(context: CheckContext) -> CheckResult:
    segmenter = _load_segmenter(context)
    found = f"{segmenter.backend_name} runs {segmenter.model_name}"
    if not _detects_eye(segmenter):
        return CheckResult("FAIL", f"{found}, which misses a simulated eye.", REINSTALL_FIX)
    if JETSON_FILE.exists() and segmenter.backend_name == "onnxruntime-cpu":
        fix = "Build the installer with --wheel and JetPack's onnxruntime-gpu."
        return CheckResult("warning", f"{found}, and the GPU is idle.", fix)
    return CheckResult("pass", f"{found}.")


def check_speed(context: CheckContext) -> CheckResult:
    analyser, frame = FrameAnalyser(_load_segmenter(context)), _render_test_frame()
    analyser.analyse_frame(Frame(frame, 0.0))  # The first call compiles the model.
    durations_s: list[float] = []
    while len(durations_s) < MAX_BENCHMARK_FRAMES and sum(durations_s) < MAX_BENCHMARK_S:
        started_s = time.perf_counter()
        analyser.analyse_frame(Frame(frame, (len(durations_s) + 1) / FPS))
        durations_s.append(time.perf_counter() - started_s)
    frame_s = statistics.median(durations_s)
    found = f"A 1080p frame takes {frame_s * 1000:.0f} ms; {FPS} fps allows {1000 / FPS:.0f} ms."
    if frame_s <= 1 / FPS:
        return CheckResult("pass", found)
    fix = "Reports will come late. Check the cooling and the power mode, or use a faster computer."
    return CheckResult("warning" if frame_s <= 1 / MIN_FPS else "FAIL", found, fix)


def check_simulated_case(context: CheckContext) -> CheckResult:
    """Import, analyse and report a simulated video, in a temporary store."""
    second_look = replace(context.config.second_look, sam="off", vlm="off")
    config = context.config.model_copy(update={"second_look": second_look})
    with tempfile.TemporaryDirectory() as scratch:
        video, store = Path(scratch, "simulated.mp4"), Store(Path(scratch, "data"))
        write_simulation(video, Scenario(duration_s=CASE_S), EyeRenderer(), CASE_FPS)
        case_id = import_recording(store, [video])
        JobRunner(store, config).run_pending_jobs(case_id)
        directory = store.get_case_directory(case_id)
        result, recording = directory.load_result(), directory.find_video()
        if not result:
            return CheckResult("FAIL", "It ended without a result.", REINSTALL_FIX)
        played = sum(1 for _ in VideoReader([recording]).read_frames()) if recording else 0
        steps = {step["step"] for step in result["steps"]}
        outcomes = {
            "a recording that plays": played == CASE_S * CASE_FPS,
            "every frame analysed": result["frames_analysed"] == played,
            "the phaco step": "phaco" in steps,
            "the pupil's path": any(m["landmark"] == "pupil" for m in result["metrics"]),
            "a report": (directory.path / "report.html").is_file(),
        }
    if missing := [outcome for outcome, passed in outcomes.items() if not passed]:
        return CheckResult("FAIL", f"It ended without {', '.join(missing)}.", REINSTALL_FIX)
    return CheckResult("pass", f"Stored and reported {played} frames in {len(steps)} steps.")


def check_models(context: CheckContext) -> CheckResult:
    """Check SAM 2 and the VLM, without sending any image to a VLM server."""
    settings = context.config.second_look
    directories = sorted(file.parent for file in settings.models.glob(f"*/{MANIFEST_FILE}"))
    for directory in directories:
        verify_manifest(directory)
    try:
        vlm = open_vlm(settings)
    except VlmError as error:
        fix = VLM_SERVER_FIX if settings.vlm_url else VLM_FILES_FIX
        return CheckResult("FAIL", f"The VLM {error}.", fix)
    if vlm:
        vlm.close()
    if vlm and not settings.vlm_url and _is_vlm_ignoring_gpu():
        fix = "Build llama-cpp-python with CMAKE_ARGS=-DGGML_CUDA=on, and add it with --wheel."
        return CheckResult("FAIL", "The VLM runs on the CPU, and the GPU is idle.", fix)
    missing = [] if settings.vlm == "off" or vlm else ["a VLM"]
    if (
        settings.sam != "off"
        and get_sam_directory(settings.models, settings.sam) not in directories
    ):
        missing.insert(0, "SAM 2")
    if missing:
        found = f"Without {' and '.join(missing)}, flags stay unverified."
        return CheckResult("warning", found, FETCH_MODELS_FIX)
    data_directory = context.data_directory
    site_directory = Store(data_directory, create=False).site_directory if vlm else None
    kinds = load_qualified_kinds(vlm.identity, settings.models, site_directory) if vlm else []
    if vlm and not kinds:
        found = f"The VLM is {vlm.name}. It is not qualified, so flags stay unverified."
        return CheckResult(
            "warning", found, f"Run `phacobox models check --data {data_directory}`."
        )
    names = ", ".join(directory.name for directory in directories)
    sentences = [f"The checksums match: {names}."] if names else []
    sentences += [f"The VLM is {vlm.name}, and is qualified for {', '.join(kinds)}."] if vlm else []
    return CheckResult("pass", " ".join(sentences) or "No verification model is in use.")


def _is_vlm_ignoring_gpu() -> bool:
    """Probe in a child process, because llama.cpp aborts on an unsupported processor."""
    if not (JETSON_FILE.exists() or NVIDIA_DEVICE.exists()):
        return False
    return host.read_command_output(sys.executable, "-c", GPU_OFFLOAD_PROBE).endswith("False")


def _load_segmenter(context: CheckContext) -> Segmenter:
    settings = context.config.segmentation
    return Segmenter(settings.model, settings.backend, callers=1)


def _render_test_frame() -> av.VideoFrame:
    rgb = EyeRenderer().render(Scenario().get_scene(40.0)).rgb
    return av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(1920, 1080, "yuv420p")


def _detects_eye(segmenter: Segmenter) -> bool:
    analysis = FrameAnalyser(segmenter).analyse_frame(Frame(_render_test_frame(), 0.0))
    return {"pupil", "limbus"} <= analysis.detections.keys()
