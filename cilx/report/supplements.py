"""The small tables under a main table: tests against a baseline, add-ons' gains and published figures."""

from collections.abc import Iterator
from typing import NamedTuple

from cilx.report.baseline import CONFIDENCE, PairedTest
from cilx.report.columns import AVERAGE, FINAL, FORGETTING, GAP, INTRANSIGENCE, Column
from cilx.report.compare import Comparison
from cilx.report.gains import compute_gains
from cilx.report.grid import Entry, Grid, Heading
from cilx.report.options import Layout
from cilx.report.tables import MISSING, Cell, Sizes, Table


class _Item(NamedTuple):
    table: Table
    sizes: Sizes
    texts: list[str]
    numbers: list[str]


def build_supplementary_grids(comparison: Comparison, tables: list[Table]) -> list[Grid]:
    options = comparison.options
    grids = [_build_test_grid(comparison, tables)]
    if not options.bare:
        grids += [] if options.layout is Layout.ADDONS else [_build_gain_grid(tables, options.digits)]
        grids += [_build_published_grid(tables, options.digits)]
    return [grid for grid in grids if grid.rows]


def _build_grid(
    title: str, tables: list[Table], text_headings: list[str], headings: list[str], items: list[_Item], legend: str = ""
) -> Grid:
    """The data set and the protocol get a column if `tables` have several."""
    has_data = len(tables) > 1
    has_protocol = any(len(table.protocols) > 1 for table in tables)
    text_headings = ["Data"] * has_data + ["Base/steps"] * has_protocol + text_headings
    rows = [
        [table.title] * has_data + [f"{sizes[0]}/{len(sizes) - 1}"] * has_protocol + texts + numbers
        for table, sizes, texts, numbers in items
    ]
    entries = [list(map(Entry, row)) for row in rows]
    return Grid(title, list(map(Heading, text_headings + headings)), entries, len(text_headings), legend)


def _build_test_grid(comparison: Comparison, tables: list[Table]) -> Grid:
    tests = [
        (table, sizes, row, comparison.tests[row, sizes])
        for table in tables
        for sizes in table.protocols
        for row in table.rows
        if (row, sizes) in comparison.tests
    ]
    baselines = {test.baseline for *_, test in tests if test.baseline}
    has_baseline_column = len(baselines) > 1
    items = [
        _Item(
            table,
            sizes,
            [row.label] + [test.baseline or MISSING] * has_baseline_column,
            list(_format_test(test, comparison.options.digits)),
        )
        for table, sizes, row, test in tests
    ]
    test_count = sum(test.p_value is not None for test in comparison.tests.values())
    legend = "Two-sided paired t-test."
    legend += f" Holm: adjusted over {test_count} test{'s' * (test_count > 1)}." * bool(test_count)
    if any(test.p_value is None for *_, test in tests):
        legend += " A test needs at least 2 pairs, with the same code, whose differences are not all equal."
    name = baselines.pop() if len(baselines) == 1 else comparison.options.baseline
    return _build_grid(
        f"Gain in average incremental accuracy over {name}, paired by seed and class order",
        tables,
        ["Method"] + ["Minus"] * has_baseline_column,
        ["Pairs", "Gain", f"{CONFIDENCE:.0%} interval", "p", "Holm p"],
        items,
        legend,
    )


def _format_test(test: PairedTest, digits: int) -> Iterator[str]:
    yield str(test.pair_count)
    yield MISSING if test.gain is None else f"{test.gain:+z.{digits}f}"
    # A bound keeps its sign when it rounds to 0, since that says whether the interval holds 0.
    yield MISSING if test.gain_low is None else f"[{test.gain_low:+.{digits}f}, {test.gain_high:+.{digits}f}]"
    for p_value in (test.p_value, test.p_value_holm):
        yield MISSING if p_value is None else "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _build_gain_grid(tables: list[Table], digits: int) -> Grid:
    columns = (AVERAGE, FINAL, FORGETTING)
    items = [
        _Item(
            table,
            gain.sizes,
            [gain.row.label, gain.host.label],
            [str(len(gain.differences.runs))]
            + [gain.differences.format_value(column, digits, sign="+") for column in columns],
        )
        for table in tables
        for gain in compute_gains(table)
    ]
    headings = ["n", *(column.heading for column in columns)]
    return _build_grid("What each add-on changes, paired by seed", tables, ["Method", "Minus"], headings, items)


def _build_published_grid(tables: list[Table], digits: int) -> Grid:
    def format_pair(cell: Cell, published: dict[str, float], column: Column) -> str:
        # What the RAD paper calls intransigence behaves like the gap to joint training, so both stand beside it.
        measured = (column, GAP) if column is INTRANSIGENCE else (column,)
        text = ", ".join(cell.format_value(other, digits) for other in measured)
        return f"{text} / {published[column.key]}" if column.key in published else MISSING

    items = [
        _Item(
            table,
            sizes,
            [row.label, figure.source],
            [format_pair(row.cells[sizes], figure.metrics, column) for column in (AVERAGE, INTRANSIGENCE, FORGETTING)],
        )
        for table in tables
        for sizes in table.protocols
        for row in table.select_rows(sizes)
        if (figure := row.cells[sizes].published)
    ]
    title = "Measured / published, for the same protocol and recipe"
    return _build_grid(title, tables, ["Method", "Source"], ["Avg", "I, Gap / I", "F"], items)
