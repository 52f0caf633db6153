"""The figures of a comparison as data. `comparison_plots` draws them for print, and `svg` for the HTML report."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from cilx.report.columns import AVERAGE, FORGETTING, INTRANSIGENCE, RUN_COUNT, Column
from cilx.report.compare import Comparison
from cilx.report.labels import format_settings
from cilx.report.series import Series
from cilx.report.tables import Cell, Row, Sizes, Table, parse_number
from cilx.results.stored_run import CLASS_ORDER_PATHS

_MAX_LINES = 16
_MAX_FIGURES = 4
_MAX_TICKS = 12
MAX_SERIES = _MAX_LINES * _MAX_FIGURES
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#222222", "#e69f00", "#56b4e9", "#7b3294", "#8c6d31"]
_MARKERS = "osD^vPX"
_DASHES = ["-", "--", ":"]


@dataclass(frozen=True)
class Trace:
    """Nine colours and seven markers repeat together only after 63 styles. NaN stands for a missing value."""

    label: str
    style: int
    x: np.ndarray
    y: np.ndarray
    y_spread: np.ndarray
    x_spread: float = math.nan

    @property
    def colour(self) -> str:
        return _COLOURS[self.style % len(_COLOURS)]

    @property
    def marker(self) -> str:
        return _MARKERS[self.style % len(_MARKERS)]

    @property
    def dashes(self) -> str:
        return _DASHES[self.style // len(_COLOURS) % len(_DASHES)]


@dataclass(frozen=True)
class Chart:
    name: str
    x_label: str
    y_label: str
    traces: list[Trace]
    x_ticks: dict[float, str] = field(default_factory=dict)
    """Empty for automatic ones."""
    is_scatter: bool = False
    """Whether each trace is one point with error bars, not a line with a band."""


def build_charts(comparison: Comparison, table: Table, sizes: Sizes, all_series: list[Series]) -> Iterator[Chart]:
    """Charts of at most `_MAX_LINES` series each for the first `MAX_SERIES`, then one per varied setting."""
    for part, start in enumerate(range(0, min(len(all_series), MAX_SERIES), _MAX_LINES)):
        shown, suffix = all_series[start : start + _MAX_LINES], f"-{part + 1}" * bool(part)
        yield _build_accuracy_chart(f"accuracy{suffix}", sizes, shown)
        if placed := [entry for entry in shown if entry.cell.values(FORGETTING) and entry.cell.values(INTRANSIGENCE)]:
            yield _build_trade_off_chart(f"forgetting-intransigence{suffix}", placed)
    yield from _build_setting_charts(comparison, table.select_rows(sizes), sizes)


def _build_accuracy_chart(name: str, sizes: Sizes, shown: list[Series]) -> Chart:
    seen = list(accumulate(sizes))
    traces = [
        Trace(
            entry.label,
            entry.style,
            np.array(seen),
            entry.curves.mean(0),
            entry.curves.std(0, ddof=1) if len(entry.curves) > 1 else np.full(len(seen), np.nan),
        )
        for entry in shown
    ]
    # The legend then reads as the lines end.
    traces.sort(key=lambda trace: -np.nan_to_num(trace.y[-1]))
    return Chart(name, "Classes seen", "Top-1 accuracy on them (%)", traces, _thin_ticks({n: str(n) for n in seen}))


def _build_trade_off_chart(name: str, shown: list[Series]) -> Chart:
    traces = []
    for entry in shown:
        (x, x_spread), (y, y_spread) = (_summarize([entry.cell], column) for column in (INTRANSIGENCE, FORGETTING))
        traces.append(Trace(entry.label, entry.style, x, y, y_spread, x_spread[0]))
    traces.sort(key=lambda trace: -trace.y[0])
    x_label = "Intransigence on the last task (lower is better)"
    return Chart(name, x_label, "Forgetting (lower is better)", traces, is_scatter=True)


def _build_setting_charts(comparison: Comparison, rows: list[Row], sizes: Sizes) -> Iterator[Chart]:
    """A line joins the rows that differ in one numeric setting alone. Its values are evenly spaced."""
    column = next((column for column in comparison.options.columns or () if column != RUN_COUNT), AVERAGE)
    rows = [row for row in rows if row.cells[sizes].values(column)]
    for path in sorted({path for row in rows for path in row.differences} - set(CLASS_ORDER_PATHS)):
        groups: dict[object, dict[float, Row]] = defaultdict(dict)
        for row in rows:
            if (value := parse_number(row.settings.get(path, ""))) is not None and not path.endswith("digest"):
                groups[row.method, frozenset(item for item in row.settings.items() if item[0] != path)][value] = row
        lines = [dict(sorted(group.items())) for group in groups.values() if len(group) > 1][:_MAX_LINES]
        if not lines:
            continue
        values = sorted({value for line in lines for value in line})
        traces = [
            Trace(
                _format_line_label(comparison, line, lines, path),
                style,
                np.array([values.index(value) for value in line]),
                *_summarize([row.cells[sizes] for row in line.values()], column),
            )
            for style, line in enumerate(lines)
        ]
        ticks = _thin_ticks({index: f"{value:g}" for index, value in enumerate(values)})
        y_label = column.heading if column.is_cost else f"{column.meaning.capitalize()} (%)"
        yield Chart(path, comparison.aliases.get(path, path), y_label, traces, ticks)


def _format_line_label(comparison: Comparison, line: dict[float, Row], lines: list[dict[float, Row]], path: str) -> str:
    """The rows' name, with the settings that distinguish the lines of their method."""
    row = next(iter(line.values()))
    others = [other for other in (next(iter(rows.values())) for rows in lines) if other.method == row.method]
    settings = {
        key: value
        for key, value in row.settings.items()
        if key not in (path, "class_order") and any(other.settings.get(key) != value for other in others)
    }
    names = {member.name for member in line.values()}
    name = names.pop() if len(names) == 1 else row.method
    return f"{name} ({format_settings(settings, comparison.aliases)})" if settings else name


def _summarize(cells: list[Cell], column: Column) -> tuple[np.ndarray, np.ndarray]:
    """The means and the deviations."""
    means, deviations = np.array([(cell.mean(column), cell.deviation(column)) for cell in cells], dtype=float).T
    return means / column.unit, deviations / column.unit


def _thin_ticks(ticks: dict[float, str]) -> dict[float, str]:
    return dict(list(ticks.items())[:: math.ceil(len(ticks) / _MAX_TICKS)])
