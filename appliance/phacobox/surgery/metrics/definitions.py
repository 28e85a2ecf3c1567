"""Every metric, with its unit and meaning. None is "not measured", and never means zero."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar


class MetricDefinition(NamedTuple):
    title: str
    unit: str
    better: str  # "lower", "higher" or "neither"
    decimals: int
    meaning: str


def define_metric(title: str, unit: str, better: str, decimals: int, meaning: str) -> Any:
    definition = MetricDefinition(title, unit, better, decimals, meaning)
    return field(default=None, metadata={"definition": definition})


@dataclass
class LandmarkMetrics:
    """How one landmark moved during one step (all its occurrences), or the whole case."""

    step: str
    landmark: str
    seen_pct: float | None = define_metric(
        "Seen", "%", "neither", 0, "Percentage of the step's frames in which the landmark was seen."
    )
    tracked_s: float | None = define_metric(
        "Tracked", "s", "neither", 0, "Time over which its motion was tracked."
    )
    path_px: float | None = define_metric(
        "Path", "px", "lower", 0, "Distance travelled in the image, without jitter."
    )
    path_mm: float | None = define_metric(
        "Path", "mm", "lower", 0, "The same, scaled by the limbus."
    )
    path_on_eye_mm: float | None = define_metric(
        "Path relative to the eye", "mm", "lower", 0,
        "Distance that a tip travelled relative to the limbus, so without panning and zooming.",
    )  # fmt: skip
    max_speed_px_s: float | None = define_metric(
        "Top speed", "px/s", "neither", 0, "Highest speed in the image, kept up for 0.2 s."
    )
    max_speed_mm_s: float | None = define_metric(
        "Top speed", "mm/s", "neither", 1, "The same, scaled by the limbus."
    )
    max_speed_on_eye_mm_s: float | None = define_metric(
        "Top speed relative to the eye", "mm/s", "neither", 1,
        "Highest speed of a tip relative to the limbus.",
    )  # fmt: skip
    covered_area_pct: float | None = define_metric(
        "Covered area", "%", "lower", 1,
        "Percentage of the frame within 5 px of the path, with the frame scaled to 456 px wide.",
    )  # fmt: skip
    covered_area_px2: float | None = define_metric(
        "Covered area", "px²", "lower", 0, "The same area in the video's own pixels."
    )
    covered_area_mm2: float | None = define_metric(
        "Covered area", "mm²", "lower", 1, "Area within 0.25 mm of the path."
    )
    covered_area_on_eye_mm2: float | None = define_metric(
        "Covered area relative to the eye", "mm²", "lower", 1,
        "Area of the eye within 0.25 mm of a tip's path.",
    )  # fmt: skip
    smoothness: float | None = define_metric(
        "Smoothness", "", "higher", 2,
        "Spectral arc length of a tip's speed: the median over 2 s windows. Nearer zero is "
        "smoother. Needs 20 frames a second.",
    )  # fmt: skip
    insertions: float | None = define_metric(
        "Insertions", "", "lower", 0, "Times that the tip came to the eye after a second away."
    )


@dataclass
class StepMetrics:
    """Time, view and pupil during one step (all its occurrences), or the whole case."""

    step: str
    duration_s: float | None = define_metric(
        "Duration", "s", "lower", 0, "Time in the step. For the whole case, the recording's length."
    )
    operating_s: float | None = define_metric(
        "Operating time", "s", "lower", 0,
        "From the start of the first step to the end of the last. Whole case only, if the "
        "recording shows a whole operation; idle time, view and pupil are measured over this.",
    )  # fmt: skip
    idle_s: float | None = define_metric(
        "Idle", "s", "lower", 0, "Time with the eye in view and no instrument at it."
    )
    instrument_insertions: float | None = define_metric(
        "Insertions", "", "lower", 0, "Insertions of all instruments together."
    )
    instrument_seen_pct: float | None = define_metric(
        "Instrument seen",
        "%",
        "neither",
        0,
        "Percentage of the time with any instrument at the eye.",
    )
    tip_path_mm: float | None = define_metric(
        "Instrument path",
        "mm",
        "lower",
        0,
        "The sum of the paths, relative to the eye, of the tips whose path is validated.",
    )
    tip_smoothness: float | None = define_metric(
        "Smoothness", "", "higher", 2, "Smoothness of the instrument that was seen longest."
    )
    eye_seen_pct: float | None = define_metric(
        "Eye seen", "%", "higher", 0, "Percentage of the frames in which the limbus was seen."
    )
    off_centre_mm: float | None = define_metric(
        "Eye off centre", "mm", "lower", 1,
        "Mean distance of the limbus's centre from the centre of the image.",
    )  # fmt: skip
    zoom_variation_pct: float | None = define_metric(
        "Zoom variation", "%", "lower", 1,
        "Standard deviation of the limbus's size in the image, over its mean.",
    )  # fmt: skip
    in_focus_pct: float | None = define_metric(
        "In focus", "%", "higher", 0,
        "Percentage of the time that is sharp, both absolutely and against the rest of this case.",
    )  # fmt: skip
    pupil_mm: float | None = define_metric(
        "Pupil", "mm", "neither", 1, "Median apparent pupil diameter."
    )
    pupil_min_mm: float | None = define_metric(
        "Smallest pupil", "mm", "neither", 1, "Smallest apparent diameter that lasted 3 s."
    )
    near_iris_s: float | None = define_metric(
        "Phaco tip near the iris", "s", "lower", 1,
        "Time within 0.5 mm of the pupil's edge or over the iris, other than by the wound.",
    )  # fmt: skip


MetricRow = TypeVar("MetricRow", LandmarkMetrics, StepMetrics)


def get_definitions(row: type) -> dict[str, MetricDefinition]:
    return {f.name: f.metadata["definition"] for f in fields(row) if f.metadata}


LANDMARK_METRICS, STEP_METRICS = get_definitions(LandmarkMetrics), get_definitions(StepMetrics)
METRICS = LANDMARK_METRICS | STEP_METRICS
# The step metrics that learning curves follow. Duration is first: it explains much of the rest.
HEADLINE_METRICS = (
    "duration_s",
    "tip_path_mm",
    "idle_s",
    "instrument_insertions",
    "off_centre_mm",
)


def round_metrics(row: MetricRow) -> MetricRow:
    """Convert to Python floats, with two more decimals than are shown."""
    for name, value in vars(row).items():
        if name in METRICS and value is not None and not isinstance(value, int):
            setattr(row, name, round(float(value), METRICS[name].decimals + 2))
    return row
