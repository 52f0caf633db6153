"""A comparison as lines of a terminal, in as many blocks of columns as its width needs."""

import textwrap
from collections.abc import Iterator
from itertools import groupby

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from cilx.report.columns import RUN_COUNT
from cilx.report.compare import Comparison
from cilx.report.grid import TICK, Entry, Grid, Heading
from cilx.report.main_table import build_main_grid, is_side_by_side, list_table_groups, select_columns
from cilx.report.supplements import build_supplementary_grids
from cilx.report.tables import Cell, Table

_MARKS = {0: ("*", "bold"), 1: ("+", "underline"), None: (" ", "")}
_RULE = "─"
_GAP = 2
_MIN_STUB_WIDTH = 12


def print_comparison(console: Console, comparison: Comparison, each_run: bool = False) -> None:
    lines = list(_render_comparison(comparison, console.width, each_run))
    if console.options.ascii_only:
        for line in lines:
            line.plain = line.plain.replace(_RULE, "-").replace(TICK, "x")
    console.print(*lines, sep="\n")


def _render_comparison(comparison: Comparison, width: int, each_run: bool) -> Iterator[Text]:
    options = comparison.options
    side_by_side = is_side_by_side(options, False)
    for tables in list_table_groups(comparison, side_by_side):
        grid = build_main_grid(comparison, tables, side_by_side)
        yield Text(options.caption or grid.title, "bold")
        yield from _render_grid(grid, width)
        yield from map(Text, [] if options.bare else grid.notes)
        yield from (Text(grid.format_legend("*", "+"), "dim"), Text())
        extras = build_supplementary_grids(comparison, tables)
        for extra in [*extras, *(_build_run_grid(comparison, table) for table in tables if each_run)]:
            yield Text(extra.title)
            yield from _render_grid(extra, width)
            yield from (Text(extra.legend, "dim"), Text()) if extra.legend else ()


def _render_grid(grid: Grid, width: int) -> Iterator[Text]:
    stub_count = grid.text_column_count
    columns = [
        _format_column(heading, entries, index < stub_count)
        for index, (heading, entries) in enumerate(zip(grid.headings, zip(*grid.rows, strict=True), strict=True))
    ]
    widths = [max(text.cell_len for text in column) for column in columns]
    blocks = [
        list(indices)
        for _, indices in groupby(range(stub_count, len(columns)), key=lambda index: grid.headings[index].groups)
    ]
    titles = {index: ", ".join(heading.groups) for index, heading in enumerate(grid.headings)}
    for block in blocks:
        widths[block[0]] += max(0, cell_len(titles[block[0]]) + _GAP - _measure(block, widths))
    # The widest stub wraps where that keeps a block whole.
    stubs = list(range(stub_count))
    widest = max(stubs, key=widths.__getitem__)
    excess = _measure(stubs, widths) + max(_measure(block, widths) for block in blocks) - _GAP - width
    if excess > 0 and widths[widest] - excess >= _MIN_STUB_WIDTH:
        widths[widest] -= excess
    widths[widest] = min(widths[widest], max(_MIN_STUB_WIDTH, width * 2 // 3))
    for page in _paginate(blocks, widths, width + _GAP - _measure(stubs, widths)):
        indices = stubs + [index for block in page for index in block]
        if any(titles[block[0]] for block in page):
            spans = [Text(titles[block[0]]) for block in page]
            yield _join([Text(), *spans], [_measure(part, widths) - _GAP for part in (stubs, *page)], len(page) + 1)
        for row_index in range(len(grid.rows) + 1):
            texts = [columns[index][row_index] for index in indices]
            parts = textwrap.wrap(texts[widest].plain, widths[widest], break_on_hyphens=False) or [""]
            texts[widest] = Text(parts[0])
            yield _join(texts, [widths[index] for index in indices], stub_count)
            yield from (Text(" " * _measure(stubs[:widest], widths) + part) for part in parts[1:])
            if row_index == 0:
                yield Text(_RULE * (_measure(indices, widths) - _GAP))
        yield Text()


def _format_column(heading: Heading, entries: tuple[Entry, ...], is_stub: bool) -> list[Text]:
    """The heading and the entries. Marks and gains are padded, so that digits line up."""
    has_marks = not is_stub and any(entry.rank is not None for entry in entries)
    gain_width = max(len(entry.gain) + 3 if entry.gain else 0 for entry in entries)
    texts = [Text(heading.text + " " * (has_marks + gain_width), "" if is_stub else "bold")]
    for entry in entries:
        mark, style = _MARKS[entry.rank]
        gain = f" ({entry.gain})" if entry.gain else ""
        texts.append(Text.assemble((entry.text, style), mark * has_marks, gain.ljust(gain_width)))
    return texts


def _measure(indices: list[int], widths: list[int]) -> int:
    return sum(widths[index] + _GAP for index in indices)


def _paginate(blocks: list[list[int]], widths: list[int], room: int) -> list[list[list[int]]]:
    """Fill pages of `room` cells with whole blocks. A block that is wider than a page is split by columns."""
    pages: list[list[list[int]]] = []
    for block in blocks:
        for part in [block] if _measure(block, widths) <= room else [[index] for index in block]:
            if not pages or sum(_measure(other, widths) for other in [*pages[-1], part]) > room:
                pages.append([list(part)])
            elif pages[-1][-1][0] in block:
                pages[-1][-1] += part
            else:
                pages[-1].append(list(part))
    return pages


def _join(texts: list[Text], widths: list[int], left_aligned_count: int) -> Text:
    line = Text()
    for index, (text, width) in enumerate(zip(texts, widths, strict=True)):
        padding = " " * (width - text.cell_len)
        line.append_text(Text.assemble(text, padding) if index < left_aligned_count else Text.assemble(padding, text))
        line.append(" " * _GAP)
    line.rstrip()
    return line


def _build_run_grid(comparison: Comparison, table: Table) -> Grid:
    blocks = [(table, sizes) for sizes in table.protocols]
    columns = [column for column in select_columns(comparison.options, blocks) if column != RUN_COUNT]
    rows = [
        [row.label, run.run_id[:8], str(sizes[0]), str(len(sizes) - 1), run.settings["seed"]]
        + [Cell([run]).format_value(column, comparison.options.digits) for column in columns]
        for row in table.rows
        for sizes, cell in row.cells.items()
        for run in cell.runs
    ]
    headings = ["Method", "Run", "Base", "Steps", "Seed", *(column.heading for column in columns)]
    return Grid(f"Runs on {table.title}", list(map(Heading, headings)), [list(map(Entry, row)) for row in rows], 2)
