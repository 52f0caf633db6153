"""A table of methods by protocols. Only runs that differ in seed alone are averaged."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev

from cilx.report.columns import RUN_COUNT, Column
from cilx.report.notes import describe_averaging, describe_mixed_code
from cilx.report.published import PublishedFigure, find_published_figure
from cilx.results.names import split_method_name
from cilx.results.stored_run import CLASS_ORDER_PATHS, StoredRun
from cilx.results.tags import Selection, SweepTag, get_sweep_tag

Sizes = tuple[int, ...]
Variant = tuple[tuple[str, str], ...]
"""A run's settings, without those in which the runs of one row may differ."""

SHARED_PARTS = (
    "backbone.",
    "recipe.",
    "protocol.",
    "memory.",
    "extra_data",
    "device",
    "precision",
    "compile",
    "class_order",
)
"""The prefixes of the settings that compare across methods."""
MISSING = "-"


@dataclass(frozen=True)
class Cell:
    runs: list[StoredRun]
    """One per seed."""

    def values(self, column: Column) -> list[float]:
        """Empty unless every run has the metric, so that all of a cell's means are over the same seeds."""
        values = [run.metrics[column.key] for run in self.runs if column.key in run.metrics]
        return values if len(values) == len(self.runs) else []

    def mean(self, column: Column) -> float | None:
        return fmean(values) if (values := self.values(column)) else None

    def deviation(self, column: Column) -> float | None:
        return stdev(values) if len(values := self.values(column)) > 1 else None

    def format_value(self, column: Column, digits: int = 1, with_deviation: bool = True, sign: str = "") -> str:
        if column == RUN_COUNT:
            return str(len(self.runs))
        if (mean := self.mean(column)) is None:
            return MISSING
        if column.is_cost:
            return _format_cost(mean / column.unit)
        deviation = self.deviation(column) if with_deviation else None
        return f"{mean:{sign}z.{digits}f}" + ("" if deviation is None else f"±{deviation:.{digits}f}")

    @cached_property
    def published(self) -> PublishedFigure | None:
        first = find_published_figure(self.runs[0])
        return first if first and all(find_published_figure(run) is first for run in self.runs[1:]) else None


def _format_cost(value: float) -> str:
    """Three significant digits, to at most three decimals. A whole number, such as 8 passes, has none."""
    if value == round(value) or value >= 100:
        return f"{value:.0f}"
    return f"{value:.{min(3, 2 - math.floor(math.log10(abs(value))))}f}" if abs(value) >= 0.0005 else "<0.001"


@dataclass(eq=False)
class Row:
    method: str
    settings: dict[str, str]
    """Those that all its runs share."""
    differences: dict[str, str]
    """Its settings that differ from the table's `modal_settings`, or among the rows of its method."""
    cells: dict[Sizes, Cell]
    sweep_tag: SweepTag | None
    # `assign_labels` sets the fields below.
    name: str = ""
    """The user's label, or else the method."""
    qualifiers: dict[str, str] = field(default_factory=dict)
    """The settings that distinguish the rows of its name."""
    implied_paths: set[str] = field(default_factory=set)
    """The qualifiers that have their commonest value."""
    label: str = ""
    """The name, with the other qualifiers. Unique within a table."""

    @property
    def host(self) -> str:
        return split_method_name(self.method)[0]

    @property
    def addons(self) -> list[str]:
        return split_method_name(self.method)[1:]

    @property
    def runs(self) -> list[StoredRun]:
        return [run for cell in self.cells.values() for run in cell.runs]

    @property
    def selection(self) -> Selection | None:
        return self.sweep_tag.selection if self.sweep_tag else None


@dataclass(eq=False)
class Table:
    """The runs on one set of images."""

    data_label: str
    rows: list[Row]
    modal_settings: dict[str, str]
    """The commonest value of each setting that all methods have, and in which rows differ."""
    across: tuple[str, ...]
    """The settings that are averaged over, besides the seed."""
    title: str
    """`data_label`, with the user's label in place of the data set's name."""

    @cached_property
    def protocols(self) -> list[Sizes]:
        return sorted({sizes for row in self.rows for sizes in row.cells}, key=lambda s: (-s[0], len(s), s))

    @property
    def runs(self) -> list[StoredRun]:
        return [run for row in self.rows for run in row.runs]

    @cached_property
    def notes(self) -> list[str]:
        """The ways in which the rows are not comparable that no single row's settings show."""
        columns = [[row.cells[sizes].runs for row in self.select_rows(sizes)] for sizes in self.protocols]
        return [*describe_mixed_code(self.runs), *(describe_averaging(path, columns) for path in self.across)]

    def select_rows(self, sizes: Sizes) -> list[Row]:
        return [row for row in self.rows if sizes in row.cells]


def group_tables(tables: Iterable[Table]) -> list[list[Table]]:
    """The tables that may stand side by side: validation runs and pretrained backbones are kept apart."""
    groups: dict[tuple[bool, bool], list[Table]] = defaultdict(list)
    for table in tables:
        is_validation = table.rows[0].settings.get("dataset.holdout", "0.0") != "0.0"
        groups[is_validation, "pretrained backbone" in table.data_label].append(table)
    return [groups[key] for key in sorted(groups)]


def get_variant(run: StoredRun, across: Collection[str]) -> Variant:
    ignored = {"seed", "task_sizes", *across}
    if any(path.startswith("protocol.") for path in across):
        ignored.add("class_order")
    # A protocol's other fields act only through the class order and the task sizes, which head the columns.
    return tuple(
        sorted(
            (path, value)
            for path, value in run.settings.items()
            if path not in ignored and (path in CLASS_ORDER_PATHS or not path.startswith("protocol."))
        )
    )


def parse_number(text: str) -> float | None:
    try:
        return value if math.isfinite(value := float(text)) else None
    except ValueError:
        return None


def get_sort_key(value: str) -> tuple[float, str]:
    """Numbers come first, in numeric order."""
    number = parse_number(value)
    return math.inf if number is None else number, value


def make_table(data_label: str, runs: list[StoredRun], across: Collection[str], sweep: str | None) -> Table:
    groups: dict[tuple[str, Variant], dict[Sizes, Cell]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: int(run.settings["seed"])):
        groups[run.method, get_variant(run, across)].setdefault(run.task_sizes, Cell([])).runs.append(run)

    # Recipes compare across methods; a method's own fields and code only with its other rows.
    shared: dict[str, Counter[str]] = defaultdict(Counter)
    own: dict[tuple[str, str], set[str]] = defaultdict(set)
    for (method, settings), cells in groups.items():
        for path, value in settings:
            if path.startswith(SHARED_PARTS):
                shared[path][value] += sum(len(cell.runs) for cell in cells.values())
            else:
                own[method, path].add(value)
    modal_settings = {path: votes.most_common(1)[0][0] for path, votes in sorted(shared.items()) if len(votes) > 1}
    if not modal_settings.keys().isdisjoint(CLASS_ORDER_PATHS):
        # Its seed says the same in fewer words.
        modal_settings.pop("class_order", None)

    rows = []
    for (method, settings), cells in groups.items():
        differences = {
            path: value
            for path, value in settings
            if len(own[method, path]) > 1 or modal_settings.get(path, value) != value
        }
        tags = [tag for cell in cells.values() for run in cell.runs if (tag := get_sweep_tag(run, sweep))]
        latest_tag = max(tags, key=lambda tag: (bool(tag.label), tag.time), default=None)
        rows.append(Row(method, dict(settings), differences, cells, latest_tag))
    rows.sort(key=lambda row: (row.method, [(path, get_sort_key(value)) for path, value in row.differences.items()]))
    return Table(data_label, rows, modal_settings, tuple(across), data_label)
