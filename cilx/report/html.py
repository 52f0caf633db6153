"""A comparison as one HTML file that loads nothing else."""

import base64
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from cilx.report.charts import MAX_SERIES, build_charts
from cilx.report.compare import Comparison
from cilx.report.main_table import build_main_grid, is_side_by_side, list_table_groups
from cilx.report.series import RecordLoader, build_series
from cilx.report.supplements import build_supplementary_grids
from cilx.report.svg import draw_svg
from cilx.report.tables import Sizes, Table
from cilx.results.stored_run import describe_tasks

_VIRIDIS_STOPS = [(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)]


def render_html(comparison: Comparison, load_record: RecordLoader) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files("cilx.report").joinpath("report.html").read_text("utf-8"))
    side_by_side = is_side_by_side(comparison.options, True)
    sections = [
        {
            "title": ", ".join(table.title for table in tables),
            "grid": build_main_grid(comparison, tables, side_by_side),
            "extras": build_supplementary_grids(comparison, tables),
            "protocols": [
                _build_protocol_section(comparison, table, sizes, load_record)
                for table in tables
                for sizes in table.protocols
            ],
        }
        for tables in list_table_groups(comparison, side_by_side)
    ]
    page = template.render(
        sections=sections,
        options=comparison.options,
        max_series=MAX_SERIES,
        shades=_list_shades(),
        excluded_counts=comparison.format_excluded_counts(),
    )
    # So that it survives redirection under any console encoding.
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _build_protocol_section(
    comparison: Comparison, table: Table, sizes: Sizes, load_record: RecordLoader
) -> dict[str, Any]:
    all_series = build_series(table, sizes, load_record)
    return {
        "title": f"{table.title}: {describe_tasks(sizes)}",
        "task_count": len(sizes),
        "series": all_series,
        "figures": [
            (chart.name, f"data:image/svg+xml;base64,{base64.b64encode(draw_svg(chart).encode()).decode()}")
            for chart in build_charts(comparison, table, sizes, all_series)
        ],
    }


def _list_shades() -> list[str]:
    """A colour for each whole percentage."""
    stops = np.linspace(0, 100, len(_VIRIDIS_STOPS))
    channels = [np.interp(range(101), stops, values) for values in zip(*_VIRIDIS_STOPS, strict=True)]
    return ["#" + bytes(map(round, colour)).hex() for colour in zip(*channels, strict=True)]
