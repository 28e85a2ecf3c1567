"""Disk space budgets: the reserve for analysis, and the space kept for recording."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from phacobox.config.loader import load_config
from phacobox.config.schema import RecordingSettings
from phacobox.errors import InputError
from phacobox.storage.retention_clock import CLOCK_FILE
from phacobox.util.geometry import Size
from phacobox.video.encoder import compute_bit_rate

if TYPE_CHECKING:  # The recorder imports this module, and has no use for the index.
    from phacobox.storage.store import Store

STORAGE_OVERHEAD_RATIO = 1.05  # for the container and the results
RESUME_RATIO = 1.25  # of the reserve
MIN_FREE_HOURS = 10
OPERATING_LIST_HOURS = 5


def compute_reserve_bytes(total_bytes: int, settings: RecordingSettings) -> int:
    """Recording stops at this much free space, so that analysis can continue."""
    return round(min(settings.reserve_gb * 1e9, total_bytes / 20))


def compute_min_free_bytes(total_bytes: int, size: Size | None, settings: RecordingSettings) -> int:
    """Below this much free space, the `by_space` rule removes video."""
    return round(min(MIN_FREE_HOURS * compute_bytes_per_hour(size, settings), total_bytes / 4))


def compute_bytes_per_hour(size: Size | None, settings: RecordingSettings) -> float:
    """Assumes the encoder's maximum bit rate, so the hours left are never overestimated."""
    bit_rate = compute_bit_rate(size or (1920, 1080), settings.megabits_per_s)
    return bit_rate / 8 * 3600 * STORAGE_OVERHEAD_RATIO


def get_available_bytes(data_directory: Path) -> int:
    disk, settings = shutil.disk_usage(data_directory), load_config(data_directory).config.recording
    return max(disk.free - compute_reserve_bytes(disk.total, settings), 0)


def require_disk_space(data_directory: Path, required_bytes: int, item_name: object) -> None:
    """Raise InputError if `required_bytes` exceeds the free space above `recording.reserve_gb`."""
    if required_bytes > (available_bytes := get_available_bytes(data_directory)):
        raise InputError(
            f"{item_name}: insufficient disk space in {data_directory}: "
            f"{required_bytes / 1e6:.0f} MB required, {available_bytes / 1e6:.0f} MB available"
        )


def is_recording_paused(store: "Store") -> bool:
    """Whether free space is below the level at which the recorder resumes."""
    root = store.data_directory
    reserve_bytes = compute_reserve_bytes(
        shutil.disk_usage(root).total, load_config(root).config.recording
    )
    required_bytes = store.segment_buffer.count_video_bytes() + RESUME_RATIO * reserve_bytes
    return store.get_free_bytes() < required_bytes


def get_spare_bytes(store: "Store", *, in_bulk: bool = False) -> int:
    """Return the free space beyond one operating list, or beyond a tenth of a small disk.

    Under `by_space`, old video may be removed for one upload, but not for a copy `in_bulk`.
    """
    data_directory = store.data_directory
    config, disk = load_config(data_directory).config, shutil.disk_usage(data_directory)
    reserved_bytes = compute_reserve_bytes(disk.total, config.recording)
    reserved_bytes += store.segment_buffer.count_video_bytes()
    if (data_directory / CLOCK_FILE).exists():  # A unit that was never served records nothing.
        list_bytes = OPERATING_LIST_HOURS * compute_bytes_per_hour(None, config.recording)
        reserved_bytes += round(min(list_bytes, disk.total / 10))
    if in_bulk and config.retention.rule == "by_space":
        reserved_bytes += compute_min_free_bytes(disk.total, None, config.recording)
    return store.get_free_bytes() - reserved_bytes
