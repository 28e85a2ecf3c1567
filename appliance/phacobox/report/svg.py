"""SVG path data and axis ticks."""

import math

import numpy as np

TIME_TICKS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200)


def format_path(
    points: np.ndarray, segment_ids: np.ndarray | None = None, closed: bool = False
) -> str:
    """Return path data through x + iy `points`, with a new subpath for each of `segment_ids`."""
    is_start = (
        np.diff(np.zeros(len(points)) if segment_ids is None else segment_ids, prepend=np.nan) != 0
    )
    xs, ys = (np.round(part).astype(int).tolist() for part in (points.real, points.imag))
    # A subpath starts with a zero-length line, so that a single point is drawn as a dot.
    commands = "".join(
        f"M{x} {y}h0L{x} {y}" if starts_segment else f" {x} {y}"
        for x, y, starts_segment in zip(xs, ys, is_start.tolist(), strict=True)
    )
    return commands + "Z" * closed


def format_tick(value: float) -> str:
    return f"{value:,.10g}".replace("-", "−")


def choose_time_ticks(duration_s: float, max_count: int = 10) -> list[int]:
    interval_s = next(
        (tick for tick in TIME_TICKS_S if duration_s / tick < max_count), TIME_TICKS_S[-1]
    )
    return list(range(0, math.floor(duration_s) + 1, interval_s))


def choose_value_ticks(low: float, high: float, max_count: int = 4) -> list[float]:
    """Return round values that cover the range from `low` to `high`."""
    min_step = (high - low or abs(high) or 1) / max_count
    power = 10 ** math.floor(math.log10(min_step))
    step = next(power * size for size in (1, 2, 5, 10) if power * size >= min_step)
    first = math.floor(low / step)
    return [round(n * step, 9) for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
