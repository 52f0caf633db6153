"""Drawing a chart as SVG. matplotlib takes a quarter of a second for each, and a report can have dozens."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import groupby

import numpy as np

from cilx.report.charts import Chart, Trace

_WIDTH, _HEIGHT = 640, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 420, 12, 334
_LEGEND_LEFT, _LINE_HEIGHT, _LEGEND_CHARACTER_COUNT = 432, 15, 27
_DASH_ARRAYS = {"-": "none", "--": "6 3", ":": "1.5 3"}
_MARKER_PATHS = {
    "o": "M-1 0a1 1 0 1 0 2 0a1 1 0 1 0-2 0",
    "s": "M-.9-.9h1.8v1.8h-1.8z",
    "D": "M0-1.3L1.3 0L0 1.3L-1.3 0z",
    "^": "M0-1.2L1.2 1h-2.4z",
    "v": "M0 1.2L1.2-1h-2.4z",
    "P": "M-.4-1.2h.8v.8h.8v.8h-.8v.8h-.8v-.8h-.8v-.8h.8z",
    "X": "M0-.5l.6-.6l.5.5l-.6.6l.6.6l-.5.5l-.6-.6l-.6.6l-.5-.5l.6-.6l-.6-.6l.5-.5z",
}


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start_pixel: int
    end_pixel: int

    @classmethod
    def fit(cls, values: list[np.ndarray], start_pixel: int, end_pixel: int) -> "_Axis":
        known = [value for array in values for value in array.tolist() if not math.isnan(value)] or [0]
        margin = 0.05 * (max(known) - min(known)) if max(known) - min(known) > 1e-9 else 1
        return cls(min(known) - margin, max(known) + margin, start_pixel, end_pixel)

    def to_pixel(self, value: float) -> float:
        fraction = (value - self.low) / (self.high - self.low)
        return round(self.start_pixel + fraction * (self.end_pixel - self.start_pixel), 1)

    def make_ticks(self) -> dict[float, str]:
        """At most 8 multiples of 1, 2 or 5 times a power of ten."""
        min_step = (self.high - self.low) / 7
        power = 10.0 ** math.floor(math.log10(min_step))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
        indices = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return {index * step: f"{index * step:g}" for index in indices}


def draw_svg(chart: Chart) -> str:
    traces = chart.traces
    x_values = [trace.x + sign * np.nan_to_num(trace.x_spread) for trace in traces for sign in (-1, 1)]
    y_values = [trace.y + sign * np.nan_to_num(trace.y_spread) for trace in traces for sign in (-1, 1)]
    x_axis, y_axis = _Axis.fit(x_values, _LEFT, _RIGHT), _Axis.fit(y_values, _BOTTOM, _TOP)
    parts = list(_draw_axes(chart, x_axis, y_axis))
    legend_top = _TOP + 8
    for trace in traces:
        parts += _draw_trace(trace, x_axis, y_axis, chart.is_scatter)
        if not chart.is_scatter:
            parts.append(_draw_line(trace, [(_LEGEND_LEFT, legend_top), (_LEGEND_LEFT + 26, legend_top)]))
        parts.append(_draw_marker(trace, _LEGEND_LEFT + 13, legend_top, 4))
        for text in textwrap.wrap(trace.label, _LEGEND_CHARACTER_COUNT):
            parts.append(f'<text x="{_LEGEND_LEFT + 32}" y="{legend_top + 4}" font-size="11">{escape(text)}</text>')
            legend_top += _LINE_HEIGHT
        legend_top += 3
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {max(_HEIGHT, legend_top)}" '
        f'font-family="system-ui, sans-serif" font-size="12">{"".join(parts)}</svg>'
    )


def _draw_axes(chart: Chart, x_axis: _Axis, y_axis: _Axis) -> Iterator[str]:
    for value, text in (chart.x_ticks or x_axis.make_ticks()).items():
        x = x_axis.to_pixel(value)
        yield f'<path d="M{x} {_TOP}V{_BOTTOM}" stroke="#e6e6e6"/>'
        yield f'<text x="{x}" y="{_BOTTOM + 16}" text-anchor="middle">{text}</text>'
    for value, text in y_axis.make_ticks().items():
        y = y_axis.to_pixel(value)
        yield f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#e6e6e6"/>'
        yield f'<text x="{_LEFT - 6}" y="{y}" dy="4" text-anchor="end">{text}</text>'
    yield f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" stroke="#222" fill="none"/>'
    yield f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 36}" text-anchor="middle">{escape(chart.x_label)}</text>'
    position = f"translate(14 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    yield f'<text transform="{position}" text-anchor="middle">{escape(chart.y_label)}</text>'


def _draw_trace(trace: Trace, x_axis: _Axis, y_axis: _Axis, is_scatter: bool) -> Iterator[str]:
    def to_pixels(x: float, y: float) -> tuple[float, float]:
        return x_axis.to_pixel(x), y_axis.to_pixel(y)

    all_points = zip(trace.x.tolist(), trace.y.tolist(), np.nan_to_num(trace.y_spread).tolist(), strict=True)
    # A missing value interrupts the line.
    for is_missing, group in groupby(all_points, key=lambda point: math.isnan(point[1])):
        if is_missing:
            continue
        points = list(group)
        lower, upper = ([to_pixels(x, y + sign * spread) for x, y, spread in points] for sign in (-1, 1))
        centres = [to_pixels(x, y) for x, y, _ in points]
        if is_scatter:
            (x, y, _), x_spread = points[0], float(np.nan_to_num(trace.x_spread))
            for bar in (lower + upper, [to_pixels(x - x_spread, y), to_pixels(x + x_spread, y)]):
                yield f'<polyline points="{_format_points(bar)}" stroke="{trace.colour}"/>'
        else:
            yield f'<polygon points="{_format_points(lower + upper[::-1])}" fill="{trace.colour}" opacity=".15"/>'
            yield _draw_line(trace, centres)
        yield from (_draw_marker(trace, x, y, 5 if is_scatter else 3) for x, y in centres)


def _draw_line(trace: Trace, points: list[tuple[float, float]]) -> str:
    style = f'stroke="{trace.colour}" stroke-width="1.5" stroke-dasharray="{_DASH_ARRAYS[trace.dashes]}"'
    return f'<polyline points="{_format_points(points)}" fill="none" {style}/>'


def _draw_marker(trace: Trace, x: float, y: float, radius: int) -> str:
    position = f"translate({x} {y}) scale({radius})"
    return f'<path d="{_MARKER_PATHS[trace.marker]}" transform="{position}" fill="{trace.colour}"/>'


def _format_points(points: list[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in points)
