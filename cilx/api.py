"""Running and loading experiments from Python. Runs are stored, resumed and reused exactly as the commands' are."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from rich.console import Console

from cilx.cache.keys import require_unedited
from cilx.config.experiment_file import ExperimentFile
from cilx.config.overrides import expand_flags, merge_overrides
from cilx.config.resolve import build_run_config
from cilx.config.run_config import HardwareConfig, TrackingConfig
from cilx.data.decode import ImageSource
from cilx.display.plan import print_extension_plan, print_plan
from cilx.display.progress import ProgressDisplay
from cilx.display.sweep import execute_runs_with_progress
from cilx.engine.callback import ProgressCallback
from cilx.errors import UserError
from cilx.inference import export as exporting
from cilx.inference.evaluation import evaluate_model
from cilx.inference.features import compute_labelled_features
from cilx.inference.predictor import Predictor
from cilx.report import compare as comparing
from cilx.report.columns import parse_columns
from cilx.report.html import render_html
from cilx.report.latex import render_latex
from cilx.report.options import ReportOptions
from cilx.results import metrics
from cilx.results.record import Record
from cilx.results.stored_run import StoredRun
from cilx.runner.estimate import estimate_work
from cilx.runner.execute import execute_run
from cilx.runner.extend import plan_extension
from cilx.runner.plan import plan_run
from cilx.runner.selection import execute_sweep
from cilx.runner.sweep import plan_runs
from cilx.specs import Settings, flatten_settings
from cilx.tracking.store import Store

__all__ = ["Report", "Run", "UserError", "compare", "load", "run", "runs", "sweep"]


class Run:
    """A stored run. Accuracies are top-1 percentages."""

    def __init__(self, store: Store, stored: StoredRun, allow_code_changes: bool = False) -> None:
        self._allow_code_changes = allow_code_changes
        self._store = store
        self._stored = stored
        self.run_id: str = stored.run_id
        self.name: str = stored.name
        self.method: str = stored.method
        self.finished: bool = stored.finished
        self.settings: dict[str, str] = stored.settings

    def __repr__(self) -> str:
        return f"<Run {self.name} ({self._stored.status.lower()})>"

    @cached_property
    def record(self) -> Record:
        """The counts behind every metric, and the losses."""
        return self._store.load_record(self._stored)

    @property
    def metrics(self) -> dict[str, float | None]:
        """The five metrics, under the keys of `cilx run --json`."""
        return metrics.compute_metrics(self.record)

    @property
    def accuracy(self) -> list[float | None]:
        return metrics.compute_accuracy_curve(self.record)

    @property
    def accuracy_matrix(self) -> list[list[float | None]]:
        return metrics.compute_accuracy_matrix(self.record)

    def predict(self, images: Iterable[ImageSource | str]) -> list[str]:
        """Class names for paths, files' contents or [H, W, 3] uint8 arrays."""
        return self._last_model.predict_labels(_convert_images(images))

    def predict_top_k(
        self, images: Iterable[ImageSource | str], top_k: int = 1, threshold: float = 0
    ) -> list[dict[str, Any]]:
        """The objects of `cilx predict --json`, without `image`."""
        return self._last_model.predict(_convert_images(images), top_k, threshold)

    def evaluate(
        self,
        dataset: Path | str,
        *,
        data: Path | str | None = None,
        threshold: float = 0,
        settings: Settings | None = None,
    ) -> dict[str, Any]:
        """The object of `cilx evaluate --json`."""
        overrides = flatten_settings(settings or {})
        return evaluate_model(self._last_model, _format_dataset(dataset), _convert_path(data), overrides, threshold)

    def extend(
        self,
        data: Path | str,
        *,
        old_data: Sequence[Path | str] = (),
        new_only: bool = False,
        epochs: int | None = None,
        settings: Settings | None = None,
        device: str = "auto",
        experiment: str | None = None,
        again: bool = False,
        reuse_runs: bool = False,
        quiet: bool = False,
    ) -> "Run":
        """`cilx extend`. It returns the new run, and leaves this one as it is."""
        require_unedited()
        experiment = experiment or self._store.get_experiment_name(self._stored)
        plan = plan_extension(
            self._store,
            self._stored,
            Path(data),
            TrackingConfig(experiment=experiment, again=again, reuse_runs=reuse_runs),
            old_data=[Path(path) for path in ([old_data] if isinstance(old_data, str | Path) else old_data)],
            new_only=new_only,
            overrides=merge_overrides(expand_flags(epochs=epochs), flatten_settings(settings or {}).items()),
            device=device,
            allow_code_changes=self._allow_code_changes,
        )
        console = _create_console(quiet)
        print_extension_plan(console, plan)
        with ProgressDisplay(console, plan) as display:
            return Run(self._store, execute_run(plan, self._store, ProgressCallback() if quiet else display)[0])

    def register(self, name: str) -> str:
        """`cilx register`. It returns the version's URI."""
        return exporting.register_model(self._store, self._stored, name, self._allow_code_changes)

    def features(
        self, split: Literal["test", "train"] = "test", task: int | None = None, data: Path | str | None = None
    ) -> dict[str, np.ndarray]:
        """The arrays that `cilx features` saves."""
        model = self._last_model if task is None else self._model(task)
        return compute_labelled_features(self._stored, model, split, _convert_path(data))

    def export(self, folder: Path | str, top_k: int = 0) -> None:
        with self._store.download_checkpoint(self._stored) as checkpoint:
            exporting.export_model(checkpoint, Path(folder), self.run_id, self._allow_code_changes, top_k)

    @cached_property
    def _last_model(self) -> Predictor:
        return self._model(None)

    def _model(self, task: int | None) -> Predictor:
        with self._store.download_checkpoint(self._stored, task) as checkpoint:
            return Predictor(checkpoint, allow_code_changes=self._allow_code_changes)


class Report:
    """A comparison of runs. A notebook shows it as the HTML report."""

    def __init__(self, runs: Iterable[Run], across: Sequence[str], options: ReportOptions | None = None) -> None:
        self._runs = {run.run_id: run for run in runs}
        self._comparison = comparing.compare_runs(
            [run._stored for run in self._runs.values()], across, options or ReportOptions()
        )
        self.rows = self._comparison.to_records()
        """As `cilx compare --format json`; `pandas.DataFrame` takes them."""

    def html(self) -> str:
        return render_html(self._comparison, lambda run: self._runs[run.run_id].record)

    def latex(self) -> str:
        return render_latex(self._comparison)

    _repr_html_ = html


def run(
    method: str,
    dataset: str | Path,
    *,
    base: int | None = None,
    steps: int | None = None,
    addons: Sequence[str] = (),
    recipe: str | None = None,
    backbone: str | None = None,
    base_epochs: int | None = None,
    epochs: int | None = None,
    exemplars: int | None = None,
    seed: int = 0,
    settings: Settings | None = None,
    data: Path | str | None = None,
    validate: bool = False,
    device: str = "auto",
    precision: str = "auto",
    capture: bool = True,
    compile: bool = False,
    experiment: str = "cilx",
    reference: bool = True,
    keep_checkpoints: Literal["all", "last"] = "all",
    again: bool = False,
    reuse_runs: bool = False,
    quiet: bool = False,
) -> Run:
    """`cilx run`, with `settings` for `--set` and `addons` for `--with`."""
    require_unedited()
    flags = expand_flags(
        base=base, steps=steps, backbone=backbone, base_epochs=base_epochs, epochs=epochs, exemplars=exemplars
    )
    config = build_run_config(
        method,
        _format_dataset(dataset),
        addons=(addons,) if isinstance(addons, str) else addons,
        recipe=recipe,
        overrides=merge_overrides(flags, flatten_settings(settings or {}).items()),
        seed=int(seed),
        validate=validate,
        data_path=_convert_path(data),
        hardware=HardwareConfig(device=device, precision=precision, capture=capture, compile=compile),
        tracking=TrackingConfig(
            experiment=experiment,
            reference=reference,
            keep_checkpoints=keep_checkpoints,
            again=again,
            reuse_runs=reuse_runs,
        ),
    )
    plan, store = plan_run(config), Store(create=True)
    if quiet:
        return Run(store, execute_run(plan, store, ProgressCallback())[0])
    console, estimate = _create_console(quiet), estimate_work(plan)
    print_plan(console, plan, estimate)
    with ProgressDisplay(console, plan, estimate) as display:
        return Run(store, execute_run(plan, store, display)[0])


def sweep(
    file: Path | str,
    *,
    data: Path | str | None = None,
    device: str = "auto",
    precision: str = "auto",
    capture: bool = True,
    compile: bool = False,
    reuse_runs: bool = False,
    quiet: bool = False,
) -> list[Run]:
    """`cilx sweep`. If any run fails, the rest are finished before `RuntimeError` is raised."""
    require_unedited()
    hardware = HardwareConfig(device=device, precision=precision, capture=capture, compile=compile)
    experiment_file = ExperimentFile(Path(file), _convert_path(data), hardware=hardware, reuse_runs=reuse_runs)
    console = _create_console(quiet)
    outcomes = execute_sweep(experiment_file, lambda phase: execute_runs_with_progress(console, plan_runs(phase)))
    if failures := [f"{outcome.label}: {outcome.error}" for outcome in outcomes if not outcome.finished]:
        raise RuntimeError("\n".join([f"{len(failures)} of {len(outcomes)} runs failed.", *failures]))
    store = Store()
    return [Run(store, outcome.finished[0]) for outcome in outcomes if outcome.finished]


def load(reference: str, *, allow_code_changes: bool = False) -> Run:
    """Return the run whose name, ID or ID prefix is `reference`."""
    store = Store()
    return Run(store, store.find_runs(reference)[0], allow_code_changes)


def runs(experiment: str | None = None) -> list[Run]:
    """Return the runs of `experiment`, or of all experiments, newest first and including unfinished ones."""
    store = Store()
    return [Run(store, stored) for stored in store.list_runs(experiment)]


def compare(
    runs: Iterable[Run],
    across: Sequence[str] = (),
    *,
    baseline: str | None = None,
    columns: str | None = None,
    labels: dict[str, str] | None = None,
) -> Report:
    """`cilx compare`, with `labels` for `--label`."""
    options = ReportOptions(
        columns=None if columns is None else parse_columns(columns),
        baseline=baseline,
        labels=[f"{name}={text}" for name, text in (labels or {}).items()],
    )
    return Report(runs, (across,) if isinstance(across, str) else across, options)


def _format_dataset(dataset: Path | str) -> str:
    return str(dataset.absolute()) if isinstance(dataset, Path) else dataset


def _convert_images(images: Iterable[ImageSource | str]) -> list[ImageSource]:
    if isinstance(images, str | bytes | Path):
        raise UserError("predict takes a list of images. Put a single one in brackets.")
    return [Path(image) if isinstance(image, str) else image for image in images]


def _convert_path(value: Path | str | None) -> Path | None:
    return None if value is None else Path(value)


def _create_console(quiet: bool) -> Console:
    return Console(quiet=quiet, markup=False, highlight=False, emoji=False)
