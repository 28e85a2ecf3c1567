"""Every setting, with its default and its limits."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from phacobox.config.base import ConfigSection
from phacobox.config.privacy import PrivacySettings
from phacobox.config.verification import VerificationSettings

IDLE_MINUTES_RANGE = (5, 240)
EncoderName = Literal["auto", "h264_nvenc", "h264_qsv", "h264_nvmpi", "h264_v4l2m2m", "libx264"]


class CaptureSettings(ConfigSection):
    device: str = Field(default="auto", pattern=r"^(auto|none|/dev/.+)$")
    layout: Literal["auto", "flat", "side_by_side", "top_and_bottom"] = "auto"
    scan: Literal["auto", "progressive", "interlaced"] = "auto"
    levels: Literal["auto", "full", "limited"] = "auto"


class RecordingSettings(ConfigSection):
    encoder: EncoderName = "auto"
    megabits_per_s: float = Field(default=8, ge=1, le=50)  # Maximum, at 1080p.
    reserve_gb: float = Field(default=2, ge=0.1)  # Kept free for analysis.


class CaseSettings(ConfigSection):
    pause_minutes: float = Field(default=10, ge=0.1, le=50)  # Without an eye in view.


class RetentionSettings(ConfigSection):
    """`by_age` removes video after `video_days`. `by_space` removes the oldest to free space."""

    rule: Literal["unset", "keep_all", "by_age", "by_space"] = "unset"
    video_days: int = Field(default=365, ge=1, strict=True)  # Lax mode reads `true` as 1.
    footage_days: int = Field(default=7, ge=1, strict=True)


class SegmentationSettings(ConfigSection):
    model: Path | None = None  # Relative to the data directory. None is the shipped model.
    backend: Literal["openvino", "onnxruntime"] | None = None  # None is the fastest.


class SiteSettings(ConfigSection):
    name: str = Field(default="Phacobox", min_length=1, max_length=80)
    idle_minutes: int = Field(default=30, ge=IDLE_MINUTES_RANGE[0], le=IDLE_MINUTES_RANGE[1])


class Config(ConfigSection):
    format: Literal[1] = 1
    capture: CaptureSettings = CaptureSettings()
    recording: RecordingSettings = RecordingSettings()
    cases: CaseSettings = CaseSettings()
    retention: RetentionSettings = RetentionSettings()
    segmentation: SegmentationSettings = SegmentationSettings()
    second_look: VerificationSettings = Field(default_factory=VerificationSettings)
    site: SiteSettings = SiteSettings()
    privacy: PrivacySettings = PrivacySettings()
