"""`cilx predict`, `evaluate`, `export`, `register` and `features`: using a run's model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from cilx.cli.console import JsonFlag, create_console, pause_garbage_collection, print_json, reserve_stdout_for_json
from cilx.cli.results import RunArgument
from cilx.cli.run import DeviceOption, PluginOption, parse_override
from cilx.errors import UserError

if TYPE_CHECKING:
    from cilx.inference.predictor import Predictor
    from cilx.results.stored_run import StoredRun
    from cilx.tracking.store import Store

AllowCodeChangesOption = Annotated[
    bool, Option("--allow-code-changes", help="Accept a plug-in that was edited after the run.")
]
TaskOption = Annotated[int | None, Option(min=0, help="The model after this task; by default the last.")]
ThresholdOption = Annotated[float, Option(min=0, max=1, help="Answer 'unknown' below this probability.")]


def predict(
    reference: RunArgument,
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="Image files, or directories of them.")],
    top_k: Annotated[int | None, Option(min=1, help="List this many classes with their probabilities.")] = None,
    threshold: ThresholdOption = 0,
    task: TaskOption = None,
    device: DeviceOption = "auto",
    plugins: PluginOption = None,
    allow_code_changes: AllowCodeChangesOption = False,
    as_json: JsonFlag = False,
) -> None:
    """Label images by class name, with calibrated probabilities."""
    with pause_garbage_collection():
        from cilx.data.readers.directories import list_image_files

    files = [file for path in images for file in (list_image_files(path) if path.is_dir() else [path])]
    if not files:
        raise UserError(f"There are no images in {images[0]}.")
    with reserve_stdout_for_json(as_json):
        predictor = _load_predictor(reference, task, plugins, device, allow_code_changes)
        predictions = predictor.predict(files, top_k or 1, threshold)
    rows: list[dict[str, Any]] = [{"image": str(file)} | row for file, row in zip(files, predictions, strict=True)]
    if as_json:
        print_json(rows)
        return
    for row in rows:
        answers = [row] * (row["is_unknown"] or not top_k) + row["top_k"] * bool(top_k)
        print(row["image"], *(f"{answer['label']}\t{answer['probability']:.3f}" for answer in answers), sep="\t")


def evaluate(
    reference: RunArgument,
    dataset: Annotated[str, Argument(metavar="DATA", help="A directory, archive or label file, or a data set's name.")],
    data: Annotated[Path | None, Option(help="Where a named data set is stored.")] = None,
    confusion: Annotated[
        Path | None, Option(metavar="FILE.csv", dir_okay=False, help="Save the confusion matrix.")
    ] = None,
    threshold: ThresholdOption = 0,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="PATH=VALUE", help="A dataset.* field, as for `cilx run`.")
    ] = None,
    task: TaskOption = None,
    device: DeviceOption = "auto",
    plugins: PluginOption = None,
    allow_code_changes: AllowCodeChangesOption = False,
    as_json: JsonFlag = False,
) -> None:
    """Score a run's model on the test split of DATA, or on all its images if it has no split."""
    with pause_garbage_collection():
        from cilx.display.evaluation import format_confusion_csv, print_evaluation
        from cilx.inference.evaluation import evaluate_model

    if confusion and (confusion.suffix != ".csv" or not confusion.parent.is_dir()):
        raise UserError(f"--confusion {confusion} should be a name that ends in .csv, in a directory that exists.")
    with reserve_stdout_for_json(as_json):
        predictor = _load_predictor(reference, task, plugins, device, allow_code_changes)
        result = evaluate_model(predictor, dataset, data, dict(map(parse_override, overrides or [])), threshold)
    if confusion:
        confusion.write_text(format_confusion_csv(result, predictor.class_names), encoding="utf-8")
    if as_json:
        print_json(result)
    else:
        print_evaluation(create_console(), result)


def register(
    reference: RunArgument,
    name: Annotated[str, Argument(help="The registered model, which is created if it does not exist.")],
    plugins: PluginOption = None,
    allow_code_changes: AllowCodeChangesOption = False,
) -> None:
    """Log a finished run's model to MLflow as the next version of NAME, and print its URI."""
    with pause_garbage_collection():
        from cilx.inference.export import register_model

    print(register_model(*_find_run(reference, plugins), name, allow_code_changes))


def export(
    reference: RunArgument,
    directory: Annotated[Path, Argument(metavar="DIR", help="A new or empty directory.")],
    top_k: Annotated[int, Option(min=0, help="Return this many classes with probabilities, not the label alone.")] = 0,
    task: TaskOption = None,
    plugins: PluginOption = None,
    allow_code_changes: AllowCodeChangesOption = False,
) -> None:
    """Write a run's model as an MLflow model, with its preprocessing, class names and code."""
    with pause_garbage_collection():
        from cilx.inference import export as exporting

    with _open_checkpoint(reference, task, plugins) as (run, checkpoint):
        exporting.export_model(checkpoint, directory, run.run_id, allow_code_changes, top_k)
    create_console().print(f"Wrote {directory}. Load it with mlflow.pyfunc.load_model.", soft_wrap=True)


def features(
    reference: RunArgument,
    out: Annotated[Path, Argument(metavar="FILE.npz", dir_okay=False, help="Where to save them.")],
    train: Annotated[bool, Option("--train", help="Of the training images, not the test images.")] = False,
    task: TaskOption = None,
    data: Annotated[Path | None, Option(help="Where the run's data set, or your own directory, is stored.")] = None,
    device: DeviceOption = "auto",
    plugins: PluginOption = None,
    allow_code_changes: AllowCodeChangesOption = False,
) -> None:
    """Save the features that a run's classifier sees, with their labels, for t-SNE and the like."""
    with pause_garbage_collection():
        import numpy as np

        from cilx.inference.features import compute_labelled_features
        from cilx.inference.predictor import Predictor

    if out.suffix != ".npz" or not out.parent.is_dir():
        raise UserError(f"{out} should be a name that ends in .npz, in a directory that exists.")
    with _open_checkpoint(reference, task, plugins) as (run, checkpoint):
        arrays = compute_labelled_features(
            run, Predictor(checkpoint, device, allow_code_changes), "train" if train else "test", data
        )
    np.savez(out, **arrays)  # type: ignore[arg-type]
    images, width = arrays["features"].shape
    create_console().print(f"Wrote {width:,} features of {images:,} images to {out}.", soft_wrap=True)


def _load_predictor(
    reference: str, task: int | None, plugins: list[Path] | None, device: str, allow_code_changes: bool
) -> "Predictor":
    with pause_garbage_collection():
        from cilx.inference.predictor import Predictor

    with _open_checkpoint(reference, task, plugins) as (_, checkpoint):
        predictor = Predictor(checkpoint, device, allow_code_changes)
    if not predictor.calibration:
        message = "Warning: these probabilities are not calibrated. Only the final model of a run has a calibration."
        create_console(stderr=True).print(message, style="yellow", soft_wrap=True)
    return predictor


def _find_run(reference: str, plugins: list[Path] | None) -> tuple["Store", "StoredRun"]:
    with pause_garbage_collection():
        from cilx.catalog import load_files
        from cilx.cli.process import configure_process
        from cilx.tracking.store import Store

        configure_process()
        store = Store()
        (run,) = store.find_runs(reference)
        load_files(plugins or [])
    return store, run


@contextmanager
def _open_checkpoint(
    reference: str, task: int | None, plugins: list[Path] | None
) -> Iterator[tuple["StoredRun", Path]]:
    store, run = _find_run(reference, plugins)
    with store.download_checkpoint(run, task) as file:
        yield run, file
