"""`phacobox analyze`: from the video of one case to its results and report."""

import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tqdm import tqdm

from phacobox.analysis.aspect_ratio import estimate_width_scale
from phacobox.analysis.overlay import open_overlay_writer
from phacobox.analysis.pipeline import CasePipeline, FrameCallback, observe_video
from phacobox.analysis.verification.verifier import FlagVerifier
from phacobox.cli.arguments.common import parse_verification_settings
from phacobox.errors import InputError
from phacobox.report.rendering import format_duration
from phacobox.surgery.complications.verification_result import VERIFICATION_FILE
from phacobox.surgery.findings import validate_limbus_mm
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import REPORT_FILE, RESULT_FILE, RESULT_FILES, read_result
from phacobox.surgery.steps.reader import read_steps
from phacobox.util.files import TEMPORARY_FILE_GLOB, lock_directory
from phacobox.video.fingerprint import compute_fingerprint
from phacobox.video.reader import VideoReader
from phacobox.video.seek import make_interval_reader
from phacobox.vision.segmenter import Segmenter

OVERLAY_FILE = "overlay.mp4"
MAX_DURATION_ERROR_S = 0.15  # Between the header and the decoded frames.
PROGRESS_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n:.0f} of {total:.0f} s [{remaining} left]"
VERIFICATION_FORMAT = "Verifying flags {percentage:3.0f}%|{bar}|"


def run(arguments: Namespace) -> None:
    settings = parse_verification_settings(arguments)
    measured_mm, extra = load_biometry_options(arguments)
    limbus_mm = measured_mm if arguments.white_to_white is None else arguments.white_to_white
    validate_limbus_mm(limbus_mm)
    video = VideoReader(arguments.videos)
    steps = read_steps(arguments.steps, video.expected_duration_s) if arguments.steps else None
    segmenter = Segmenter(arguments.model, arguments.backend)
    video.width_scale = estimate_width_scale(video, segmenter)
    directory: Path = arguments.out
    extra["fingerprint"] = fingerprint = compute_fingerprint(video.parts)
    pipeline = CasePipeline(
        directory, steps, arguments.technique, limbus_mm, arguments.surgeon, arguments.date, extra
    )
    overlay = directory / OVERLAY_FILE
    overlay_is_input = overlay.resolve() in (part.resolve() for part in video.parts)
    if arguments.overlay and overlay_is_input:
        raise InputError(f"{overlay}: the overlay would replace this video; choose another --out")
    overlay_file = overlay if arguments.overlay else None
    with _lock_output(directory), ExitStack() as stack:
        _require_same_recording(directory / RESULT_FILE, video, fingerprint)
        for name in (*RESULT_FILES, VERIFICATION_FILE, OVERLAY_FILE):
            for leftover in directory.glob(TEMPORARY_FILE_GLOB + name):  # Of a killed run.
                leftover.unlink()
        observations = _observe_with_progress(video, segmenter, overlay_file)
        bar = tqdm(total=1, bar_format=VERIFICATION_FORMAT, leave=False, disable=None, delay=1)
        stack.enter_context(bar)
        reader = make_interval_reader(video.parts, video.part_starts_s, video.width_scale)
        verifier = FlagVerifier(reader, segmenter, settings, lambda x: bar.update(x - bar.n))
        results = pipeline.run_stages(observations, verifier)
        result = next(results)
        if not arguments.overlay and not overlay_is_input:
            overlay.unlink(missing_ok=True)
        for notice in result["notices"]:
            print(notice, file=sys.stderr)
        report = directory / REPORT_FILE
        print(f"Analysed {result['frames_analysed']} frames. Report: {report}", flush=True)
        result = next(results, result)
    for notice in result["second_look"]["notices"] if result["eye_seen"] else []:
        print(notice, file=sys.stderr)
    for flag in result["flags"]:
        print(f"Flag at {format_duration(flag['start_s'])}: {flag['kind']}, {flag['verdict']}")


def load_biometry_options(arguments: Namespace) -> tuple[float | None, dict[str, object]]:
    """Return the white-to-white distance if it is known, and the fields for result.json."""
    if not arguments.biometry:
        return None, {}
    from phacobox.iol import PUBLISHED_MODEL, load_model, predict_eye  # Slow to import.
    from phacobox.iol.table_reader import read_eye_biometry

    model = load_model(arguments.lens_model) if arguments.lens_model else PUBLISHED_MODEL
    biometry = read_eye_biometry(arguments.biometry, model, arguments.patient, arguments.eye)
    return biometry.w2w_mm, {"biometry": biometry.to_json(), "lens": predict_eye(biometry, model)}


def _observe_with_progress(
    video: VideoReader, segmenter: Segmenter, overlay: Path | None
) -> Observations:
    total_s = max(video.expected_duration_s, 1)
    title = f"Analysing {len(video.parts)} parts of one case" if video.parts[1:] else "Analysing"
    interval_s = 0.2 if sys.stderr.isatty() else 10  # Keep log files short.
    bar = tqdm(desc=title, total=total_s, bar_format=PROGRESS_FORMAT, mininterval=interval_s)
    callbacks: list[FrameCallback] = [lambda x: bar.update(min(x.frame.time_s, total_s) - bar.n)]
    with bar, ExitStack() as stack:
        if overlay:
            callbacks.append(stack.enter_context(open_overlay_writer(overlay, video.simulated)))
        observations = observe_video(video, segmenter, callbacks)
        bar.n = total_s
    return observations


@contextmanager
def _lock_output(directory: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()  # Fail before the analysis.
            stack.enter_context(lock_directory(directory, wait=False))
        except BlockingIOError:
            raise InputError(f"{directory}: another analysis is writing here") from None
        except OSError as error:
            raise InputError(f"{directory}: cannot write results here: {error.strerror}") from error
        yield


def _require_same_recording(file: Path, video: VideoReader, fingerprint: str) -> None:
    """Results of release 0.1.0 have no fingerprint, and are matched by duration."""
    if not file.exists():
        return
    previous = read_result(file)
    same_duration = abs(previous["duration_s"] - video.expected_duration_s) < MAX_DURATION_ERROR_S
    if previous.get("fingerprint", fingerprint if same_duration else "") != fingerprint:
        cause = "holds the results of another recording; choose another --out, or delete them"
        raise InputError(f"{file.parent}: {cause}")
