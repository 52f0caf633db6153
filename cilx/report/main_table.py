"""Laying out tables: data sets, protocols and metrics as nested column headings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from cilx.report.columns import DEFAULT_COLUMNS, RUN_COUNT, TIME, Column, scale_time_column
from cilx.report.compare import Comparison
from cilx.report.footnotes import build_footnotes
from cilx.report.grid import Entry, Grid, Heading
from cilx.report.layouts import Line, build_lines
from cilx.report.options import Layout, ReportOptions
from cilx.report.tables import MISSING, Sizes, Table, group_tables
from cilx.results.stored_run import describe_tasks

Block = tuple[Table, Sizes]
"""The columns of one protocol on one data set."""


def is_side_by_side(options: ReportOptions, format_default: bool) -> bool:
    if options.side_by_side is not None:
        return options.side_by_side
    return format_default or options.layout is not Layout.AUTO


def list_table_groups(comparison: Comparison, side_by_side: bool) -> list[list[Table]]:
    return group_tables(comparison.tables) if side_by_side else [[table] for table in comparison.tables]


def build_main_grid(
    comparison: Comparison, tables: list[Table], side_by_side: bool, protocol: Sizes | None = None
) -> Grid:
    """One grid for `tables`, or for one `protocol` of a single table. `side_by_side` shortens the headings."""
    options = comparison.options
    blocks = [(table, sizes) for table in tables for sizes in table.protocols if protocol in (None, sizes)]
    headings, all_lines = build_lines(comparison, tables)
    lines = [line for line in all_lines if any(line.get_cell(*block) for block in blocks)]
    stub_count, rows = len(headings), [[Entry(text) for text in line.stubs] for line in lines]
    columns = select_columns(options, blocks)
    for block in blocks:
        groups = () if protocol else _get_groups(block, tables, options, side_by_side)
        for column in columns:
            if len(columns) == 1 and groups and side_by_side:
                headings.append(Heading(groups[-1], groups[:-1]))
            else:
                headings.append(Heading(column.heading, groups, column.higher_is_better))
            for row, entry in zip(rows, _build_entries(lines, block, column, options), strict=True):
                row.append(entry)
    if protocol:
        title = f"{tables[0].title}: {describe_tasks(protocol)}"
    else:
        title = "; ".join(_describe_protocols(table) if side_by_side else table.title for table in tables)
    notes = build_footnotes(
        tables,
        all_lines,
        comparison.aliases,
        shows_labels=not headings[stub_count - 1].groups,
        shows_time=any(column.key == TIME.key for column in columns),
    )
    return Grid(title, headings, rows, stub_count, _build_legend(lines, blocks, columns, options), notes)


def list_footnotes(comparison: Comparison) -> list[str]:
    groups = list_table_groups(comparison, side_by_side=True)
    return [note for tables in groups for note in build_main_grid(comparison, tables, side_by_side=True).notes]


def select_columns(options: ReportOptions, blocks: Sequence[Block]) -> list[Column]:
    """A column that was asked for stays even if it is empty."""
    cells = [row.cells[sizes] for table, sizes in blocks for row in table.select_rows(sizes)]
    if options.columns is None:
        return [RUN_COUNT, *(column for column in DEFAULT_COLUMNS if any(cell.values(column) for cell in cells))]
    time_column = scale_time_column(cell.mean(TIME) or 0 for cell in cells)
    return [time_column if column == TIME else column for column in options.columns]


def _get_groups(block: Block, tables: list[Table], options: ReportOptions, side_by_side: bool) -> tuple[str, ...]:
    table, sizes = block
    if not side_by_side:
        return (describe_tasks(sizes),)
    if options.layout is Layout.ADDONS and all(_has_equal_steps(s) for other in tables for s in other.protocols):
        if len({other[0] for other in table.protocols}) == 1:
            return f"{table.title} (B={sizes[0]})", f"S={sizes[1]}"
        return table.title, f"B={sizes[0]}, S={sizes[1]}"
    has_several_protocols = any(len(other.protocols) > 1 for other in tables)
    return (table.title,) * (len(tables) > 1) + (_format_steps(table, sizes),) * has_several_protocols


def _has_equal_steps(sizes: Sizes) -> bool:
    return len(set(sizes[1:])) == 1


def _format_steps(table: Table, sizes: Sizes) -> str:
    """The number of steps, if that identifies the protocol."""
    is_unique = sum(len(other) == len(sizes) for other in table.protocols) == 1
    step_count = len(sizes) - 1
    return f"{step_count} step{'s' * (step_count > 1)}" if is_unique and step_count else describe_tasks(sizes)


def _describe_protocols(table: Table) -> str:
    if len(table.protocols) == 1 or not all(map(_has_equal_steps, table.protocols)):
        return f"{table.title}: {' and '.join(map(describe_tasks, table.protocols))}"
    step_counts: dict[int, list[str]] = defaultdict(list)
    for sizes in table.protocols:
        step_counts[sizes[0]].append(str(len(sizes) - 1))
    parts = (f"base {base}, {'/'.join(counts)} step{'s' * (counts != ['1'])}" for base, counts in step_counts.items())
    return f"{table.title}: {' and '.join(parts)}"


def _build_entries(lines: list[Line], block: Block, column: Column, options: ReportOptions) -> Iterator[Entry]:
    cells = [line.get_cell(*block) for line in lines]
    # Means that print alike share a rank.
    means = [None if not cell or (mean := cell.mean(column)) is None else round(mean, options.digits) for cell in cells]
    known = [mean for mean in means if mean is not None]
    is_ranked = len(known) > 1 and not column.is_cost and options.layout is not Layout.ADDONS
    leaders = sorted(set(known), reverse=bool(column.higher_is_better))[:2] if is_ranked else []
    for line, cell, mean in zip(lines, cells, means, strict=True):
        gains = None if column.is_cost or mean is None else line.gains.get(block)
        yield Entry(
            cell.format_value(column, options.digits, options.deviation) if cell else MISSING,
            leaders.index(mean) if mean in leaders else None,
            gains.format_value(column, options.digits, False, "+") if gains and gains.values(column) else "",
        )


def _build_legend(lines: list[Line], blocks: list[Block], columns: list[Column], options: ReportOptions) -> str:
    metrics = [column for column in columns if column != RUN_COUNT]
    meanings = "; ".join(f"{column.heading}: {column.meaning}" for column in metrics)
    if len(columns) == 1:
        meanings = f"{columns[0].meaning[0].upper()}{columns[0].meaning[1:]}"
        meanings += f" {unit[unit.index('(') :]}" if "(" in (unit := columns[0].heading) else ""
    counts = Counter(len(cell.runs) for line in lines for block in blocks if (cell := line.get_cell(*block)))
    count_text = "n" if RUN_COUNT in columns else " to ".join(map(str, sorted({min(counts), max(counts)})))
    has_deviation = options.deviation and not all(column.is_cost for column in columns)
    sentences = [meanings, f"Mean{' ± sample deviation' * has_deviation} over {count_text} runs"]
    if max(counts) == 1:
        sentences[1] = "One run each"
    if options.layout is Layout.ADDONS and any(line.gains for line in lines):
        sentences.append("Signed numbers are an add-on's gain, paired by seed")
    if options.layout is Layout.ADDONS:
        sentences.append("B: classes in the base task; S: classes in each step")
    return " ".join(f"{sentence}." for sentence in sentences)
