"""Derives problems, each with advice for the operator, from the service's status."""

import time
from collections.abc import Iterator, Sequence

from phacobox.config.schema import Config
from phacobox.service.ipc.messages import SIGNAL_TITLES, Problem, Status
from phacobox.storage.retention_clock import convert_wall_time

LOW_DISK_HOURS = 40  # About one week of surgery.
SIGNAL_ADVICE = {
    "no_device": "Plug the capture device in.",
    "no_signal": "Switch the microscope's camera on, and check its HDMI cable.",
    "colour_bars": "The capture device has no input. Check the camera and its HDMI cable.",
    "unsupported_mode": "Set the camera's output to 1080p30, 1080p25 or 720p.",
    "unsupported_format": "Try another camera resolution, a USB 3 port, or another capture device.",
    "key_not_saved": "Nothing is recorded until then. Type k at the unit's console.",
    "frozen": "The same frame keeps arriving. Check the camera and its HDMI cable.",
}
SKIP_MESSAGES = {
    "armed": "The next patient will not be recorded, as requested.",
    "skipping": "This patient is not being recorded, as requested.",
}
MIN_UNRELIABLE_CASES = 3
TRACKING_ADVICE = (
    "Check the microscope's focus, light and white balance. If they are right, a teacher can "
    "adapt the segmentation model to this microscope under Settings."
)
RETENTION_ADVICE = "Choose a retention rule that removes old video, after a backup if needed."


def find_problems(status: Status, config: Config, down_roles: Sequence[str]) -> list[Problem]:
    """Return errors, then warnings. `down_roles` are the workers that are crashing or stalled."""
    errors = [
        Problem(code=code, level="error", message=message)
        for code, message in _find_errors(status, down_roles)
    ]
    return errors + [
        Problem(code=code, level="warning", message=message)
        for code, message in _find_warnings(status, config.retention.rule)
    ]


def _find_errors(status: Status, down_roles: Sequence[str]) -> Iterator[tuple[str, str]]:
    if status.config_error:
        effects = "The unit removes nothing until this is corrected."
        yield "safe_mode", f"Safe mode. {status.config_error}. {effects}"
    for role in down_roles:
        yield f"{role}_down", f"The {role} worker is not responding, and will be restarted."
    if status.live.model_error:
        yield "model", status.live.model_error
    if _is_capturing(status) and status.capture.disk_full:
        yield "disk_full", f"The disk is full: cases are analysed without video. {RETENTION_ADVICE}"
    if cause := status.storage.job_error:
        yield "job_waiting", f"Analysis is waiting, because {cause}. Choose another model."
    if count := status.storage.damaged_cases:
        yield "damaged", f"{count} of the cases cannot be read. Check the disk; restore a backup."
    if count := status.storage.failed_cases:
        yield "failed", f"{count} of the cases failed. The log says why; a restart retries them."


def _find_warnings(status: Status, retention_rule: str) -> Iterator[tuple[str, str]]:
    capture, live, hours = status.capture, status.live, status.storage.hours_left
    if advice := SIGNAL_ADVICE.get(capture.signal):
        detail = f" ({capture.detail})" if capture.detail else ""
        yield capture.signal, f"{SIGNAL_TITLES[capture.signal]}{detail}. {advice}"
    if capture.frames_dropped > 0.01 * capture.frames > 3 and not capture.disk_full:
        yield "dropping", "Frames are being dropped. Try another USB port, or a faster disk."
    if live.frames_skipped > 0.2 * live.frames_analysed > 300:
        yield "slow", "Live analysis cannot keep up, so final reports come later."
    recent = status.storage.recent_tracking
    if (count := len(recent) - recent.count("good")) >= max(
        MIN_UNRELIABLE_CASES, len(recent) / 2 + 0.5
    ):
        message = f"Tracking was limited or poor in {count} of the last {len(recent)} cases."
        yield "tracking", f"{message} {TRACKING_ADVICE}"
    if live.skip != "off":
        yield f"skip_{live.skip}", SKIP_MESSAGES[live.skip]
    if error := status.storage.vlm_error:
        yield "vlm", f"The VLM {error}. Flags stay unverified until its server recovers."
    if not convert_wall_time(time.time()):
        yield "clock", "The date is not set. Cases get theirs if it is set before a restart."
    is_low = hours is not None and hours < LOW_DISK_HOURS and not capture.disk_full
    if _is_capturing(status) and is_low and retention_rule != "by_space":
        yield "disk_low", f"Under {LOW_DISK_HOURS} hours of video fit on disk. {RETENTION_ADVICE}"
    if _is_capturing(status) and retention_rule == "unset":
        yield "retention", "No retention rule is set, so the disk will fill in time."


def _is_capturing(status: Status) -> bool:
    return status.capture.signal not in ("off", "starting")
