"""Sorting runs into tables, one for each set of images."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from cilx.cache.keys import compute_digest
from cilx.report.baseline import PairedTest, PairedTests, compare_with_baseline
from cilx.report.columns import AVERAGE, DEFAULT_COLUMNS, FORGETTING, METRIC_COLUMNS, Column
from cilx.report.gains import compute_gains
from cilx.report.labels import Aliases, assign_labels
from cilx.report.options import ReportOptions
from cilx.report.tables import Cell, Row, Table, get_sort_key, get_variant, make_table
from cilx.results.stored_run import CLASS_ORDER_PATHS, StoredRun

_INCIDENTAL_SETTINGS = ("code_digest", "device", "precision", "compile")


@dataclass(frozen=True)
class Comparison:
    tables: list[Table]
    excluded_counts: Counter[str]
    """How many runs were not used, by reason."""
    options: ReportOptions
    aliases: Aliases
    tests: PairedTests

    def to_records(self) -> list[dict[str, Any]]:
        """One object per cell."""
        return [record for table in self.tables for record in _build_records(self, table)]

    def format_excluded_counts(self) -> str:
        counts = [f"{count} {reason} run{'s' * (count > 1)}" for reason, count in sorted(self.excluded_counts.items())]
        return f"Left out: {', '.join(counts)}." if counts else ""


def compare_runs(
    runs: Iterable[StoredRun], across: Collection[str] = (), options: ReportOptions | None = None
) -> Comparison:
    """`runs` come newest first. The settings in `across` are averaged over, as seeds are."""
    options = options or ReportOptions()
    excluded_counts: Counter[str] = Counter()
    repeats: dict[Any, StoredRun] = {}
    # The same seed on other code or hardware repeats a sample, and does not add one.
    incidental = [path for path in across if path in _INCIDENTAL_SETTINGS]
    runs = _generalize_parents(map(_remove_stale_forgetting, runs), across)
    for run in sorted(runs, key=lambda run: "intransigence" not in run.metrics):
        key = (run.method, run.data_label, run.task_sizes, get_variant(run, incidental), run.settings["seed"])
        if not run.finished:
            excluded_counts["failed" if run.status == "FAILED" else "unfinished"] += 1
        elif repeats.setdefault(key, run) is not run:
            excluded_counts["repeated"] += 1
    by_data: dict[tuple[str, str], list[StoredRun]] = defaultdict(list)
    for run in repeats.values():
        by_data[run.data_label, run.settings["data_digest"]].append(run)
    copies = Counter(label for label, _ in by_data)
    tables = [
        make_table(label if copies[label] == 1 else f"{label}, data_digest {digest[:8]}", group, across, options.sweep)
        for (label, digest), group in sorted(by_data.items())
    ]
    tables.sort(key=lambda table: _get_table_position(table, options))
    for table in tables:
        table.rows.sort(key=lambda row: get_row_position(row, options))
    aliases = assign_labels(tables, options.labels)
    for table in tables:
        _sort_by_qualifiers(table, options)
    tests = compare_with_baseline(tables, options.baseline) if options.baseline is not None and tables else {}
    return Comparison(tables, excluded_counts, options, aliases, tests)


def _remove_stale_forgetting(run: StoredRun) -> StoredRun:
    """Forgetting is logged after every task, so MLflow reports an earlier task's where the last one has none.

    That needs a task that was not scored, which also leaves the run without an average accuracy.
    """
    if AVERAGE.key in run.metrics:
        return run
    return replace(run, metrics={key: value for key, value in run.metrics.items() if key != FORGETTING.key})


def _generalize_parents(runs: Iterable[StoredRun], across: Collection[str]) -> list[StoredRun]:
    """Replace each `parent_run_id` among `runs` by a digest of that run's variant, so that extensions average."""
    by_id = {run.run_id: run for run in runs}

    @cache
    def generalize(run_id: str) -> StoredRun:
        run = by_id[run_id]
        if "parent_run_id" in across or (parent_id := run.settings.get("parent_run_id")) not in by_id:
            return run
        settings = {path: value for path, value in run.settings.items() if path != "parent_run_id"}
        return replace(
            run, settings=settings | {"parent_digest": compute_digest(get_variant(generalize(parent_id), across))}
        )

    return list(map(generalize, by_id))


def find_varied_class_order_paths(runs: Collection[StoredRun]) -> list[str]:
    """What to average across so that class orders count as repetitions."""
    return [path for path in CLASS_ORDER_PATHS if len({run.settings.get(path) for run in runs}) > 1]


def get_row_position(row: Row, options: ReportOptions) -> tuple[int, int, str]:
    """By the order of the `--method` flags, then by that of the experiment file, then by method."""
    order = options.method_order
    file_index = row.sweep_tag.method_index if options.sweep and row.sweep_tag else 0
    return order.index(row.method) if row.method in order else len(order), file_index, row.method


def _sort_by_qualifiers(table: Table, options: ReportOptions) -> None:
    """Within the rows of one position and name."""
    names = [row.name for row in table.rows]
    table.rows.sort(
        key=lambda row: (
            get_row_position(row, options),
            names.index(row.name),
            list(map(get_sort_key, row.qualifiers.values())),
        )
    )


def _get_table_position(table: Table, options: ReportOptions) -> tuple[int, int]:
    order, dataset, tag = options.dataset_order, table.runs[0].dataset, table.rows[0].sweep_tag
    return order.index(dataset) if dataset in order else len(order), tag.dataset_index if options.sweep and tag else 0


def _build_records(comparison: Comparison, table: Table) -> Iterator[dict[str, Any]]:
    gained: dict[Any, list[dict[str, Any]]] = defaultdict(list)
    for gain in compute_gains(table):
        host = {"over": gain.host.method, "over_differences": gain.host.differences}
        gained[gain.row, gain.sizes].append(
            host | {"n": len(gain.differences.runs)} | _compute_statistics(gain.differences, DEFAULT_COLUMNS)
        )
    for row in table.rows:
        for sizes, cell in row.cells.items():
            published, test = cell.published, comparison.tests.get((row, sizes), PairedTest())
            yield {
                "method": row.method,
                "dataset": cell.runs[0].dataset,
                "data": table.data_label,
                "base": sizes[0],
                "steps": len(sizes) - 1,
                "n": len(cell.runs),
                "run_ids": [run.run_id for run in cell.runs],
                **_compute_statistics(cell, METRIC_COLUMNS),
                "differences": row.differences,
                "notes": table.notes,
                "published": published and {"source": published.source, **published.metrics},
                "gains": gained[row, sizes],
                "label": row.label,
                "selection": row.selection and row.selection.model_dump(),
                **({} if comparison.options.baseline is None else test.to_record()),
            }


def _compute_statistics(cell: Cell, columns: Collection[Column]) -> dict[str, float | None]:
    means = {column.key: cell.mean(column) for column in columns}
    return means | {f"{column.key}_std": cell.deviation(column) for column in columns}
