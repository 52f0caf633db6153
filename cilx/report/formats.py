"""A comparison as CSV and Markdown. Users' text stays text in each."""

import re
from collections.abc import Iterable
from typing import Any

from cilx.report.columns import AVERAGE, DEFAULT_COLUMNS, FORGETTING, INTRANSIGENCE, METRIC_COLUMNS
from cilx.report.compare import Comparison
from cilx.report.csv_text import format_csv
from cilx.report.grid import Entry, Grid
from cilx.report.main_table import build_main_grid, is_side_by_side, list_table_groups
from cilx.report.supplements import build_supplementary_grids


def render_csv(comparison: Comparison) -> str:
    """Without `--columns` it has every column, so that its header does not depend on the runs."""
    shown = comparison.options.columns or METRIC_COLUMNS
    hidden_keys = {key for column in set(METRIC_COLUMNS) - set(shown) for key in (column.key, f"{column.key}_std")}
    rows = [_flatten_record(record) for record in comparison.to_records()]
    if not rows:
        return ""
    # The columns of earlier versions keep their positions.
    added_keys = [column.key for column in METRIC_COLUMNS if column not in DEFAULT_COLUMNS]
    added_keys += [f"{key}_std" for key in added_keys]
    keys = [key for key in sorted(rows[0], key=added_keys.__contains__) if key not in hidden_keys]
    return format_csv([keys, *([row[key] for key in keys] for row in rows)])


def _flatten_record(record: dict[str, Any]) -> dict[str, Any]:
    keys = list(record)
    added = {key: record.pop(key) for key in keys[keys.index("label") :]}
    published, gains, selection = record.pop("published") or {}, record.pop("gains"), added["selection"]
    return record | {
        "run_ids": " ".join(record["run_ids"]),
        "differences": _join_settings(record["differences"]),
        "notes": " ".join(record["notes"]),
        **{
            f"published_{key}": published.get(key) for key in ("source", AVERAGE.key, INTRANSIGENCE.key, FORGETTING.key)
        },
        "gains": "; ".join(
            f"over {gain['over']}: {gain[AVERAGE.key]:+.2f} (n={gain['n']})"
            for gain in gains
            if gain[AVERAGE.key] is not None
        ),
        **added,
        "selection": selection and _join_settings(selection["settings"]),
    }


def _join_settings(settings: dict[str, str]) -> str:
    return "; ".join(map("=".join, settings.items()))


def render_markdown(comparison: Comparison) -> str:
    options, blocks = comparison.options, list[str]()
    side_by_side = is_side_by_side(options, False)
    for tables in list_table_groups(comparison, side_by_side):
        protocols = [None] if side_by_side else tables[0].protocols
        grids = [build_main_grid(comparison, tables, side_by_side, sizes) for sizes in protocols]
        for grid in grids:
            blocks += [f"### {_escape_markdown(grid.title)}", _format_grid(grid)]
            blocks += [_escape_markdown(f"{options.caption or ''} {grid.format_legend('in bold', 'in italics')}")]
        blocks += [] if options.bare else map(_escape_markdown, grids[0].notes)
        for extra in build_supplementary_grids(comparison, tables):
            blocks += [f"{_escape_markdown(extra.title)}:", _format_grid(extra), extra.legend]
    return "\n\n".join(filter(None, blocks)) + "\n" if blocks else ""


def format_markdown_table(headings: list[str], rows: Iterable[list[str]], text_columns: int = 1) -> str:
    rule = ["---" if column < text_columns else "--:" for column in range(len(headings))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _format_grid(grid: Grid) -> str:
    """Markdown has a single header row, so each number's heading includes those above it."""
    count = grid.text_column_count
    headings = [heading.text for heading in grid.headings[:count]]
    headings += [", ".join((*heading.groups, heading.text)) for heading in grid.headings[count:]]
    rows = [
        [*(_escape_markdown(entry.text) for entry in row[:count]), *map(_format_entry, row[count:])]
        for row in grid.rows
    ]
    return format_markdown_table(list(map(_escape_markdown, headings)), rows, count)


def _format_entry(entry: Entry) -> str:
    mark = {0: "**", 1: "*", None: ""}[entry.rank]
    return f"{mark}{entry.text.replace('±', ' ± ')}{mark}" + (f" ({entry.gain})" if entry.gain else "")


def _escape_markdown(text: str) -> str:
    # A note that starts like a list item would become one.
    escaped = re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))
    return re.sub(r"^(\d*)([-+.)]) (?=.*[.:]$)", r"\1\\\2 ", escaped)
