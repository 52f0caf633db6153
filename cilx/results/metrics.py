"""Every reported number, derived from a run's counts. All are top-1 percentages, or None if a count is missing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from statistics import fmean

from cilx.results.record import Record


@dataclass(frozen=True)
class Metric:
    key: str
    heading: str
    meaning: str
    higher_is_better: bool


METRICS = (
    Metric("avg_incremental_accuracy", "Avg", "average incremental accuracy", True),
    Metric("final_accuracy", "Final", "final accuracy", True),
    Metric("intransigence", "I", "intransigence on the last task", False),
    Metric("joint_gap", "Gap", "gap to joint training on all classes", False),
    Metric("forgetting", "F", "forgetting", False),
)


MEANINGS = "; ".join(f"{metric.heading}: {metric.meaning}" for metric in METRICS)
AVERAGE, _, INTRANSIGENCE, GAP, FORGETTING = METRICS


def _compute_accuracy(correct: Sequence[int | None], total: Sequence[int]) -> float | None:
    return None if None in correct else 100 * sum(filter(None, correct)) / sum(total)


def _compute_mean(values: Iterable[float | None]) -> float | None:
    values = list(values)
    return None if None in values else fmean(value for value in values if value is not None)


def _subtract(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first - second


def compute_task_accuracies(record: Record, correct: Sequence[int | None]) -> list[float | None]:
    """The accuracy on each task that the per-class counts `correct` cover, or None if it was not scored."""
    bounds = takewhile(lambda bound: bound[1] <= len(correct), pairwise([0, *accumulate(map(len, record.tasks))]))
    return [_compute_accuracy(correct[a:b], record.total[a:b]) for a, b in bounds]


def compute_pooled_accuracy(record: Record, correct: Sequence[int | None]) -> float | None:
    return _compute_accuracy(correct, record.total[: len(correct)])


def compute_accuracy_matrix(record: Record) -> list[list[float | None]]:
    """Row k holds the accuracy on tasks 0..k after learning task k."""
    return [compute_task_accuracies(record, correct) for correct in record.correct]


def compute_accuracy_curve(record: Record) -> list[float | None]:
    return [compute_pooled_accuracy(record, correct) for correct in record.correct]


def compute_forgetting(matrix: Sequence[Sequence[float | None]]) -> float | None:
    """RAD Eq. 5 after the last row: each earlier task's best earlier accuracy minus its last, averaged."""
    *earlier, last = matrix
    if not earlier:
        return None
    columns = ([row[task] for row in earlier[task:]] for task in range(len(earlier)))
    # A step that was not scored may have been the best one.
    peaks = (None if None in column else max(filter(None, column), default=0.0) for column in columns)
    return _compute_mean(map(_subtract, peaks, last))


def compute_metrics(record: Record) -> dict[str, float | None]:
    """The value of each of `METRICS`. All are undefined until the last task is done."""
    values: dict[str, float | None] = dict.fromkeys(metric.key for metric in METRICS)
    if len(record.correct) < len(record.tasks):
        return values
    curve, matrix = compute_accuracy_curve(record), compute_accuracy_matrix(record)
    values |= {
        "avg_incremental_accuracy": _compute_mean(curve),
        "final_accuracy": curve[-1],
        "forgetting": compute_forgetting(matrix),
    }
    if record.reference_correct is not None:
        reference = record.reference_correct
        values["intransigence"] = _subtract(compute_task_accuracies(record, reference)[-1], matrix[-1][-1])
        values["joint_gap"] = _subtract(compute_pooled_accuracy(record, reference), curve[-1])
    return values
