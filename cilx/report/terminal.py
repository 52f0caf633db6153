"""Results as Rich renderables. Users' text is wrapped in `Text`, so it is never read as markup."""

from collections.abc import Iterable, Iterator

from rich import box
from rich.table import Table as Grid
from rich.text import Text

from cilx.results.metrics import (
    GAP,
    INTRANSIGENCE,
    METRICS,
    Metric,
    compute_accuracy_curve,
    compute_accuracy_matrix,
    compute_forgetting,
    compute_metrics,
)
from cilx.results.record import Record
from cilx.results.stored_run import StoredRun, describe_tasks

_GAP = 2


def format_number(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:z.{digits}f}"


def format_duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.{1 if seconds < 10 * size else 0}f} {unit}"
    return f"{seconds:.0f} s"


def build_key_value_table(rows: Iterable[tuple[str, str]]) -> Grid:
    grid = Grid.grid(padding=(0, _GAP))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in rows:
        grid.add_row(Text(name), Text(value))
    return grid


def build_table(headings: Iterable[str], rows: Iterable[Iterable[Text | str]], left: int = 1) -> Grid:
    """A plain table whose first `left` columns hold text and the others numbers."""
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, _GAP - 1))
    for position, heading in enumerate(headings):
        grid.add_column(Text(heading), justify="left" if position < left else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return grid


def build_run_summary(run: StoredRun, record: Record) -> Grid:
    values = compute_metrics(record)

    def format_value(metric: Metric) -> str:
        if values[metric.key] is not None or not run.finished:
            return format_number(values[metric.key], 2)
        if metric in (INTRANSIGENCE, GAP) and record.reference_correct is None:
            return "-  (no reference model)"
        return "-  (not all test images were available)"

    rows = [
        ("Run", f"{run.name}  ({run.status.lower()})"),
        ("Run id", run.run_id),
        ("Job", f"{run.method} on {run.data_label}; {describe_tasks(run.task_sizes)}"),
    ]
    numbers = [
        (metric.meaning.capitalize(), format_value(metric))
        for metric in METRICS
        if metric.key != "forgetting" or len(record.tasks) > 1
    ]
    grid = Grid.grid()
    for part in (build_key_value_table(rows), Text(), build_key_value_table(numbers)):
        grid.add_row(part)
    return grid


def build_task_table(record: Record) -> Grid:
    matrix, curve = compute_accuracy_matrix(record), compute_accuracy_curve(record)
    rows = [
        [
            str(index),
            str(len(record.correct[index])),
            *map(format_number, (curve[index], row[0], row[-1], compute_forgetting(matrix[: index + 1]))),
            format_duration(record.seconds[index]),
        ]
        for index, row in enumerate(matrix)
    ]
    return build_table(["Task", "Classes", "Accuracy", "Base task", "New task", "Forgetting", "Time"], rows, left=0)


def build_matrix_tables(record: Record, width: int) -> Iterator[Grid]:
    """The accuracy matrix, in as many blocks of columns as `width` needs."""
    matrix = compute_accuracy_matrix(record)
    per_block = max(1, (width - len("After")) // (len("100.0") + _GAP))
    for first in range(0, len(matrix), per_block):
        tasks = range(first, min(first + per_block, len(matrix)))
        rows = [
            [str(after), *map(format_number, matrix[after][first : tasks.stop])] for after in range(first, len(matrix))
        ]
        yield build_table(["After", *(f"on {task}" for task in tasks)], rows, left=0)
