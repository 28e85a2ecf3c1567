"""Converts container timestamps to times that start at zero and increase strictly."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import TypeVar

DEFAULT_FRAME_INTERVAL_S = 1 / 30
MAX_FRAME_GAP_S = 3600  # a larger step forward is a clock reset
MAX_JITTER_S = 1.0  # a larger step backward is a clock reset
TIME_TOLERANCE_S = 1e-3  # times closer than this belong to the same frame

Item = TypeVar("Item")


def normalise_timestamps(
    items: Iterable[tuple[Item, float | None]], interval_s: float, origin_s: float | None = None
) -> Iterator[tuple[Item, float]]:
    """Remove clock resets, drop late items, and extrapolate invalid timestamps by `interval_s`.

    `origin_s` is the timestamp of time zero, by default that of the first item.
    """
    time_s = None
    for current, following in pairwise(chain(items, [None])):
        assert current
        item, timestamp_s = current
        expected_s = 0.0 if time_s is None else time_s + interval_s
        if timestamp_s is not None and origin_s is not None and time_s is not None:
            if _is_outlier(timestamp_s, origin_s + expected_s, following and following[1]):
                timestamp_s = None
            elif not -MAX_JITTER_S < timestamp_s - origin_s - expected_s < MAX_FRAME_GAP_S:
                origin_s = None
            elif timestamp_s - origin_s <= time_s:
                continue
        if timestamp_s is None:
            time_s = expected_s
        else:
            origin_s = timestamp_s - expected_s if origin_s is None else origin_s
            time_s = timestamp_s - origin_s
        yield item, time_s


def measure_timeline(timestamps_s: Sequence[float | None], interval_s: float) -> tuple[float, bool]:
    """Return the normalised duration, and whether normalising only subtracts a constant."""
    times = list(normalise_timestamps(zip(timestamps_s, timestamps_s, strict=True), interval_s))
    offsets_s = [timestamp_s - time_s for timestamp_s, time_s in times if timestamp_s is not None]
    is_continuous = bool(offsets_s) and max(offsets_s) - min(offsets_s) < TIME_TOLERANCE_S
    return (times[-1][1] + interval_s if times else 0.0), is_continuous


def _is_outlier(timestamp_s: float, expected_s: float, next_s: float | None) -> bool:
    """Whether `timestamp_s` is far from `expected_s` while the next timestamp is near it."""
    if next_s is None:
        return False
    return abs(timestamp_s - expected_s) > MAX_JITTER_S > abs(next_s - expected_s)
