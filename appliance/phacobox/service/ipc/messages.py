"""Messages on the control socket. None of them identifies a patient.

Other releases read `Status` and send `Request` during an upgrade, so their field names are fixed.
"""

from typing import Literal

from pydantic import BaseModel

from phacobox.constants import LiveCommand

SignalState = Literal[
    "starting", "live", "off", "no_device", "no_signal", "colour_bars", "frozen", "ended",
    "unsupported_mode", "unsupported_format", "key_not_saved",
]  # fmt: skip
WorkerRole = Literal["recorder", "live", "clerk", "site", "job"]  # "clerk" is maintenance.

SIGNAL_TITLES: dict[SignalState, str] = {
    "starting": "Starting",
    "live": "Live",
    "off": "Capture is off",
    "no_device": "No capture device",
    "no_signal": "No signal",
    "colour_bars": "Colour bars",
    "frozen": "Frozen video",
    "unsupported_mode": "Unsupported video mode",
    "unsupported_format": "Unsupported pixel format",
    "key_not_saved": "Waiting for the recovery key to be saved",
    "ended": "The replayed video has ended",
}


class CaptureStatus(BaseModel):
    signal: SignalState = "starting"
    source: str = ""  # The device's name.
    mode: str = ""  # Such as "1920×1080, 30 fps, mjpeg"
    detail: str = ""  # Why the device cannot be used.
    corrections: list[str] = []  # Such as "deinterlaced"
    size: tuple[int, int] | None = None  # As recorded.
    size_changes: int = 0
    encoder: str = ""
    recording: bool = False
    disk_full: bool = False
    time_s: float = 0.0  # Run time: seconds since this run of the service began.
    written_s: float = 0.0  # Run time up to which segments are written.
    frames: int = 0
    frames_recorded: int = 0
    frames_dropped: int = 0

    @property
    def summary(self) -> str:
        parts = SIGNAL_TITLES[self.signal], self.source, self.mode, self.detail
        return ", ".join(filter(None, parts))


class LiveAlert(BaseModel):
    kind: str  # near_iris or eye_left_view
    time_s: float  # From the start of the case.


class LiveStatus(BaseModel):
    ready: bool = False
    model: str = ""
    backend: str = ""
    model_error: str = ""
    case_id: str | None = None
    case_s: float = 0.0
    manual: bool = False
    eye_in_view: bool = False
    operating: bool = False  # An eye was recently in view, or a manual case is open.
    # Armed: the next patient will not be recorded. Skipping: that patient is here now.
    skip: Literal["off", "armed", "skipping"] = "off"
    step: str | None = None
    landmarks: dict[str, tuple[float, float]] = {}  # As fractions of the frame size.
    outlines: dict[str, list[list[tuple[float, float]]]] = {}  # Polygons by class, likewise.
    risks: dict[str, float | None] = {}  # 1 is the threshold; None is not measured
    alerts: list[LiveAlert] = []  # The case's most recent.
    alerting: list[str] = []  # The kinds that are active now.
    frames_analysed: int = 0
    frames_skipped: int = 0  # Analysed later from the recording.
    frames_within_100_ms: int = 0
    latency_ms: float = 0.0  # 99th percentile over the last minute.

    def find_command_error(self, command: LiveCommand, case_id: str | None) -> str:
        """Return why `command` is refused, or "". `case_id` is as for Link.command."""
        if case_id is not None and case_id != (self.case_id or ""):
            return "the running case has changed since it was requested"
        if command == "start" and self.skip != "off" and not self.case_id:
            return "a skip is in force; cancel it with unskip first"
        return ""


class StorageStatus(BaseModel):
    total_bytes: int = 0
    free_bytes: int = 0
    tape_bytes: int = 0  # Video in the segment buffer.
    hours_left: float | None = None
    cases: int = 0
    damaged_cases: int = 0
    failed_cases: int = 0
    recent_tracking: list[str] = []  # The tracking quality of the latest cases.
    queued: int = 0  # Cases waiting for analysis or verification.
    job: str = ""  # The job in the job process.
    job_case_id: str | None = None
    job_progress: float = 0.0  # 0 to 1
    vlm_error: str = ""  # Of the last probe of the VLM server.
    job_error: str = ""  # Why that job is waiting.


class Problem(BaseModel):
    code: str
    level: Literal["warning", "error"]
    message: str  # The cause and the remedy.

    def __str__(self) -> str:
        return f"{self.level.title()}: {self.message}"


class Status(BaseModel):
    version: str = ""
    uptime_s: float = 0.0
    healthy: bool = False  # The recorder and live analysis are advancing
    config_error: str = ""  # Not empty in safe mode.
    restarts: dict[str, int] = {}  # By WorkerRole.
    problems: list[Problem] = []
    capture: CaptureStatus = CaptureStatus()
    live: LiveStatus = LiveStatus()
    storage: StorageStatus = StorageStatus()

    @property
    def patient_present(self) -> bool:
        """Whether a patient may be present, which defers updates and engineers' previews."""
        live = self.live
        return bool(live.case_id) or live.eye_in_view or live.skip != "off"

    @property
    def summary(self) -> str:
        activity = "recording a case" if self.live.case_id else "no case is running"
        return f"{SIGNAL_TITLES[self.capture.signal]}; {activity}"


class WorkerPost(BaseModel):
    """A worker's heartbeat, with its own section of the status."""

    role: WorkerRole
    advanced_s: float  # Monotonic time of its last progress.
    capture: CaptureStatus | None = None
    storage: StorageStatus | None = None
    job_progress: float = 0.0
    job_error: str = ""
    live: LiveStatus | None = None  # This and the remaining fields come from the live worker.
    withholding: bool = False
    preview: str = ""  # A JPEG in Base64.
    command_results: dict[int, bool] = {}  # Whether each recent command was applied, by ID.


class SharedState(BaseModel):
    """The response to a WorkerPost: what each worker needs from the others."""

    capture: CaptureStatus = CaptureStatus()
    advanced_s: dict[WorkerRole, float] = {}
    commands: dict[int, tuple[LiveCommand, str | None]] = {}  # Pending, with case IDs, by ID.
    withholding: bool = False  # The current patient must not be recorded.
    operating: bool = False
    preview_requested: bool = False
    buffered_bytes: int = 0
    all_started: bool = False  # Every worker other than the recorder has posted.
    pipeline_stopped: bool = False  # The recorder and live analysis have exited for good.


class Request(BaseModel):
    what: Literal["status", "preview", "command", "begin", "post"]
    command: LiveCommand | None = None
    case_id: str | None = None
    post: WorkerPost | None = None
