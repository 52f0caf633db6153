"""`cilx extend`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cilx.cli.console import (
    JsonFlag,
    create_console,
    handle_stop_signals,
    pause_garbage_collection,
    print_json,
    reserve_stdout_for_json,
)
from cilx.cli.models import AllowCodeChangesOption
from cilx.cli.results import RunArgument
from cilx.cli.run import DeviceOption, OverrideOption, PluginOption, ReuseRunsOption, parse_override


def extend(
    reference: RunArgument,
    data: Annotated[Path, Argument(metavar="DATA", help="A directory, archive or label file with the new classes.")],
    old_data: Annotated[
        list[Path] | None, Option(help="Where earlier tasks' test images are, if they have moved; repeatable.")
    ] = None,
    new_only: Annotated[bool, Option("--new-only", help="Ignore the classes that the model already has.")] = False,
    epochs: Annotated[int | None, Option(help="Epochs of the new task; by default the parent's.")] = None,
    overrides: OverrideOption = None,
    register: Annotated[
        str | None, Option(metavar="NAME", help="Register the result as a new version of this MLflow model.")
    ] = None,
    device: DeviceOption = "auto",
    experiment: Annotated[str | None, Option(help="The MLflow experiment; by default the parent's.")] = None,
    again: Annotated[bool, Option("--again", help="Start a new run though this one has finished.")] = False,
    reuse_runs: ReuseRunsOption = False,
    plugins: PluginOption = None,
    allow_code_changes: AllowCodeChangesOption = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and stop.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Learn the classes in DATA as one more task of RUN, in a new run. It needs no old image."""
    with pause_garbage_collection():
        from cilx.catalog import load_files
        from cilx.cli.process import configure_process
        from cilx.config.overrides import expand_flags, merge_overrides
        from cilx.config.run_config import TrackingConfig
        from cilx.display.plan import build_plan_summary, print_extension_plan
        from cilx.display.progress import ProgressDisplay
        from cilx.inference.export import register_model
        from cilx.report.terminal import build_run_summary, build_task_table
        from cilx.results.stored_run import build_run_result
        from cilx.runner.execute import execute_run
        from cilx.runner.extend import plan_extension
        from cilx.tracking.registry import check_model_name
        from cilx.tracking.store import Store

    configure_process()
    messages = create_console(stderr=as_json)
    with reserve_stdout_for_json(as_json), handle_stop_signals(messages):
        if register is not None:
            check_model_name(register)
        load_files(plugins or [])
        # This imports the backbone's library.
        with pause_garbage_collection():
            store = Store()
            (parent,) = store.find_runs(reference)
            experiment = experiment or store.get_experiment_name(parent)
            plan = plan_extension(
                store,
                parent,
                data,
                TrackingConfig(experiment=experiment, again=again, reuse_runs=reuse_runs),
                old_data=old_data or (),
                new_only=new_only,
                overrides=merge_overrides(expand_flags(epochs=epochs), map(parse_override, overrides or [])),
                device=device,
                allow_code_changes=allow_code_changes,
            )
        print_extension_plan(messages, plan)
        result = build_plan_summary(plan, None)
        if not dry_run:
            with ProgressDisplay(messages, plan) as display:
                stored, record = execute_run(plan, store, display)
            result = build_run_result(stored, record)
            if not as_json:
                messages.print("", build_task_table(record), "", build_run_summary(stored, record))
            if register is not None:
                result["model_uri"] = register_model(store, stored, register, allow_code_changes)
                messages.print(f"Registered as {result['model_uri']}.", soft_wrap=True)
    if as_json:
        print_json(result | {"parent_run_id": parent.run_id})
