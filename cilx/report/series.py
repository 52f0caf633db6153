"""A cell's accuracies by task, averaged over its seeds: what the figures of a comparison show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from cilx.report.columns import AVERAGE
from cilx.report.tables import Cell, Sizes, Table
from cilx.results.metrics import compute_accuracy_curve, compute_accuracy_matrix
from cilx.results.record import Record
from cilx.results.stored_run import StoredRun

RecordLoader = Callable[[StoredRun], Record]


@dataclass(frozen=True)
class Series:
    label: str
    style: int
    """Its row's index in the table, so that a method has the same style under every protocol."""
    cell: Cell
    load_record: RecordLoader
    """Called only for a series that is drawn, since each record is a download."""

    @cached_property
    def _records(self) -> list[Record]:
        return list(map(self.load_record, self.cell.runs))

    @cached_property
    def curves(self) -> np.ndarray:
        """[seeds, tasks], with NaN for a missing accuracy."""
        return np.array(list(map(compute_accuracy_curve, self._records)), dtype=float)

    @property
    def matrix(self) -> list[list[float | None]]:
        by_task = zip(*map(compute_accuracy_matrix, self._records), strict=True)
        return [list(map(_compute_complete_mean, zip(*rows, strict=True))) for rows in by_task]


def _compute_complete_mean(values: Sequence[float | None]) -> float | None:
    """None if any of `values` is."""
    known = [value for value in values if value is not None]
    return fmean(known) if len(known) == len(values) else None


def build_series(table: Table, sizes: Sizes, load_record: RecordLoader) -> list[Series]:
    """Return one protocol's series, sorted by descending average accuracy."""
    rows = enumerate(table.rows)
    found = [Series(row.label, style, row.cells[sizes], load_record) for style, row in rows if sizes in row.cells]
    return sorted(found, key=lambda entry: -(entry.cell.mean(AVERAGE) or 0))
