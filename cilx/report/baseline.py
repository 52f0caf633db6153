"""Each row's gain in average accuracy over a baseline, with a paired t-test."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from statistics import fmean, stdev

from cilx.errors import UserError, format_truncated_list, make_unknown_name_error
from cilx.report.columns import AVERAGE
from cilx.report.gains import has_equal_code
from cilx.report.tables import SHARED_PARTS, Cell, Row, Sizes, Table
from cilx.results.stored_run import StoredRun, normalize_method_name

CONFIDENCE = 0.95
_MIN_DEVIATION = 1e-9
"""Below this, differences of percentages are equal up to rounding, and the t statistic is undefined."""


@dataclass(frozen=True)
class PairedTest:
    """The field names are keys of `compare --format json`."""

    baseline: str | None = None
    pair_count: int | None = None
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None
    p_value: float | None = None
    p_value_holm: float | None = None

    def to_record(self) -> dict[str, object]:
        return asdict(self)


PairedTests = dict[tuple[Row, Sizes], PairedTest]


def compare_with_baseline(tables: list[Table], baseline: str) -> PairedTests:
    """Test every cell but the baseline's own. All these tests form one family for Holm's adjustment."""
    all_rows = [row for table in tables for row in table.rows]
    baseline_rows = _find_baseline_rows(all_rows, baseline)
    tests: PairedTests = {}
    for table in tables:
        for sizes in table.protocols:
            candidates = [row for row in table.select_rows(sizes) if row in baseline_rows]
            for row in table.select_rows(sizes):
                if row not in baseline_rows:
                    tests[row, sizes] = _test_row(row, candidates, sizes)
    p_values = {key: test.p_value for key, test in tests.items() if test.p_value is not None}
    adjusted = zip(p_values, adjust_holm(list(p_values.values())), strict=True)
    return tests | {key: replace(tests[key], p_value_holm=p_value) for key, p_value in adjusted}


def run_paired_test(differences: list[float]) -> PairedTest:
    """Two-sided. With fewer than two differences, or equal ones, there is no interval and no p-value."""
    # scipy.stats.ttest_rel calls the same functions, but takes half a second longer to import.
    from scipy.special import stdtr, stdtrit

    count = len(differences)
    test = PairedTest(pair_count=count, gain=fmean(differences) if differences else None)
    if test.gain is None or count < 2 or (deviation := stdev(differences)) < _MIN_DEVIATION:
        return test
    standard_error = deviation / math.sqrt(count)
    margin = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * standard_error
    p_value = 2 * float(stdtr(count - 1, -abs(test.gain) / standard_error))
    return replace(test, gain_low=test.gain - margin, gain_high=test.gain + margin, p_value=p_value)


def adjust_holm(p_values: list[float]) -> list[float]:
    adjusted, running_maximum = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_maximum = max(running_maximum, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(running_maximum, 1.0)
    return adjusted


def _find_baseline_rows(rows: list[Row], baseline: str) -> set[Row]:
    matches = {row for row in rows if row.label == baseline} or {row for row in rows if row.name == baseline}
    matches = matches or {row for row in rows if row.method == normalize_method_name(baseline)}
    if not matches:
        names = {name for row in rows for name in (row.label, row.method)}
        raise make_unknown_name_error("baseline among these runs:", baseline, names)
    if len(matches) == len(rows) and len(labels := dict.fromkeys(row.label for row in rows)) > 1:
        raise UserError(
            f"--baseline {baseline} matches every row. Pass one label: {format_truncated_list(labels, 5, '; ')}."
        )
    return matches


def _test_row(row: Row, candidates: list[Row], sizes: Sizes) -> PairedTest:
    """Against the candidate that has pairs with `row`, and differs from it in the fewest settings."""
    differences = {other: list(_subtract_pairs(row.cells[sizes], other.cells[sizes])) for other in candidates}
    distances = {other: _count_differing_settings(row, other) for other in candidates if differences[other]}
    if not distances:
        return PairedTest(pair_count=0)
    nearest = [other for other, distance in distances.items() if distance == min(distances.values())]
    if len(nearest) > 1:
        labels = format_truncated_list((other.label for other in nearest), 5, "; ")
        raise UserError(f"--baseline is ambiguous for the row '{row.label}'. Pass one label: {labels}.")
    return replace(run_paired_test(differences[nearest[0]]), baseline=nearest[0].label)


def _count_differing_settings(row: Row, other: Row) -> int:
    has_same_host = row.host == other.host
    return sum(
        row.settings[path] != other.settings[path]
        for path in row.settings.keys() & other.settings.keys()
        if has_same_host or path.startswith(SHARED_PARTS)
    )


def _subtract_pairs(cell: Cell, baseline: Cell) -> Iterator[float]:
    """One difference per seed and class order. Runs that share both are not independent, so they are averaged."""
    baseline_samples = _group_by_sample(baseline)
    for sample, runs in _group_by_sample(cell).items():
        others = baseline_samples.get(sample, [])
        means = Cell(runs).mean(AVERAGE), Cell(others).mean(AVERAGE)
        if means[0] is not None and means[1] is not None and all(has_equal_code(a, b) for a in runs for b in others):
            yield means[0] - means[1]


def _group_by_sample(cell: Cell) -> dict[tuple[str, str], list[StoredRun]]:
    samples = defaultdict(list)
    for run in cell.runs:
        samples[run.settings["seed"], run.settings["class_order"]].append(run)
    return samples
