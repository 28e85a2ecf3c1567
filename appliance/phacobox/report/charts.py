"""The chart that the `chart` macro in macros.html draws, and the plots of a metric across cases."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from phacobox.report import svg
from phacobox.report.rendering import format_metric
from phacobox.surgery.metrics.definitions import METRICS
from phacobox.surgery.ratings import MAX_RATING, MIN_RATING

MAX_LINKED_DOTS = 150  # earlier cases are drawn as one path, without links
MAX_TREND_POINTS = 120

CasePoint = tuple[str, float | None, str | None]  # label, value and URL


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]  # label by value


@dataclass
class Chart:
    """Points are x + iy in axis units. A `y` axis with no ticks means that nothing was measured."""

    x: Axis
    y: Axis
    title: str = ""
    note: str = ""
    width: int = 264  # of the plot area, in pixels
    height: int = 146
    paths: dict[str, str] = field(default_factory=dict)  # SVG path data by CSS class
    dots: list[tuple[int, int, str, str | None]] = field(default_factory=list)  # with title, URL
    model_changes: list[int] = field(default_factory=list)

    def to_pixel_x(self, x: np.ndarray | float) -> np.ndarray:
        return np.asarray(
            np.rint((x - self.x.low) / (self.x.high - self.x.low) * self.width).astype(int)
        )

    def to_pixel_y(self, y: np.ndarray | float) -> np.ndarray:
        return np.asarray(
            np.rint((self.y.high - y) / (self.y.high - self.y.low) * self.height).astype(int)
        )

    def add_path(self, css_class: str, points: np.ndarray, closed: bool = False) -> None:
        pixels = self.to_pixel_x(points.real) + 1j * self.to_pixel_y(points.imag)
        self.paths[css_class] = self.paths.get(css_class, "") + svg.format_path(
            pixels, None, closed
        )

    def add_cloud(self, points: np.ndarray) -> None:
        """Add unlabelled dots, at most one for each square of two pixels."""
        pixels = np.unique(
            self.to_pixel_x(points.real) // 2 + self.to_pixel_y(points.imag) // 2 * 1j
        )
        self.paths["cloud"] = svg.format_path(2 * pixels, np.arange(len(pixels)))


def plot_learning_curve(
    cases: Sequence[CasePoint], metric: str, models: Sequence[str] = ()
) -> Chart:
    """Plot `cases` in order, with their running median and quartiles, and changes of `models`."""
    count = len(cases)
    ticks = {1, *(n for n in svg.choose_value_ticks(0, count, 6) if 1 <= n <= count and n % 1 == 0)}
    x = Axis("Case", 0.5, count + 0.5, {n: f"{n:,.0f}" for n in sorted(ticks)})
    chart, points = _plot_cases(cases, np.arange(1, count + 1), metric, x)
    if len(points):
        changes = (n + 0.5 for n in range(1, len(models)) if models[n] != models[n - 1])
        chart.model_changes = sorted({int(chart.to_pixel_x(n)) for n in changes})
    if len(points) >= 4:
        half = min(max(len(points) // 10, 2), 50)
        rows = np.unique(np.linspace(0, len(points) - 1, MAX_TREND_POINTS).round().astype(int))
        windows = sliding_window_view(np.pad(points.imag, half, "reflect"), 2 * half + 1)[rows]
        lower, median, upper = points.real[rows] + 1j * np.quantile(windows, [0.25, 0.5, 0.75], 1)
        chart.add_path("band", np.append(upper, lower[::-1]), closed=True)
        chart.add_path("line", median)
    return chart


def plot_rating_scatter(
    cases: Sequence[CasePoint],
    ratings: Sequence[float],
    metric: str,
    scale: tuple[int, int] = (MIN_RATING, MAX_RATING),
) -> Chart:
    low, high = scale
    ticks = range(low, high + 1, (high - low) // 10 + 1)
    x = Axis("Mean rating", low - 0.2, high + 0.2, {n: str(n) for n in ticks})
    return _plot_cases(cases, np.clip(ratings, x.low, x.high), metric, x)[0]


def _plot_cases(
    cases: Sequence[CasePoint], xs: np.ndarray, metric: str, x: Axis
) -> tuple[Chart, np.ndarray]:
    """Return the chart, and the points of the cases that have a value."""
    values = np.array([value for _, value, _ in cases], float)
    rows = np.flatnonzero(np.isfinite(values))
    points = xs[rows] + 1j * values[rows]
    if not len(rows):
        return Chart(Axis(x.title, 0, 1, {}), Axis("", 0, 1, {})), points
    chart = Chart(x, _build_metric_axis(values[rows], metric))
    for row in rows[-MAX_LINKED_DOTS:]:
        label, value, url = cases[row]
        position = int(chart.to_pixel_x(xs[row])), int(chart.to_pixel_y(values[row]))
        chart.dots.append((*position, f"{label}: {format_metric(value, metric, True)}", url))
    chart.add_cloud(points[:-MAX_LINKED_DOTS])
    return chart, points


def _build_metric_axis(values: np.ndarray, metric: str) -> Axis:
    """The axis includes zero for positive values, so that a small change looks small."""
    low, high, definition = min(float(values.min()), 0), float(values.max()), METRICS[metric]
    if high >= 0 and not definition.decimals:
        high = max(high, 4)
    if definition.unit == "s" and not definition.decimals:
        unit_s = 60 if high > 120 else 1
        times_s = [tick * unit_s for tick in svg.choose_value_ticks(0, high / unit_s)]
        ticks = {time_s: format_metric(time_s, metric) for time_s in times_s}
    else:
        ticks = {tick: svg.format_tick(tick) for tick in svg.choose_value_ticks(low, high)}
    return Axis("", min(ticks), max(ticks), ticks)
