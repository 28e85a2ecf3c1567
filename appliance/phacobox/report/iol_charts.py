"""The charts of the refit report."""

import math
from functools import partial

import numpy as np

from phacobox.iol.prediction_regions import compute_ellipse_95
from phacobox.report import svg
from phacobox.report.charts import Axis, Chart

BAR_COUNT = 20
create_square_chart = partial(Chart, width=240, height=240)


def build_axis(title: str, values: np.ndarray, symmetric: bool = False) -> Axis:
    """Return an axis that covers `values` with a margin; centred on zero if `symmetric`."""
    values = np.append(values, -values) if symmetric else values
    margin = max(0.05 * np.ptp(values), 0.01)
    return _build_range_axis(title, values.min() - margin, values.max() + margin)


def plot_scatter(title: str, vectors: np.ndarray, x: Axis, y: Axis) -> Chart:
    """Plot `vectors` with the 95% ellipse of a normal distribution fitted to them."""
    ellipse, angles = compute_ellipse_95(np.cov(vectors.T)), np.linspace(0, 2 * np.pi, 37)
    outline = ellipse.major * np.cos(angles) + 1j * ellipse.minor * np.sin(angles)
    chart, points = create_square_chart(x, y, title), vectors @ [1, 1j]
    chart.add_cloud(points)
    chart.add_path(
        "outline-95", outline * np.exp(1j * math.radians(ellipse.axis_deg)) + points.mean()
    )
    return chart


def plot_bland_altman(title: str, truth: np.ndarray, errors: np.ndarray, x: Axis, y: Axis) -> Chart:
    bias, margin = errors.mean(), 1.96 * errors.std(ddof=1)
    limits = f"Bias {bias:.2f}; limits {bias - margin:.2f} to {bias + margin:.2f} mm"
    chart = create_square_chart(x, y, title, limits.replace("-", "−"))
    chart.add_cloud(truth + errors / 2 + 1j * errors)
    for css_class, offset in (("outline-95", 0), ("guide", -margin), ("guide", margin)):
        chart.add_path(css_class, np.array([x.low, x.high]) + 1j * (bias + offset))
    return chart


def plot_histograms(errors: dict[str, np.ndarray], x: Axis) -> list[Chart]:
    """Return a chart for each title in `errors`, all on the same axes."""
    edges = np.linspace(x.low, x.high, BAR_COUNT + 1)
    counts = {title: np.histogram(values, edges)[0] for title, values in errors.items()}
    y = _build_range_axis("Eyes", 0, 1.05 * max(map(max, counts.values())))
    charts = [create_square_chart(x, y, title) for title in errors]
    for chart in charts:
        for left, right, top in zip(edges, edges[1:], 1j * counts[chart.title], strict=False):
            chart.add_path("bar", np.array([left, left + top, right + top, right]))
    return charts


def _build_range_axis(title: str, low: float, high: float) -> Axis:
    ticks = [tick for tick in svg.choose_value_ticks(low, high, 7) if low <= tick <= high]
    return Axis(title, low, high, {tick: svg.format_tick(tick) for tick in ticks})
