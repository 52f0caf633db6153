"""The runs of an experiment file: all are planned before any trains, and a failed one does not stop the others."""

import tempfile
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from cilx.config.experiment_file import ExperimentFile
from cilx.data.dataset import Dataset
from cilx.data.listing import Listing
from cilx.data.packing import PackedDataset, open_for_dry_run, open_packed
from cilx.engine.callback import ProgressCallback
from cilx.engine.factory import build_task_stream
from cilx.engine.scratch import ScratchModel
from cilx.engine.trainer import RunWriter, Trainer, build_reference_model
from cilx.errors import DivergedError, TimeLimitReached, describe_expected_error, redact_credentials
from cilx.results.record import Record
from cilx.results.stored_run import StoredRun, build_run_result, describe_tasks
from cilx.results.tags import Selection
from cilx.runner.execute import execute_run
from cilx.runner.identity import find_existing_run, find_outdated_run
from cilx.runner.plan import RunPlan, plan_run
from cilx.tracking.store import Store


class RunAnnotations(NamedTuple):
    """What a sweep stores with a run once it has finished. None of it is part of the run's identity."""

    tags: dict[str, str]
    candidates_json: str | None
    """The scores that its settings were selected by."""

    def write(self, store: Store, run: StoredRun, record: Record) -> tuple[StoredRun, Record]:
        with store.translate_errors():
            if self.candidates_json:
                with tempfile.TemporaryDirectory() as directory:
                    Path(directory, "candidates.json").write_text(self.candidates_json, encoding="utf-8")
                    store.upload_directory(run, Path(directory), "selection")
            for key, value in self.tags.items():
                store.set_tag(run, key, value)
        return replace(run, tags=run.tags | self.tags), record


class PlannedRun(NamedTuple):
    label: str
    plan: RunPlan
    annotations: RunAnnotations

    @property
    def heading(self) -> str:
        config = self.plan.config
        return f"{self.label}; {config.data_info.name}, {describe_tasks(self.plan.sizes)}; seed {config.seed}"


@dataclass(frozen=True)
class RunOutcome:
    label: str
    finished: tuple[StoredRun, Record] | None = None
    error: str = ""
    trace: str = ""
    """The traceback of an unexpected error."""
    stopped: bool = False
    """Whether the time limit left the run incomplete, or not started."""
    diverged: bool = False
    is_candidate: bool = False
    """Whether it scores a candidate of `select` on validation images."""
    selection: Selection | None = None

    @classmethod
    def capture(cls, label: str, execute: Callable[[], tuple[StoredRun, Record]]) -> Self:
        try:
            return cls(label, execute())
        except TimeLimitReached:
            return cls(label, stopped=True)
        except (Exception, SystemExit) as error:
            if message := describe_expected_error(error):
                return cls(label, error=message, diverged=isinstance(error, DivergedError))
            message, trace = str(error) or type(error).__name__, traceback.format_exc()
            return cls(label, error=redact_credentials(message), trace=redact_credentials(trace))

    @property
    def failed(self) -> bool:
        return not (self.finished or self.stopped)

    def to_row(self) -> dict[str, Any]:
        """The object that `sweep --json` prints."""
        if self.stopped:
            return {"label": self.label, "status": "unfinished"}
        details = build_run_result(*self.finished) if self.finished else {"status": "failed", "error": self.error}
        return {"label": self.label, **details} | ({"selection": self.selection.model_dump()} if self.selection else {})


def plan_runs(file: ExperimentFile, dry_run: bool = False) -> list[PlannedRun]:
    """Seed by seed. The seed changes neither the validity nor the tasks, so each entry is planned once."""
    opened: dict[Any, PackedDataset | Listing] = {}

    def open_once(dataset: Dataset, data_path: Path | None) -> PackedDataset | Listing:
        if (key := (dataset.name, dataset.spec, dataset.info)) not in opened:
            opened[key] = (open_for_dry_run if dry_run else open_packed)(dataset, data_path)
        return opened[key]

    runs = []
    for entry in file.list_entries():
        with entry.locate_errors():
            annotations = RunAnnotations(entry.tags, entry.winner and entry.winner.candidates_json)
            runs.append(PlannedRun(entry.label, plan_run(entry.config, dry_run, open_once), annotations))
    return [
        run._replace(plan=replace(run.plan, config=run.plan.config.model_copy(update={"seed": seed})))
        for seed in file.seeds
        for run in runs
    ]


def execute_runs(
    runs: list[PlannedRun],
    store: Store,
    open_callback: Callable[[PlannedRun], AbstractContextManager[ProgressCallback]],
    on_outcome: Callable[[RunOutcome], None],
) -> list[RunOutcome]:
    """Execute `runs` one at a time, in this process."""
    outcomes: list[RunOutcome] = []

    def execute(run: PlannedRun) -> tuple[StoredRun, Record]:
        # One run starts even after the deadline, so that repeating a sweep with any time limit completes it.
        with open_callback(run) as callback:
            result = execute_run(run.plan, store, callback, not any(outcome.stopped for outcome in outcomes))
        return run.annotations.write(store, *result)

    for run in runs:
        outcomes.append(RunOutcome.capture(run.label, partial(execute, run)))
        on_outcome(outcomes[-1])
    return outcomes


def preview_runs(runs: list[PlannedRun], store: Store | None) -> list[dict[str, Any]]:
    """Each run's status, and which runs share a base model. Both need the packed data."""
    base_numbers: dict[Path, int] = {}
    rows = []
    for label, plan, _ in runs:
        run = find_existing_run(plan, store) if store and plan.packed else None
        base_path = model.path if (model := get_base_model(plan)) else None
        status = "new" if run is None else "finished" if run.finished else "unfinished"
        rows.append(
            {
                "label": label,
                "method": plan.config.method_name,
                "dataset": plan.config.data_info.name,
                "base": plan.sizes[0],
                "steps": len(plan.sizes) - 1,
                "seed": plan.config.seed,
                "status": "unknown" if store and not plan.packed else status,
                "has_outdated_run": bool(store and plan.packed and not run and find_outdated_run(plan, store)),
                "base_model": base_path and base_numbers.setdefault(base_path, len(base_numbers) + 1),
                "base_model_cached": bool(base_path and base_path.exists()),
            }
        )
    return rows


def get_base_model(plan: RunPlan) -> ScratchModel | None:
    if plan.packed is None:
        return None
    stream = build_task_stream(plan.config, plan.packed)
    return Trainer(plan.config, stream, plan.packed.digest, RunWriter(), ProgressCallback()).find_base_model()


def get_reference_model(plan: RunPlan) -> ScratchModel | None:
    if plan.packed is None or not plan.config.needs_reference:
        return None
    return build_reference_model(plan.config, build_task_stream(plan.config, plan.packed), plan.packed.digest)
