"""The schema of result.json, and the names of the files beside it. Quick to import."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, TypeAdapter
from typing_extensions import NotRequired, TypedDict

from phacobox.constants import STEPS, TECHNIQUES, WHOLE_CASE
from phacobox.errors import InputError
from phacobox.surgery.metrics.definitions import METRICS
from phacobox.util.formats import check_format_version

RESULT_FILE = "result.json"
OBSERVATIONS_FILE = "observations.npz"
TRACKS_FILE = "tracks.csv"
FIGURES_FILE = "figures.zip"
REPORT_FILE = "report.html"
# In order of replacement: result.json comes last, and so marks a complete directory.
RESULT_FILES = (OBSERVATIONS_FILE, TRACKS_FILE, FIGURES_FILE, REPORT_FILE, RESULT_FILE)
MAX_METRIC_VALUE = 1e12
MIN_CONFIDENCE = 0.8

TrackingQuality = Literal["good", "limited", "poor"]


def _require_member(names: tuple[str, ...]) -> AfterValidator:
    return AfterValidator(names.index)


def _validate_metric_row(row: dict[str, Any]) -> None:
    in_range = all(abs(row[name] or 0) < MAX_METRIC_VALUE for name in row.keys() & METRICS)
    if not in_range or row["step"] not in (WHOLE_CASE, *STEPS):
        raise ValueError("invalid step or metric value")


# A serialised StepMetrics or LandmarkMetrics, whose values are looked up by metric name.
MetricRow = Annotated[dict[str, Any], AfterValidator(_validate_metric_row)]


class StepJson(TypedDict):
    step: Annotated[str, _require_member(STEPS)]
    start_s: float
    end_s: float
    confidence: NotRequired[float | None]  # None if a person set the step; absent in 0.1.0.


def is_doubtful(step: StepJson) -> bool:
    confidence = step.get("confidence")
    return confidence is not None and confidence < MIN_CONFIDENCE


def list_doubtful_steps(steps: list[StepJson]) -> list[str]:
    """Return the names with a doubtful occurrence. Their metrics are not compared or charted."""
    return list(dict.fromkeys(step["step"] for step in steps if is_doubtful(step)))


class VlmAnswerJson(TypedDict):
    verdict: Literal["yes", "no", "unsure"]
    confidence: Literal["low", "medium", "high"]
    reason: str


class FlagJson(TypedDict):
    kind: str
    start_s: float
    end_s: float
    verdict: str
    frame_s: float
    score: float
    sam_score: float | None
    vlm: VlmAnswerJson | None
    reason: str


class SearchJson(TypedDict):
    kind: str
    outcome: str
    searched: str
    spans_s: list[list[float]]
    searched_s: float
    measured_s: float


class VerificationJson(TypedDict):
    sam: str | None
    whole_case: bool
    vlm: str | None
    vlm_passed_check: bool  # Qualified for all kinds.
    sam_qualified: NotRequired[list[str]]  # Kinds. Both are absent in release 0.1.0.
    vlm_qualified: NotRequired[list[str]]
    flags_waiting: int
    notices: list[str]


class ComplicationsJson(TypedDict):
    flags: list[FlagJson]
    searches: NotRequired[list[SearchJson]]  # Both are absent if no eye was detected.
    second_look: NotRequired[VerificationJson]


class CaseResult(ComplicationsJson):
    format: int
    phacobox: str
    model: str
    backend: str
    simulated: bool
    notices: list[str]
    duration_s: float
    frames_analysed: int
    width_px: Annotated[int, Field(gt=0, lt=10**6)] | None
    eye_seen: bool
    technique: Annotated[str, _require_member(TECHNIQUES)]
    limbus_mm: float | None  # None if it is measured and the result is pseudonymised.
    limbus_measured: bool
    tracking_quality: NotRequired[TrackingQuality]  # Absent in 0.1.0.
    steps_given: bool
    steps: list[StepJson]
    metrics: list[MetricRow]
    step_metrics: list[MetricRow]
    surgeon: str | None
    date: str | None  # ISO 8601
    fingerprint: NotRequired[str]  # Of the video files, from `analyze` and `batch`.
    biometry: NotRequired[dict[str, Any] | None]  # Biometry.to_json()
    lens: NotRequired[dict[str, Any] | None]  # iol.predict_eye()


_VALIDATOR = TypeAdapter(CaseResult)


def read_result(file: Path) -> CaseResult:
    """Return the validated content of `file` unchanged, including fields of later releases."""
    try:
        result: CaseResult = json.loads(file.read_bytes())
        check_format_version(result["format"], file)
        _VALIDATOR.validate_python(result, strict=True)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{file}: not a Phacobox result, or damaged") from error
    return result
