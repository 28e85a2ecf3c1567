"""Copies of a case for use outside the unit. The stored case is only read.

Each has only allowlisted fields and pixels. They are not anonymous: an iris can identify a person.
"""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import cast

import cv2
import numpy as np

from phacobox.analysis.eye_region import EyeRegionMask
from phacobox.errors import InputError
from phacobox.storage.annotations import CaseAnnotations
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import CaseResult
from phacobox.video.images import encode_jpeg, limit_size
from phacobox.video.reader import SIMULATED_TAG, VideoReader
from phacobox.video.seek import make_interval_reader
from phacobox.video.writer import open_video_writer

CLIP_PX, IMAGE_PX, MASKED_VIDEO_PX = 640, 384, 1280
# A field that is not listed, such as one that a later release adds, is treated as identifying.
RESULT_ALLOWLIST = (
    *("format", "phacobox", "model", "backend", "simulated", "notices", "surgeon", "technique"),
    *("duration_s", "frames_analysed", "width_px", "eye_seen", "limbus_measured", "steps_given"),
    *("steps", "metrics", "step_metrics", "tracking_quality", "searches", "second_look"),
)
ANNOTATION_ALLOWLIST = {"surgeon", "technique", "steps", "reviews", "operators", "ratings"}


def pseudonymise_result(result: CaseResult) -> CaseResult:
    """The VLM's text is removed, because it can quote a burned-in name."""
    fields = {name: value for name, value in result.items() if name in RESULT_ALLOWLIST}
    flags = [{**x, "vlm": None, "reason": ""} if x["vlm"] else x for x in result["flags"]]
    limbus_mm = None if result["limbus_measured"] else result["limbus_mm"]  # It is biometry.
    return cast(CaseResult, fields | {"date": None, "flags": flags, "limbus_mm": limbus_mm})


def pseudonymise_annotations(annotations: CaseAnnotations) -> CaseAnnotations:
    return CaseAnnotations(**annotations.model_dump(include=ANNOTATION_ALLOWLIST))


def pseudonymise_observations(observations: Observations, mask: EyeRegionMask) -> Observations:
    """Applies the blanking regions, and the eye region to the whole stills of release 0.1.0."""
    stills = {}
    for time_s, jpeg in observations.stills.items():
        if (rgb := cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)) is not None:
            stills[time_s] = encode_jpeg(mask.mask_image(rgb, time_s))
    return replace(observations, stills=stills)


def write_clip(
    video: Path,
    file: Path,
    start_s: float,
    end_s: float,
    mask: EyeRegionMask | None,
    simulated: bool,
) -> None:
    """Re-encode, which drops audio and metadata. Without `mask`, keep the whole frame."""
    frames = make_interval_reader([video], [0.0])(start_s, end_s)
    if not (first := next(frames, None)):
        raise InputError("the recording has no frame between those times")
    size = (CLIP_PX, CLIP_PX) if mask else first.size
    with open_video_writer(file, size, SIMULATED_TAG if simulated else "") as write_frame:
        for frame in chain([first], frames):
            rgb = mask.crop_frame(frame, CLIP_PX) if mask else frame.to_rgb()
            write_frame(rgb, frame.time_s - first.time_s)


def write_masked_video(video: Path, file: Path, mask: EyeRegionMask) -> None:
    """The frames are not cropped, so that the overlay's coordinates still apply."""
    source = VideoReader([video])
    frames = source.read_frames(decoder_threads=1)
    size = limit_size((first := next(frames)).size, MASKED_VIDEO_PX)
    with open_video_writer(file, size, SIMULATED_TAG if source.simulated else "") as write_frame:
        for frame in chain([first], frames):
            rgb = mask.mask_image(frame.to_rgb(size), frame.time_s, frame.full_box)
            write_frame(rgb, frame.time_s)


def extract_eye_image(video: Path, time_s: float, mask: EyeRegionMask) -> bytes:
    """Return a JPEG, or b"" if there is no frame at `time_s`."""
    frame = next(make_interval_reader([video], [0.0])(time_s - 0.02, time_s + 1), None)
    return encode_jpeg(mask.crop_frame(frame, IMAGE_PX)) if frame else b""
