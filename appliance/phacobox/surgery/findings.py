"""Computes everything that is concluded from a case's observations. It is rerun after each edit."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from phacobox.constants import TECHNIQUES, TYPICAL_LIMBUS_MM, WHOLE_CASE
from phacobox.errors import InputError
from phacobox.surgery.calibration import load_calibration
from phacobox.surgery.complications.flags import Complications, find_complications
from phacobox.surgery.complications.verification_result import VerificationResult
from phacobox.surgery.detections import remove_static_detections
from phacobox.surgery.eye_geometry import (
    EyeGeometry,
    estimate_eye_geometry,
    is_distorted,
    measure_eye_aspect,
)
from phacobox.surgery.metrics.case_meter import CaseMeter
from phacobox.surgery.metrics.definitions import LandmarkMetrics, StepMetrics
from phacobox.surgery.metrics.intervals import build_periods
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import StepJson, TrackingQuality, list_doubtful_steps
from phacobox.surgery.steps.detection import detect_steps
from phacobox.surgery.steps.priors import Priors
from phacobox.surgery.steps.timeline import STEP_TITLES, Step, validate_steps
from phacobox.surgery.tracking import LandmarkTrack, track_landmarks
from phacobox.surgery.tracking_quality import estimate_error, grade_tracking

LIMBUS_RANGE_MM = (8.0, 16.0)
SHORT_CLIP_STEPS = 3

NO_EYE_NOTICE = "No eye was found in this video, so nothing was measured."
SPARSE_NOTICE = (
    "The frames are too far apart, or repeat too often, to follow movement. Where that is so, "
    "paths, speeds, idle time and insertions are not measured."
)
MSICS_NOTICE = (
    "Automatic findings are unvalidated for manual small-incision surgery (MSICS): "
    "they were developed on phacoemulsification alone."
)
SEVERAL_OPERATIONS_NOTICE = (
    "This recording has more than one operation, so no steps or metrics are given. Import it, "
    "which cuts it into cases, or analyse each separately. If it is one operation, give its steps."
)
FEW_STEPS_NOTICE = (
    "This shows little of an operation, and a step seen alone is easily mistaken for another."
)
GAP_NOTICE = (
    "There is no video for {:.0f} s, after a pause or a clock change. No duration counts it."
)
DISTORTION_NOTICE = (
    "The eye is elongated, so the video seems squeezed or stretched and its distances are wrong. "
    "Check the aspect ratio of the camera and the capture device."
)
STEP_TRUNCATED_NOTICE = "A given step runs past the end of the video, and was cut there."
STEPS_OMITTED_NOTICE = "These given steps start after the video ends, and were left out: {}."

DOUBTFUL_STEPS_NOTICE = (
    "These steps are doubtful: {}. Please check them against the video. Until a person confirms or "
    "corrects them, they are left out of learning curves and comparisons."
)
TRACKING_NOTICES = {
    "limited": "Tracking is limited: instruments are often missed or misclassified in this video, "
    "so treat their metrics with caution.",
    "poor": "Tracking is poor: instruments cannot be followed reliably in this video, so their "
    "metrics and idle time are not measured.",
}


@dataclass
class Findings:
    technique: str
    limbus_mm: float
    limbus_measured: bool  # False if `limbus_mm` is the typical size
    steps_given: bool
    eye: EyeGeometry | None = None  # if None, the other fields keep their defaults
    tracking_quality: TrackingQuality = "poor"
    steps: list[Step] = field(default_factory=list)
    confidences: list[float | None] = field(default_factory=list)  # of each step; None if given
    tracks: dict[str, LandmarkTrack] = field(default_factory=dict)
    meter: CaseMeter | None = None
    metrics: list[LandmarkMetrics] = field(default_factory=list)
    step_metrics: list[StepMetrics] = field(default_factory=list)
    complications: Complications | None = None
    notices: list[str] = field(default_factory=list)

    @property
    def eye_seen(self) -> bool:
        return self.eye is not None

    def serialise_steps(self) -> list[StepJson]:
        return [
            StepJson(step=name, start_s=start_s, end_s=end_s, confidence=confidence)
            for (name, start_s, end_s), confidence in zip(self.steps, self.confidences, strict=True)
        ]


def find(
    observations: Observations,
    steps: Iterable[tuple[str, float, float]] | None = None,
    *,
    technique: str | None = None,
    limbus_mm: float | None = None,
    second_look: VerificationResult | None = None,
    step_priors: Priors | None = None,
) -> Findings:
    """`steps` replace the detected ones. `limbus_mm` is the patient's white-to-white."""
    duration_s, given_steps = observations.source.duration_s, validate_steps(steps or [])
    if technique not in (None, *TECHNIQUES):
        raise InputError(f"{technique!r} is not a technique; choose {' or '.join(TECHNIQUES)}")
    if technique is None and steps is not None:
        technique = "msics" if any(x.step == "nucleus_delivery" for x in given_steps) else "phaco"
    scale_mm = validate_limbus_mm(limbus_mm)
    findings = Findings(technique or "phaco", scale_mm, limbus_mm is not None, steps is not None)
    findings.eye = estimate_eye_geometry(observations.frames, scale_mm)
    if findings.eye is None:
        findings.notices.append(NO_EYE_NOTICE)
        return findings

    # Detection also runs with given steps, so that an edit does not change the tracking quality.
    frames = remove_static_detections(observations.frames)
    detection, calibration = (
        detect_steps(frames, duration_s, technique, step_priors),
        load_calibration(),
    )
    findings.technique = detection.technique
    findings.tracking_quality = grade_tracking(estimate_error(frames, detection, calibration))
    later_starts_s = observations.later_case_starts_s if steps is None else []
    if steps is None and not later_starts_s:
        findings.steps = detection.steps
        findings.confidences = (
            calibration.step_confidence.predict(detection.features).round(2).tolist()
        )
    else:
        end_s = round(duration_s, 3)
        findings.steps = [
            x._replace(end_s=min(x.end_s, end_s)) for x in given_steps if x.start_s < end_s
        ]
        findings.confidences = [None] * len(findings.steps)
    findings.tracks = track_landmarks(frames, findings.steps)
    findings.meter = meter = CaseMeter(frames, duration_s, findings.eye, findings.tracks)
    is_tracked = findings.tracking_quality != "poor"
    findings.metrics, findings.step_metrics = meter.measure(findings.steps, is_tracked)
    findings.complications = find_complications(observations, findings.steps, second_look)
    is_sparse = len(frames) == 1 or not meter.timing.supports_motion(
        build_periods([], duration_s)[0]
    )
    findings.notices = _collect_notices(findings, given_steps, duration_s, is_sparse)
    if gap_s := sum(end_s - start_s for start_s, end_s in meter.timing.gaps_s):
        findings.notices.append(GAP_NOTICE.format(gap_s))
    if is_distorted(measure_eye_aspect(frames)):
        findings.notices.append(DISTORTION_NOTICE)
    if later_starts_s:  # Figures pooled over several patients describe none of them.
        findings.metrics, findings.step_metrics = [], [StepMetrics(WHOLE_CASE, duration_s)]
        findings.notices.insert(0, _describe_operations(later_starts_s))
    return findings


def validate_limbus_mm(limbus_mm: float | None) -> float:
    low, high = LIMBUS_RANGE_MM
    if limbus_mm is not None and not low <= limbus_mm <= high:
        raise InputError(f"white-to-white is {limbus_mm:g}; it must be {low:g} to {high:g} mm")
    return limbus_mm or TYPICAL_LIMBUS_MM


def _describe_operations(later_starts_s: list[float]) -> str:
    times = ", ".join(f"{start_s // 60:.0f}:{start_s % 60:02.0f}" for start_s in later_starts_s)
    return f"{SEVERAL_OPERATIONS_NOTICE} Another operation begins at {times}."


def _collect_notices(
    findings: Findings, given_steps: list[Step], duration_s: float, is_sparse: bool
) -> list[str]:
    def join_titles(names: Iterable[str]) -> str:
        return ", ".join(dict.fromkeys(STEP_TITLES[name] for name in names))

    doubtful = join_titles(list_doubtful_steps(findings.serialise_steps()))
    omitted = join_titles(step.step for step in given_steps[len(findings.steps) :])
    conditions = {
        TRACKING_NOTICES.get(findings.tracking_quality, ""): findings.tracking_quality != "good",
        DOUBTFUL_STEPS_NOTICE.format(doubtful): doubtful,
        SPARSE_NOTICE: is_sparse,
        MSICS_NOTICE: findings.technique == "msics",
        FEW_STEPS_NOTICE: not findings.steps_given and 0 < len(findings.steps) < SHORT_CLIP_STEPS,
        STEP_TRUNCATED_NOTICE: any(x.start_s < duration_s < x.end_s - 1 for x in given_steps),
        STEPS_OMITTED_NOTICE.format(omitted): omitted,
    }
    return [notice for notice, applies in conditions.items() if applies]
