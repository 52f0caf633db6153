"""A run's progress: bars on a terminal, and a line per minute in a log file."""

import time
from dataclasses import replace
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from cilx.display.plan import warn_if_long
from cilx.engine.callback import ProgressCallback
from cilx.report.terminal import format_duration, format_number
from cilx.results.metrics import compute_accuracy_curve, compute_accuracy_matrix, compute_forgetting, compute_metrics
from cilx.results.record import Record
from cilx.runner.estimate import WorkEstimate, estimate_work
from cilx.runner.plan import RunPlan

_LOG_INTERVAL_SECONDS = 60
_REFRESH_SECONDS = 0.2
_PRIOR_SECONDS = 2
"""The estimate's rate has the weight of this many seconds of measured steps."""


class ProgressDisplay(ProgressCallback):
    def __init__(self, console: Console, plan: RunPlan, estimate: WorkEstimate | None = None) -> None:
        """Without `estimate`, one is made at the first gradient stage, so that a finished run costs nothing."""
        self._console = console
        self._plan = plan
        self._estimate = estimate
        columns = TextColumn("{task.description}", markup=False), BarColumn(24), TaskProgressColumn()
        self._bars = Progress(
            *columns,
            TextColumn("{task.fields[detail]}"),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not console.is_terminal,
        )
        self._stage_bar = self._bars.add_task("Starting", detail="")
        self._run_bar = self._bars.add_task("Whole run", detail="")
        self._task_index = 0
        self._label = ""
        self._epoch_count, self._epochs_done, self._epoch_work = 0, 0.0, 0.0
        self._task_work = self._measured_work = 0.0
        self._start_time: float | None = None
        self._refresh_time = self._log_time = time.monotonic()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def on_task_start(self, index: int) -> None:
        self._task_index, self._task_work = index, 0.0

    def on_reference_start(self, record: Record) -> None:
        values = compute_metrics(record)
        self.on_message(
            f"Average accuracy {format_number(values['avg_incremental_accuracy'], 2)}, "
            f"forgetting {format_number(values['forgetting'], 2)}. Next is the reference, for intransigence."
        )
        self.on_task_start(len(record.tasks))

    def on_stage_start(self, name: str, epoch_count: int, restored_epoch_count: int) -> None:
        if not self._estimate:
            self._estimate = estimate_work(self._plan)
            if self._plan.initial_checkpoint:
                *inherited, last = self._estimate.task_work
                self._estimate = replace(self._estimate, task_work=[0.0] * len(inherited) + [last])
            warn_if_long(self._console, self._plan, self._estimate)
        index = self._task_index
        self._label = f"Task {index}, {name}" if index < len(self._plan.sizes) else name.capitalize()
        self._epoch_count, self._epochs_done = epoch_count, restored_epoch_count
        average_work = self._estimate.task_work[index] / max(epoch_count, 1)
        self._epoch_work = self._estimate.epoch_work.get((min(index, 1), name), average_work)
        self._task_work += restored_epoch_count * self._epoch_work
        self._start_time = self._start_time or time.monotonic()

    def on_step_end(self, epoch_fraction: float) -> None:
        self._epochs_done += epoch_fraction
        self._task_work += epoch_fraction * self._epoch_work
        self._measured_work += epoch_fraction * self._epoch_work
        if self._estimate and (now := time.monotonic()) - self._refresh_time > _REFRESH_SECONDS:
            self._refresh(self._estimate, now)

    def on_task_end(self, record: Record) -> None:
        accuracy = format_number(compute_accuracy_curve(record)[-1], 2)
        forgetting = format_number(compute_forgetting(compute_accuracy_matrix(record)), 2)
        self.on_message(
            f"Task {self._task_index:>2}/{len(record.tasks) - 1}  {len(record.correct[-1]):>4} classes  "
            f"accuracy {accuracy:>6}  forgetting {forgetting:>6}  {format_duration(record.seconds[-1])}"
        )

    def on_message(self, message: str) -> None:
        self._console.print(message)

    def _refresh(self, estimate: WorkEstimate, now: float) -> None:
        self._refresh_time = now
        work = estimate.task_work
        completed = sum(work[: self._task_index]) + min(self._task_work, work[self._task_index])
        elapsed = now - (self._start_time or now)
        rate = (self._measured_work + estimate.rate * _PRIOR_SECONDS) / (elapsed + _PRIOR_SECONDS)
        remaining = f"{format_duration((sum(work) - completed) / rate)} left"
        epoch = f"epoch {min(int(self._epochs_done) + 1, self._epoch_count)}/{self._epoch_count}"
        self._bars.update(
            self._stage_bar, description=self._label, total=self._epoch_count, completed=self._epochs_done, detail=epoch
        )
        self._bars.update(self._run_bar, total=sum(work), completed=completed, detail=remaining)
        if not self._console.is_terminal and now - self._log_time > _LOG_INTERVAL_SECONDS:
            self._log_time = now
            self.on_message(f"{self._label}, {epoch}; {remaining} for the whole run")
