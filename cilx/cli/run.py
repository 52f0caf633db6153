"""`cilx run`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from cilx.cli.console import (
    JsonFlag,
    create_console,
    handle_stop_signals,
    pause_garbage_collection,
    print_json,
    reserve_stdout_for_json,
)
from cilx.errors import UserError


class CheckpointRetention(StrEnum):
    ALL = "all"
    LAST = "last"


def _make_option(panel: str, help: str, *names: str, **details: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **details)


PluginOption = Annotated[list[Path] | None, Option("--plugin", help="A Python file with your own components.")]
AddonOption = Annotated[list[str] | None, _make_option("Training", "An add-on; repeatable.", "--with")]
OverrideOption = Annotated[
    list[str] | None, _make_option("Training", "Any field, as in method.beta=2.", "--set", metavar="PATH=VALUE")
]
DeviceOption = Annotated[str, _make_option("Hardware", "auto, cpu, mps, cuda or cuda:N.")]
PrecisionOption = Annotated[str, _make_option("Hardware", "auto, bf16, fp16 or fp32.")]
CaptureOption = Annotated[bool, _make_option("Hardware", "On CUDA, replay each step as a graph.")]
CompileOption = Annotated[bool, _make_option("Hardware", "Compile the backbone; pays on long GPU runs.", "--compile")]
ReuseRunsOption = Annotated[
    bool, _make_option("Tracking", "Keep or resume runs that differ only in code or library versions.", "--reuse-runs")
]


def run(
    method: Annotated[str, Argument(help="A method; see `cilx list method`.")],
    dataset: Annotated[str, Argument(help="A name from `cilx list dataset`, or your directory or archive.")],
    base: Annotated[int | None, _make_option("Tasks", "Classes in the base task; 0 for equal tasks.")] = None,
    steps: Annotated[int | None, _make_option("Tasks", "Tasks after the base task.")] = None,
    data: Annotated[
        Path | None, _make_option("Tasks", "The directory or archive in which the data set is stored.")
    ] = None,
    validate: Annotated[
        bool, _make_option("Tasks", "Score on a held-out tenth of the training images.", "--validate")
    ] = False,
    addons: AddonOption = None,
    recipe: Annotated[str | None, _make_option("Training", "By default the method's own paper's.")] = None,
    backbone: Annotated[str | None, _make_option("Training", "A registered backbone or any timm model.")] = None,
    base_epochs: Annotated[int | None, _make_option("Training", "Epochs of the base task.")] = None,
    epochs: Annotated[int | None, _make_option("Training", "Epochs of each later task.")] = None,
    exemplars: Annotated[int | None, _make_option("Training", "Images kept per class.")] = None,
    seed: Annotated[int, _make_option("Training", "Training seed; it leaves the class order alone.", min=0)] = 0,
    overrides: OverrideOption = None,
    device: DeviceOption = "auto",
    devices: Annotated[int, _make_option("Hardware", "Split each batch over this many GPUs.", min=1, max=64)] = 1,
    precision: PrecisionOption = "auto",
    capture: CaptureOption = True,
    compile: CompileOption = False,
    experiment: Annotated[str, _make_option("Tracking", "The MLflow experiment.")] = "cilx",
    label: Annotated[str | None, _make_option("Tracking", "The run's name in tables.")] = None,
    reference: Annotated[bool, _make_option("Tracking", "Train the joint model that intransigence needs.")] = True,
    keep_checkpoints: Annotated[
        CheckpointRetention, _make_option("Tracking", "Which tasks' checkpoints MLflow gets.")
    ] = CheckpointRetention.ALL,
    again: Annotated[
        bool, _make_option("Tracking", "Start a new run though this one has finished.", "--again")
    ] = False,
    reuse_runs: ReuseRunsOption = False,
    plugins: PluginOption = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and stop.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train METHOD on DATASET task by task. The same command resumes a run that was stopped."""
    with pause_garbage_collection():
        from cilx.catalog import load_files
        from cilx.cli.process import configure_process
        from cilx.config.overrides import expand_flags, merge_overrides
        from cilx.config.resolve import build_run_config
        from cilx.config.run_config import HardwareConfig, TrackingConfig
        from cilx.display.plan import build_plan_summary, print_plan
        from cilx.display.progress import ProgressDisplay
        from cilx.report.terminal import build_run_summary
        from cilx.results.stored_run import build_run_result
        from cilx.results.tags import LABEL_TAG, normalize_label
        from cilx.runner.estimate import estimate_work
        from cilx.runner.execute import execute_run
        from cilx.runner.followers import start_followers
        from cilx.runner.plan import plan_run
        from cilx.tracking.store import Store

    configure_process()
    label = None if label is None else normalize_label(label)
    flags = expand_flags(
        base=base, steps=steps, backbone=backbone, base_epochs=base_epochs, epochs=epochs, exemplars=exemplars
    )
    tracking = TrackingConfig(
        experiment=experiment,
        reference=reference,
        keep_checkpoints=keep_checkpoints.value,
        again=again,
        reuse_runs=reuse_runs,
    )
    messages = create_console(stderr=as_json)
    with reserve_stdout_for_json(as_json), handle_stop_signals(messages):
        load_files(plugins or [])
        # This imports the backbone's library.
        with pause_garbage_collection():
            config = build_run_config(
                method,
                dataset,
                addons=addons or (),
                recipe=recipe,
                overrides=merge_overrides(flags, map(parse_override, overrides or [])),
                seed=seed,
                validate=validate,
                data_path=data,
                hardware=HardwareConfig(
                    device=device, devices=devices, precision=precision, capture=capture, compile=compile
                ),
                tracking=tracking,
            )
        plan = plan_run(config, dry_run)
        estimate = estimate_work(plan)
        print_plan(messages, plan, estimate)
        if not dry_run:
            with start_followers(plan.config, plugins or []), ProgressDisplay(messages, plan, estimate) as display:
                store = Store(create=True)
                stored, record = execute_run(plan, store, display)
            if label:
                store.set_tag(stored, LABEL_TAG, label)
    if as_json:
        print_json(build_plan_summary(plan, estimate) if dry_run else build_run_result(stored, record))
    elif not dry_run:
        messages.print("", build_run_summary(stored, record))


def parse_override(override: str) -> tuple[str, str]:
    """Values stay text: each field's own type decides how they are read."""
    path, equals, value = (part.strip() for part in override.partition("="))
    if not equals:
        raise UserError(f"--set takes PATH=VALUE, as in method.beta=2, and got '{override}'.")
    return path, value
