"""A sweep's progress: a heading or a result for each run."""

from collections.abc import Callable
from functools import partial
from itertools import count

from rich.console import Console

from cilx.display.progress import ProgressDisplay
from cilx.report.terminal import format_number
from cilx.runner.sweep import PlannedRun, RunOutcome, execute_runs
from cilx.tracking.store import Store


def execute_runs_with_progress(console: Console, runs: list[PlannedRun]) -> list[RunOutcome]:
    store, numbers = Store(create=True), count(1)
    for text in dict.fromkeys(f"{run.plan.data_label}. {' '.join(run.plan.data_notes)}" for run in runs):
        console.print(text)

    def open_display(run: PlannedRun) -> ProgressDisplay:
        console.print(f"[{next(numbers)}/{len(runs)}] {run.heading}", style="bold")
        return ProgressDisplay(console, run.plan)

    return execute_runs(runs, store, open_display, partial(_print_failure, console))


def make_outcome_printer(console: Console, run_count: int) -> Callable[[str, RunOutcome], None]:
    """For runs that train in other processes: a function that prints a run's heading and result when it ends."""
    numbers = count(1)

    def print_outcome(heading: str, outcome: RunOutcome) -> None:
        result = "stopped at the time limit" if outcome.stopped else "failed"
        if outcome.finished:
            result = format_number(outcome.finished[0].metrics["avg_incremental_accuracy"], 2)
        console.print(f"[{next(numbers)}/{run_count}] {heading}: {result}", soft_wrap=True)
        _print_failure(console, outcome)

    return print_outcome


def _print_failure(console: Console, outcome: RunOutcome) -> None:
    if outcome.failed:
        console.print(f"{outcome.trace}Failed: {outcome.error}", style="red", soft_wrap=True)
