"""A sweep as Ray tasks: one for each base model and reference, and one for each run, which waits for its two."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from cilx.cluster.connection import RETRY_COUNT
from cilx.errors import UserError, redact_credentials
from cilx.runner.sweep import RunOutcome
from cilx.runner.worker import ScheduledRun, Worker


class RaySweep:
    def __init__(self, worker: Worker, tracking_uri: str, gpus: float | None, cpus: int) -> None:
        self._worker, device = worker, worker.file.hardware.device
        if device.startswith("cuda:"):
            raise UserError(
                "With --ray, Ray assigns the GPUs. Use --device cuda, and CUDA_VISIBLE_DEVICES if necessary."
            )
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if gpus is None:
            use_gpu = {"auto": any("GPU" in node for node in nodes), "cuda": True}.get(device, False)
            gpus = float(use_gpu)
        if not gpus and device == "auto":
            # Ray may leave every GPU visible to a task that asked for none.
            self._worker = replace(worker, file=copy(worker.file))
            self._worker.file.hardware = worker.file.hardware.model_copy(update={"device": "cpu"})
        if not any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in nodes):
            raise UserError(f"No node of the Ray cluster has {cpus} CPUs and {gpus:g} GPUs, which each run needs.")
        self._shares_device = 0 < gpus < 1
        settings = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(cpus))
        environment = {"env_vars": settings | threads | {"MLFLOW_TRACKING_URI": tracking_uri}}
        options = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=RETRY_COUNT, runtime_env=environment)
        self._call = options(lambda method, *arguments: method(*arguments))

    def preview(self, has_store: bool) -> list[dict[str, Any]]:
        return self._call_remotely(self._worker.preview, has_store)

    def run(self, on_outcome: Callable[[str, RunOutcome], None]) -> list[RunOutcome]:
        """In the file's order. `on_outcome` gets each run's heading and outcome as soon as it ends."""
        scheduled_runs: list[ScheduledRun] = self._call_remotely(self._worker.schedule, self._shares_device)
        outcomes = {}
        for position, outcome in self._iterate_outcomes(scheduled_runs):
            outcomes[position] = outcome
            on_outcome(scheduled_runs[position].heading, outcome)
        return [outcomes[position] for position in range(len(scheduled_runs))]

    def _iterate_outcomes(self, scheduled_runs: list[ScheduledRun]) -> Iterator[tuple[int, RunOutcome]]:
        models: dict[str, Any] = {}
        runs: dict[str, Any] = {}
        pending: dict[Any, list[int]] = defaultdict(list)
        for position, run in enumerate(scheduled_runs):
            for name, kind in run.shared_models.items():
                if name not in models:
                    models[name] = self._call.remote(self._worker.train_shared_model, run, kind)
            # Two entries may be one run, which two machines must not start at once.
            if run.identity not in runs:
                runs[run.identity] = self._call.remote(self._worker.execute, run, *map(models.get, run.shared_models))
            pending[runs[run.identity]].append(position)
        while pending:
            (ended,), _ = ray.wait(list(pending))
            try:
                outcome = ray.get(ended)
            except RayError as error:
                outcome = RunOutcome("", error=redact_credentials(str(error)))
            for position in pending.pop(ended):
                yield position, replace(outcome, label=scheduled_runs[position].label)

    def _call_remotely(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return ray.get(self._call.remote(method, *arguments))
        except RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise error.cause from None
            raise
