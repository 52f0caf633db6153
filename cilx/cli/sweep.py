"""`cilx sweep` and `cilx schema`"""

import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from typer import Argument, Option

from cilx.cli.console import (
    JsonFlag,
    create_console,
    handle_stop_signals,
    pause_garbage_collection,
    print_json,
    reserve_stdout_for_json,
)
from cilx.cli.run import CaptureOption, CompileOption, DeviceOption, PrecisionOption, ReuseRunsOption
from cilx.errors import UserError

if TYPE_CHECKING:
    from cilx.config.experiment_file import ExperimentFile
    from cilx.runner.sweep import RunOutcome
    from cilx.tracking.store import Store


def _make_ray_option(help: str, **details: Any) -> Any:
    return Option(help=help, rich_help_panel="Ray", **details)


def sweep(
    path: Annotated[Path, Argument(metavar="FILE", help="An experiment file; see experiments/.")],
    data: Annotated[Path | None, Option(help="The path of the data, in place of the file's `data`.")] = None,
    dataset: Annotated[list[str] | None, Option(help="Only the file's runs on this data set; repeatable.")] = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    capture: CaptureOption = True,
    compile: CompileOption = False,
    reuse_runs: ReuseRunsOption = False,
    time_limit: Annotated[
        float | None, Option(metavar="MINUTES", help="Then stop at the end of an epoch; the same command resumes.")
    ] = None,
    jobs: Annotated[int, Option(min=1, max=256, help="Runs at a time on this machine's device.")] = 1,
    ray: Annotated[
        str | None, _make_ray_option("Run in parallel: local, auto or HOST:PORT.", metavar="ADDRESS")
    ] = None,
    gpus_per_run: Annotated[float | None, _make_ray_option("0.25 puts four runs on a card.", min=0, max=1)] = None,
    cpus_per_run: Annotated[
        int | None, _make_ray_option("Cores, and threads, of each run; by default 1.", min=1)
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs, what is done and what is shared.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run an experiment file's methods, protocols and seeds. Finished runs are skipped, and others resumed."""
    deadline = compute_deadline(time_limit)
    with pause_garbage_collection():
        from cilx.cli.process import configure_process
        from cilx.config.experiment_file import ExperimentFile
        from cilx.config.run_config import HardwareConfig
        from cilx.display.sweep import execute_runs_with_progress
        from cilx.runner.selection import execute_sweep, preview_winners
        from cilx.runner.sweep import plan_runs, preview_runs

    if not ray and (gpus_per_run is not None or cpus_per_run):
        raise UserError("--gpus-per-run and --cpus-per-run need --ray. For this machine, add --ray local.")
    if ray and jobs > 1:
        raise UserError("--jobs and --ray both set the parallelism. With --ray, use --gpus-per-run or --cpus-per-run.")
    messages = create_console(stderr=as_json)
    configure_process()
    hardware = HardwareConfig(device=device, precision=precision, capture=capture, compile=compile, deadline=deadline)
    with reserve_stdout_for_json(as_json), handle_stop_signals(messages):
        file = ExperimentFile(path, data, dataset or (), hardware, reuse_runs)
        if ray:
            results = _run_on_ray(messages, file, ray, gpus_per_run, cpus_per_run or 1, dry_run)
        elif dry_run:
            results = preview_runs(plan_runs(file, dry_run), _open_existing_store())
        elif jobs > 1:
            results = execute_sweep(file, lambda phase: _run_in_processes(messages, phase, jobs))
        else:
            results = execute_sweep(file, lambda phase: execute_runs_with_progress(messages, plan_runs(phase)))
    if dry_run:
        results += preview_winners(file, results)
        messages.print(_build_preview_table(results))
        if outdated_count := sum(row["has_outdated_run"] for row in results):
            messages.print(f"{outdated_count} of these were run with other code. Pass --reuse-runs to keep those runs.")
    elif not as_json:
        _print_closing_tables(messages, path.stem, results)
    if as_json:
        print_json(results if dry_run else [outcome.to_row() for outcome in results])
    if not dry_run and (stopped_count := sum(outcome.stopped for outcome in results)):
        messages.print(f"Time limit reached with {stopped_count} of {len(results)} runs left. Repeat it to resume.")
    if not dry_run and (failed := [outcome.label for outcome in results if outcome.failed]):
        create_console(stderr=True).print(
            f"{len(failed)} of {len(results)} runs failed: {'; '.join(failed)}", style="red"
        )
        raise typer.Exit(1)


def schema() -> None:
    """Print the JSON schema of experiment files, for an editor."""
    from cilx.config.experiment import Experiment

    print_json(Experiment.model_json_schema())


def compute_deadline(minutes: float | None) -> float | None:
    if minutes is not None and not minutes > 0:
        raise UserError(f"--time-limit must be a positive number of minutes, not {minutes:g}.")
    return None if minutes is None else time.time() + 60 * minutes


def _print_closing_tables(messages: Console, sweep_name: str, outcomes: list["RunOutcome"]) -> None:
    """The candidates' validation tables come first. Class orders are averaged over, as seeds are."""
    from cilx.report.compare import compare_runs, find_varied_class_order_paths
    from cilx.report.options import ReportOptions
    from cilx.report.terminal_comparison import print_comparison
    from cilx.results.tags import VALIDATION_SUFFIX

    for is_candidate, name in ((True, sweep_name + VALIDATION_SUFFIX), (False, sweep_name)):
        finished = [
            outcome.finished[0] for outcome in outcomes if outcome.finished and outcome.is_candidate == is_candidate
        ]
        if runs := list({run.run_id: run for run in finished}.values()):
            comparison = compare_runs(runs, find_varied_class_order_paths(runs), ReportOptions(sweep=name))
            messages.print()
            print_comparison(messages, comparison)


def _run_in_processes(messages: Console, file: "ExperimentFile", process_count: int) -> list["RunOutcome"]:
    from cilx.display.sweep import make_outcome_printer
    from cilx.runner.pool import run_in_processes
    from cilx.runner.worker import Worker

    worker = Worker(file, Path.cwd())
    runs = [(worker, run) for run in worker.schedule(shares_device=True)]
    messages.print(f"Runs: {len(runs)}, {process_count} at a time. Each prints its average accuracy when it ends.")
    print_outcome = make_outcome_printer(messages, len(runs))
    return run_in_processes(runs, process_count, lambda run, outcome: print_outcome(run.heading, outcome))


def _run_on_ray(
    messages: Console, file: "ExperimentFile", address: str, gpus: float | None, cpus: int, dry_run: bool
) -> list[Any]:
    from cilx.cluster.connection import check_cluster, connect_to_cluster
    from cilx.display.sweep import make_outcome_printer
    from cilx.runner.selection import execute_sweep
    from cilx.runner.worker import Worker
    from cilx.tracking.store import Store, get_tracking_uri

    check_cluster(address, get_tracking_uri())
    # Invalid settings are reported before Ray starts.
    file.list_entries()
    store = _open_existing_store() if dry_run else Store(create=True)
    with connect_to_cluster(address):
        from cilx.cluster.sweep import RaySweep

        def connect(phase: "ExperimentFile") -> RaySweep:
            return RaySweep(Worker(phase, Path.cwd()), get_tracking_uri(), gpus, cpus)

        def execute(phase: "ExperimentFile") -> list["RunOutcome"]:
            cluster, run_count = connect(phase), len(phase.list_entries()) * len(phase.seeds)
            messages.print(f"Runs on Ray: {run_count}. Each prints its average accuracy when it ends.")
            return cluster.run(make_outcome_printer(messages, run_count))

        return connect(file).preview(store is not None) if dry_run else execute_sweep(file, execute)


def _open_existing_store() -> "Store | None":
    from cilx.tracking.sqlite import NoStoreError
    from cilx.tracking.store import Store

    with suppress(NoStoreError):
        return Store()
    return None


def _build_preview_table(rows: list[dict[str, Any]]) -> Any:
    from cilx.report.terminal import build_table

    cells = [
        [
            *(str(row[key]) for key in ("label", "dataset", "status", "base", "steps", "seed")),
            f"#{row['base_model']}{' cached' * row['base_model_cached']}" if row["base_model"] else "-",
        ]
        for row in rows
    ]
    return build_table(["Run", "Data", "Status", "Base", "Steps", "Seed", "Base model"], cells, left=3)
