"""The rows of a laid-out table: named, as an ablation's tick marks, or as add-ons under their hosts."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from cilx.report.compare import Comparison, get_row_position
from cilx.report.gains import compute_gains
from cilx.report.grid import TICK, Heading
from cilx.report.labels import Aliases, find_distinguishing_paths, shorten_value
from cilx.report.options import Layout
from cilx.report.tables import MISSING, Cell, Row, Sizes, Table, get_sort_key

_BOOLEAN_TEXTS = {"true": TICK, "false": ""}


@dataclass
class Line:
    """The rows that have one label in several tables."""

    rows: dict[Table, Row]
    stubs: list[str]
    """The texts left of the numbers."""
    gains: dict[tuple[Table, Sizes], Cell] = field(default_factory=dict)

    @property
    def first_row(self) -> Row:
        return next(iter(self.rows.values()))

    def get_cell(self, table: Table, sizes: Sizes) -> Cell | None:
        return self.rows[table].cells.get(sizes) if table in self.rows else None


def build_lines(comparison: Comparison, tables: list[Table]) -> tuple[list[Heading], list[Line]]:
    """The headings of the stubs, and the lines in order."""
    by_label: dict[str, Line] = {}
    for table in tables:
        for row in table.rows:
            by_label.setdefault(row.label, Line({}, [row.label])).rows[table] = row
    lines = sorted(by_label.values(), key=lambda line: get_row_position(line.first_row, comparison.options))
    layout = comparison.options.layout
    if layout is Layout.ABLATION or (layout is Layout.AUTO and _is_ablation(lines)):
        return _lay_out_ablation(lines, tables, comparison.aliases)
    if layout is Layout.ADDONS:
        _lay_out_addons(lines, tables, comparison.aliases)
    return [Heading("Method")], lines


def _is_ablation(lines: list[Line]) -> bool:
    """Whether the lines have one name, and differ in several switches and nothing else."""
    rows = [line.first_row for line in lines]
    are_switches = all(value in _BOOLEAN_TEXTS for row in rows for value in row.qualifiers.values())
    return len({row.name for row in rows}) == 1 and len(rows[0].qualifiers) > 1 and are_switches


def _lay_out_ablation(lines: list[Line], tables: list[Table], aliases: Aliases) -> tuple[list[Heading], list[Line]]:
    rows = [line.first_row for line in lines]
    hosts = [row.host for row in rows]
    columns: list[tuple[str, list[str]]] = []
    for addon in sorted({addon for row in rows for addon in row.addons}):
        values = [str(addon in row.addons).lower() for row in rows]
        columns += [(aliases.get(addon, addon), values)] * (len(set(values)) > 1)
    methods = dict.fromkeys(row.method for row in rows)
    paths = find_distinguishing_paths(
        [[row for row in table.rows if row.method == method] for table in tables for method in methods]
    )
    columns += [
        (
            aliases.get(path, _format_path_heading(path, paths)),
            [shorten_value(path, row.settings.get(path, MISSING)) for row in rows],
        )
        for path in paths
    ]
    has_method_column = len(set(hosts)) > 1 or not columns
    stubs = [
        [aliases.get(host, host)] * has_method_column
        + [_BOOLEAN_TEXTS.get(values[index], values[index]) for _, values in columns]
        for index, host in enumerate(hosts)
    ]
    if len(set(map(tuple, stubs))) < len(lines):
        # Rows of different data sets can differ in their labels alone.
        has_method_column = True
        stubs = [[line.stubs[0], *texts[len(texts) - len(columns) :]] for line, texts in zip(lines, stubs, strict=True)]
    for line, texts in zip(lines, stubs, strict=True):
        line.stubs = texts

    def get_position(index: int) -> tuple[object, ...]:
        # The first component varies fastest, so that the full method comes last.
        return hosts.index(hosts[index]), *(get_sort_key(values[index]) for _, values in reversed(columns))

    headings = [Heading("Method")] * has_method_column + [Heading(text, ("Components",)) for text, _ in columns]
    return headings, [lines[index] for index in sorted(range(len(lines)), key=get_position)]


def _format_path_heading(path: str, paths: list[str]) -> str:
    """`method.freeze_norm` becomes `Freeze norm`. A path that is not a method's or add-on's own stays in full."""
    prefix, _, name = path.partition(".")
    is_unique = sum(other.partition(".")[2] == name for other in paths) == 1
    is_own = name and prefix not in ("recipe", "memory", "backbone", "protocol", "dataset")
    return name.replace("_", " ").capitalize() if is_unique and is_own else path


def _lay_out_addons(lines: list[Line], tables: list[Table], aliases: Aliases) -> None:
    """A line that adds one add-on to the last unindented line becomes `+ add-on`, with its paired gains."""
    gains = {(gain.row, gain.host, gain.sizes): gain.differences for table in tables for gain in compute_gains(table)}
    host = lines[0]
    for line in lines[1:]:
        line.gains = dict(_find_gains(line, host, gains))
        if not line.gains:
            host = line
            continue
        row, host_row = line.first_row, host.first_row
        if row.name == row.method:
            (addon,) = set(row.addons) - set(host_row.addons)
            line.stubs = [f"+ {aliases.get(addon, addon)}{row.label.removeprefix(row.name)}"]
        elif (suffix := row.label.removeprefix(host_row.name).lstrip()).startswith("+"):
            line.stubs = [f"+ {suffix[1:].lstrip()}"]


def _find_gains(
    line: Line, host: Line, gains: dict[tuple[Row, Row, Sizes], Cell]
) -> Iterator[tuple[tuple[Table, Sizes], Cell]]:
    for table, row in line.rows.items():
        for sizes in row.cells if table in host.rows else ():
            if differences := gains.get((row, host.rows[table], sizes)):
                yield (table, sizes), differences
