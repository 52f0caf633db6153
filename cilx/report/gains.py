"""What an add-on changes, as differences between runs of the same seed."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from cilx.report.tables import Cell, Row, Table, get_variant
from cilx.results.stored_run import StoredRun, find_code_changes


@dataclass(frozen=True)
class Gain:
    row: Row
    host: Row
    sizes: tuple[int, ...]
    differences: Cell
    """Of a pseudo-run per pair, whose metrics are the add-on's run's minus the host's."""


def compute_gains(table: Table) -> Iterator[Gain]:
    """Yield each row's gain over the rows that have one add-on fewer and otherwise equal settings."""
    for row in table.rows:
        for addon in row.addons:
            host_name = "+".join([row.host, *(other for other in row.addons if other != addon)])
            for sizes, cell in row.cells.items():
                for host in (host for host in table.rows if host.method == host_name and sizes in host.cells):
                    if pairs := _compute_paired_differences(cell, host.cells[sizes], addon):
                        yield Gain(row, host, sizes, Cell(pairs))


def _compute_paired_differences(cell: Cell, host: Cell, addon: str) -> list[StoredRun]:
    # The add-on's source is part of the code digest, so that differs within every pair.
    ignored = ["addons", "code_digest", *(path for path in cell.runs[0].settings if path.startswith(f"{addon}."))]
    addon_runs, host_runs = (_index_by_settings(part.runs, ignored) for part in (cell, host))
    # Runs averaged with --across can leave a seed with several partners, and its differences dependent.
    if (len(addon_runs), len(host_runs)) != (len(cell.runs), len(host.runs)):
        return []
    return [
        replace(run, metrics={key: run.metrics[key] - other.metrics[key] for key in run.metrics.keys() & other.metrics})
        for pairing, run in addon_runs.items()
        if (other := host_runs.get(pairing)) and has_equal_code(run, other)
    ]


def has_equal_code(run: StoredRun, other: StoredRun) -> bool:
    """Two runs from before 0.3 cannot be checked, which the table notes."""
    return bool(run.code) == bool(other.code) and not find_code_changes([run.code, other.code])


def _index_by_settings(runs: list[StoredRun], ignored: Collection[str]) -> dict[object, StoredRun]:
    return {(run.settings["seed"], get_variant(run, ignored)): run for run in runs}
