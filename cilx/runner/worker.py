"""What a worker process does for a parallel sweep, on this machine or on Ray."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cilx.allocator import retain_freed_memory
from cilx.cache.paths import acquire_lock, get_cache_directory, write_atomically
from cilx.config.experiment_file import ExperimentFile
from cilx.config.run_config import RunConfig
from cilx.engine.callback import ProgressCallback
from cilx.engine.checkpoint import load_if_intact
from cilx.engine.runtime import Runtime
from cilx.errors import DivergedError, TimeLimitReached, UserError
from cilx.results.tags import SHARED_DEVICE_TAG
from cilx.runner.execute import execute_run
from cilx.runner.identity import find_existing_run, is_complete
from cilx.runner.plan import RunPlan, plan_run
from cilx.runner.sweep import (
    PlannedRun,
    RunAnnotations,
    RunOutcome,
    get_base_model,
    get_reference_model,
    plan_runs,
    preview_runs,
)
from cilx.tracking.store import Store

_SHARED_MODELS = {"base": get_base_model, "reference": get_reference_model}


class ScheduledRun(NamedTuple):
    label: str
    heading: str
    experiment: str
    identity: str
    config_json: str
    """Not the object, which could not be unpickled before the worker has loaded the plug-ins."""
    shared_models: dict[str, str]
    """By cache file name, "base" or "reference" for each shared model that the run has yet to use."""
    annotations: RunAnnotations


class CachedModel(NamedTuple):
    name: str
    content: bytes


def schedule_run(run: PlannedRun, store: Store, shares_device: bool = False) -> ScheduledRun:
    plan = run.plan
    stored = find_existing_run(plan, store)
    is_done = {"base": stored and stored.finished, "reference": is_complete(plan, stored)}
    models = {kind: get_model(plan) for kind, get_model in _SHARED_MODELS.items() if not is_done[kind]}
    shared_models = {model.path.name: kind for kind, model in models.items() if model}
    config_json = plan.config.model_dump_json()
    annotations = run.annotations
    if shares_device and not is_done["base"]:
        annotations = annotations._replace(tags=annotations.tags | {SHARED_DEVICE_TAG: "true"})
    return ScheduledRun(
        run.label, run.heading, plan.config.tracking.experiment, plan.identity, config_json, shared_models, annotations
    )


@dataclass(frozen=True)
class Worker:
    """Its methods run on any node and select the device there, so a sweep may start on a machine without a GPU."""

    file: ExperimentFile
    directory: Path
    """The sweep's working directory, from which relative paths are resolved."""

    def preview(self, has_store: bool) -> list[dict[str, Any]]:
        self._prepare_process()
        return preview_runs(plan_runs(self.file, dry_run=True), Store() if has_store else None)

    def schedule(self, shares_device: bool = False) -> list[ScheduledRun]:
        self._prepare_process()
        runs, store = plan_runs(self.file), Store(create=True)
        return [schedule_run(run, store, shares_device) for run in runs]

    def train_shared_model(self, run: ScheduledRun, kind: str) -> CachedModel | None:
        """Returns None after a failure. Each run that needs the model then raises the error and records it."""
        with suppress(UserError, DivergedError, TimeLimitReached, SystemExit):
            if Runtime.select(self.file.hardware).is_past_deadline:
                return None
            model = _SHARED_MODELS[kind](self._plan_run(run))
            assert model
            model.load_or_train(ProgressCallback(), lambda epochs: None)
            return CachedModel(model.path.name, model.path.read_bytes())
        return None

    def execute(self, run: ScheduledRun, *models: CachedModel | None) -> RunOutcome:
        def plan_and_execute() -> Any:
            plan = self._plan_run(run)
            for model in filter(None, models):
                _write_to_cache(model)
            store = Store()
            return run.annotations.write(
                store, *execute_run(plan, store, ProgressCallback(), start_after_deadline=False)
            )

        return RunOutcome.capture(run.label, plan_and_execute)

    def _prepare_process(self) -> None:
        retain_freed_memory()
        with suppress(FileNotFoundError):
            os.chdir(self.directory)
        self.file.load_plugins()

    def _plan_run(self, run: ScheduledRun) -> RunPlan:
        self._prepare_process()
        # The requested hardware again, since "auto" or "cuda" may resolve differently in this process.
        return plan_run(
            RunConfig.model_validate_json(run.config_json).model_copy(update={"hardware": self.file.hardware})
        )


def _write_to_cache(model: CachedModel) -> None:
    path = get_cache_directory("models") / model.name
    with acquire_lock(path):
        if not load_if_intact(path):
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(model.content)
