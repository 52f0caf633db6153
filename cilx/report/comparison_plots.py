"""Drawing a comparison's charts with matplotlib, for print."""

import re
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from cilx.report.charts import Chart, build_charts
from cilx.report.compare import Comparison
from cilx.report.series import RecordLoader, build_series
from cilx.results.stored_run import describe_tasks

_STYLE: dict[Any, Any] = {
    # Publishers refuse matplotlib's default Type 3 fonts.
    "pdf.fonttype": 42,
    # A label with two dollar signs is text.
    "text.parse_math": False,
}


def save_figures(comparison: Comparison, load_record: RecordLoader, directory: Path) -> list[Path]:
    """As PDF and PNG."""
    directory.mkdir(parents=True, exist_ok=True)
    saved: list[Path] = []
    for table in comparison.tables:
        for sizes in table.protocols:
            stem = re.sub(r"\W+", "-", f"{table.data_label[:100]} b{sizes[0]} t{len(sizes) - 1}").strip("-")
            for chart in build_charts(comparison, table, sizes, build_series(table, sizes, load_record)):
                name = re.sub(r"\W+", "-", chart.name)
                while directory / f"{stem}-{name}.pdf" in saved:
                    stem += "+"
                with matplotlib.rc_context(_STYLE):
                    figure = draw_chart(chart, f"{table.title}: {describe_tasks(sizes)}")
                    for suffix in ("pdf", "png"):
                        saved.append(directory / f"{stem}-{name}.{suffix}")
                        figure.savefig(saved[-1], dpi=200)
    return saved


def draw_chart(chart: Chart, title: str) -> Figure:
    labels = [textwrap.fill(trace.label, 36) for trace in chart.traces]
    # The figure grows with its legend, which would otherwise squeeze the axes.
    legend_lines = "\n".join(labels).splitlines()
    size = max(7, 5 + 0.075 * max(map(len, legend_lines))), max(4.4, 1 + 0.2 * len(legend_lines))
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    axes.set_title(textwrap.fill(title, 80), fontsize=10, loc="left")
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    lines = []
    for trace in chart.traces:
        x, y, spread, colour = trace.x, trace.y, trace.y_spread, trace.colour
        if chart.is_scatter:
            axes.errorbar(x, y, np.nan_to_num(spread), np.nan_to_num(trace.x_spread), color=colour, linewidth=1)
            lines += axes.plot(x, y, color=colour, marker=trace.marker, linestyle="none", markersize=8)
        else:
            axes.fill_between(x, y - spread, y + spread, color=colour, alpha=0.15, linewidth=0)
            lines += axes.plot(x, y, color=colour, marker=trace.marker, linestyle=trace.dashes, lw=1.3, markersize=4)
    if chart.x_ticks:
        axes.set_xticks(list(chart.x_ticks), list(chart.x_ticks.values()))
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9, handlelength=2.8)
    return figure
