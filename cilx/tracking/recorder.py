"""Writing one run to MLflow, off the training thread and without repeating anything after a resume."""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from cilx.cache.keys import compute_digest
from cilx.errors import add_path_to_errors
from cilx.results.costs import compute_cost_metrics
from cilx.results.metrics import compute_accuracy_curve, compute_accuracy_matrix, compute_forgetting, compute_metrics
from cilx.results.record import Record
from cilx.specs import Settings
from cilx.tracking.call_queue import CallQueue
from cilx.tracking.store import CHECKPOINT_DIRECTORY, RECORD_FILE, Store

_MAX_PARAM_LENGTH = 6000
_SECONDS_BETWEEN_LOGS = 2


class Recorder:
    def __init__(self, store: Store, run_id: str) -> None:
        self._client = store.client
        self._run_id = run_id
        self._queue = CallQueue(store.require_reachable)
        self._last_log = 0.0
        self._tasks_stored = 0
        run = self._client.get_run(run_id)
        # An extension logs no value of its parent's tasks, which MLflow would show in place of a missing last one.
        is_extension = "mlflow.parentRunId" in run.data.tags
        self._first_own_task = len(json.loads(run.data.tags["cilx.task_sizes"])) - 1 if is_extension else 0
        self._artifact_uri = run.info.artifact_uri
        self._last_steps = {
            key: max(point.step for point in self._client.get_metric_history(run_id, key)) for key in run.data.metrics
        }

    def start(self, settings: Settings, environment: dict[str, str]) -> None:
        """The client splits batches that are over MLflow's limits."""
        params = [Param(path, format_parameter(value)) for path, value in settings.items()]
        tags = [RunTag(key, value) for key, value in environment.items()]
        self._client.log_batch(self._run_id, params=params, tags=tags)
        if settings:
            self.store_json(settings, "settings.json")
        self._client.update_run(self._run_id, status="RUNNING")

    def store_json(self, value: Any, name: str) -> None:
        self._write_artifacts(self._client.log_dict, value, name)

    def store_text(self, text: str, name: str) -> None:
        self._write_artifacts(self._client.log_text, text, name)

    def log(self, record: Record) -> None:
        """Queue the values of `record` that MLflow lacks: after each task, and within one at most every few seconds."""
        new_task = len(record.correct) > self._tasks_stored
        if new_task or time.monotonic() - self._last_log >= _SECONDS_BETWEEN_LOGS:
            self._last_log, self._tasks_stored = time.monotonic(), len(record.correct)
            self._log_unsent(_build_curves(record, max(self._last_steps.get("accuracy", -1) + 1, self._first_own_task)))
        if new_task:
            self._store_record(record)

    def upload_checkpoint(self, file: Path) -> None:
        """The file is deleted once MLflow has it, so one that is still there needs uploading."""

        def upload() -> None:
            self._write_artifacts(self._client.log_artifact, str(file), CHECKPOINT_DIRECTORY)
            file.unlink()

        self._queue.submit(upload)

    def finish(self, record: Record, report_directory: Path) -> None:
        """Store the results and the files in `report_directory`, and mark the run finished."""
        self.log(record)
        self._queue.submit(self._write_artifacts, self._client.log_artifacts, str(report_directory))
        self._log_summary(record)
        self._queue.submit(self._client.set_terminated, self._run_id, "FINISHED")
        self.flush()

    def add_reference(self, record: Record) -> None:
        # Metrics first: the record is what says that the reference is in place.
        self._log_summary(record)
        self._store_record(record)
        self.flush()

    def stop(self, status: str, reason: str) -> None:
        """Errors are dropped: one is being raised already, and the next run uploads what is missing."""
        with suppress(Exception):
            self.flush()
        with suppress(Exception):
            self._queue.submit(self._client.set_tag, self._run_id, "cilx.last_stop", reason)
            self._queue.submit(self._client.set_terminated, self._run_id, status)
            self.flush()

    def flush(self) -> None:
        self._queue.flush()

    def _write_artifacts(self, log_function: Callable[..., None], *arguments: Any) -> None:
        with add_path_to_errors(self._artifact_uri):
            log_function(self._run_id, *arguments)

    def _log_summary(self, record: Record) -> None:
        last = len(record.tasks) - 1
        values = compute_metrics(record) | compute_cost_metrics(record)
        self._log_unsent({key: [None] * last + [value] for key, value in values.items()})

    def _log_unsent(self, curves: dict[str, list[Any]]) -> None:
        now = int(time.time() * 1000)
        points = [
            Metric(key, values[step], now, step)
            for key, values in curves.items()
            for step in range(self._last_steps.get(key, -1) + 1, len(values))
            if values[step] is not None
        ]
        self._last_steps |= {point.key: point.step for point in points}
        self._queue.submit(self._client.log_batch, self._run_id, points)

    def _store_record(self, record: Record) -> None:
        self._queue.submit(self.store_text, record.model_dump_json(), RECORD_FILE)


def _build_curves(record: Record, first_task: int) -> dict[str, list[Any]]:
    """Each metric's values by step: epochs for losses, tasks for the rest. Those before `first_task` are None."""
    series: dict[str, list[Any]] = {f"loss/{_escape_key(key)}": values for key, values in record.losses.items()}
    series |= {f"method/{_escape_key(key)}": values for key, values in record.metrics.items()}
    if first_task >= len(record.correct):
        return series
    matrix = compute_accuracy_matrix(record)
    curves: dict[str, list[Any]] = {
        "base_task_accuracy": [row[0] for row in matrix],
        "new_task_accuracy": [row[-1] for row in matrix],
        "forgetting": [None] * first_task
        + [compute_forgetting(matrix[: task + 1]) for task in range(first_task, len(matrix))],
        "task_seconds": record.seconds,
        # Last, because a batch may be split, and this key's step is the next `first_task`.
        "accuracy": compute_accuracy_curve(record),
    }
    return series | {key: [None] * first_task + values[first_task:] for key, values in curves.items()}


def _escape_key(key: str) -> str:
    """MLflow refuses other characters, and names that are not normalised paths. `ce+kd` becomes `ce_2b_kd`."""
    return re.sub(r"[^\w. /-]|(?<=/)[./]|^[./]|/$", lambda match: f"_{ord(match[0]):x}_", key)


def format_parameter(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_PARAM_LENGTH else f"digest {compute_digest(value)}; see settings.json"
