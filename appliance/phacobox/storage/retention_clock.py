"""The clock that measures age for retention. Changing the system date cannot move it far."""

from datetime import datetime, timezone
from pathlib import Path

from phacobox.errors import InputError
from phacobox.storage.json_document import JsonDocument

CLOCK_FILE = "clock.json"
MIN_VALID_DATE = datetime(2025, 1, 1, tzinfo=timezone.utc)  # an earlier date means it was never set
DAY_S = 86400
MAX_DOWNTIME_S = 31 * DAY_S


class RetentionClock(JsonDocument):
    """Counts uptime, plus downtime of at most MAX_DOWNTIME_S."""

    elapsed_s: float = 0.0
    wall_s: float | None = None  # the Unix time of `elapsed_s`

    @classmethod
    def load_if_valid(cls, file: Path) -> "RetentionClock | None":
        try:
            return cls.load(file)
        except (FileNotFoundError, InputError):
            return None

    def get_elapsed_at(self, wall_s: float) -> float:
        gap_s = 0.0 if self.wall_s is None else wall_s - self.wall_s
        return self.elapsed_s + (gap_s if 0 < gap_s <= MAX_DOWNTIME_S else 0.0)


def convert_wall_time(wall_s: float) -> datetime | None:
    if wall_s < MIN_VALID_DATE.timestamp():
        return None
    return datetime.fromtimestamp(round(wall_s), timezone.utc)
