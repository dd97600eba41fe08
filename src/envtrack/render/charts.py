"""Line charts of a node's windows, as inline SVG."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from envtrack.model.window import GPU_METRIC, Window
from envtrack.render.markup import Html, join, tag

# Title, the top of the axis if it is fixed, and the factor from the window's unit.
_CHARTS: dict[str, tuple[str, float | None, float]] = {
    "gpu_utilization_percentage": ("GPU utilization (%)", 100, 1),
    "gpu_memory_usage_megabytes": ("GPU memory (GB)", None, 1e-3),
    "gpu_power_usage_watts": ("GPU power (W)", None, 1),
    "gpu_throttled_percentage": ("GPU throttled (% of time)", 100, 1),
    "gpu_temperature_celsius": ("GPU temperature (°C)", None, 1),
    "gpu_sm_clock_megahertz": ("GPU clock (MHz)", None, 1),
    "cpu_utilization_percentage": ("CPU utilization (%)", 100, 1),
    "job_memory_megabytes": ("Job's host memory (GB)", None, 1e-3),
    "cpu_throttled_percentage": ("CPU throttled by its quota (%)", 100, 1),
}
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM, _RIGHT = 360, 130, 34, 8, 18, 10
_COLUMNS = _WIDTH - _LEFT - _RIGHT
_COLOURS = 8

_Samples = list[tuple[float, float, float]]
"""The start, the end and the value of each."""


def charts_html(windows: Iterable[Window]) -> Html:
    """One chart a quantity, with one line a GPU. Empty if there is nothing to draw."""
    charts: dict[str, dict[str, _Samples]] = {name: {} for name in _CHARTS}
    lines: dict[str, _Samples | None] = {}
    for window in windows:
        for name, mean in window.means.items():
            if name not in lines:
                gpu = GPU_METRIC.fullmatch(name)
                chart = charts.get(f"gpu_{gpu[2]}" if gpu else name)
                lines[name] = None if chart is None else chart.setdefault(f"GPU {gpu[1]}" if gpu else "", [])
            if (samples := lines[name]) is not None:
                samples.append((window.end - window.duration_s, window.end, mean))
    drawn = [samples for samples in lines.values() if samples]
    if not drawn:
        return Html()
    start, end = min(min(each)[0] for each in drawn), max(max(each)[1] for each in drawn)
    figures = (_chart(name, chart, start, max(end - start, 1e-3)) for name, chart in charts.items() if chart)
    return join([tag("div.charts", *figures), tag("p.muted", "The figures under each chart are means.")])


def _chart(name: str, lines: Mapping[str, _Samples], start: float, span_s: float) -> Html:
    title, top, factor = _CHARTS[name]
    top = top or 2 * _round_up(max(value for each in lines.values() for *_, value in each) * factor / 2)
    height = _HEIGHT - _TOP - _BOTTOM
    parts = []
    for share in (0, 0.5, 1):
        y = _TOP + height * (1 - share)
        parts.append(tag("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y, y2=y))
        parts.append(tag("text", f"{top * share:g}", x=_LEFT - 5, y=y + 3, text_anchor="end"))
    unit, unit_s = next((each for each in (("d", 86400), ("h", 3600), ("min", 60)) if span_s > 3 * each[1]), ("s", 1))
    step = _round_up(span_s / unit_s / 4)
    for tick in range(int(span_s / unit_s / step) + 1):
        x = _LEFT + _COLUMNS * tick * step * unit_s / span_s
        anchor = "end" if x > _WIDTH - 20 else "middle"
        parts.append(
            tag("text", f"{tick * step:g} {unit}" if tick else "0", x=round(x), y=_HEIGHT - 4, text_anchor=anchor)
        )
    legend = []
    for label in sorted(lines, key=lambda label: (len(label), label)):
        colour = f"c{int(label[4:] or 0) % _COLOURS}"
        values = [value * factor for *_, value in lines[label]]
        about = tag("title", f"{label or title}: from {min(values):.4g} to {max(values):.4g}")
        parts.append(tag(f"path.{colour}", about, d=_path(lines[label], start, span_s, height * factor / top)))
        total = sum((end - begin) * value for begin, end, value in lines[label])
        mean = factor * total / (sum(end - begin for begin, end, _ in lines[label]) or math.inf)
        legend.append(
            tag(f"span.{colour}", f"{label}: " * bool(label), tag("b", f"{mean:.0f}" if mean >= 10 else f"{mean:.2g}"))
        )
    picture = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure.chart", tag("figcaption", title), picture, tag("div.legend", *legend))


def _path(samples: Sequence[tuple[float, float, float]], start: float, span_s: float, scale: float) -> str:
    """Each column of pixels shows its extremes, so that a short stall in a long run stays visible.

    Where nothing was read, the line is broken rather than drawn across.
    """
    strokes: list[dict[int, list[float]]] = []
    # Costly quantities are read less often than once a window.
    usual_s = statistics.median_low([later[1] - earlier[1] for earlier, later in pairwise(samples)] or [0])
    reached = -math.inf
    for begin, end, value in samples:
        if begin - reached > max(1.5 * usual_s, span_s / _COLUMNS):
            strokes.append({})
        reached = end
        strokes[-1].setdefault(_LEFT + round(_COLUMNS * ((begin + end) / 2 - start) / span_s), []).append(value)
    return "".join(
        "M"
        + "L".join(
            f"{x} {_HEIGHT - _BOTTOM - value * scale:.1f}"
            for x, values in columns.items()
            for value in sorted({min(values), max(values)}, key=values.index)
        )
        + "h1"  # so that a lone point shows
        for columns in strokes
    )


def _round_up(value: float) -> float:
    if value <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 1.5, 2, 3, 4, 5, 10) if step * power >= value * 0.9999)
