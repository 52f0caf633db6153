"""What a run cost, and its top-5 accuracy. Runs that cilx 0.3 or earlier stored lack these values."""

import time
from contextvars import ContextVar
from itertools import accumulate
from statistics import fmean

from cilx.results.record import Record

_cached_seconds: ContextVar[float] = ContextVar("cached_seconds", default=0.0)


def charge_cached_work(original_seconds: float, start_time: float) -> None:
    """Count the time since `start_time` (`time.monotonic()`) as `original_seconds` of this thread's training time.

    A cache calls it with the time that its entry took to compute, so that a hit does not make a method look cheaper.
    """
    _cached_seconds.set(_cached_seconds.get() + original_seconds - (time.monotonic() - start_time))


def pop_cached_seconds() -> float:
    """Return the correction to elapsed time that `charge_cached_work` has accumulated, and reset it."""
    seconds = _cached_seconds.get()
    _cached_seconds.set(0.0)
    return seconds


def compute_cost_metrics(record: Record) -> dict[str, float | None]:
    """A value is None unless every task that it covers was measured."""
    task_count = len(record.tasks)
    values: dict[str, float | None] = {
        key: record.costs.get(key) for key in ("parameter_count", "state_bytes", "backbone_passes")
    }
    values["training_seconds"] = sum(record.training_seconds) if len(record.training_seconds) == task_count else None
    curve: list[float | None] = [None]
    if len(record.top5_correct) == task_count:
        class_counts = accumulate(map(len, record.tasks))
        curve = [
            None if correct is None else 100 * correct / sum(record.total[:class_count])
            for correct, class_count in zip(record.top5_correct, class_counts, strict=True)
        ]
    known = [value for value in curve if value is not None]
    return values | {
        "avg_top5_accuracy": fmean(known) if len(known) == task_count else None,
        "final_top5_accuracy": curve[-1],
    }
