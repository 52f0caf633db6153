"""Train the runs of experiments/reproduce/ that the ledger lacks, in the order of the file names.

Each finished run leaves a result file, which `python experiments/ledger.py DIRECTORY` adds to the ledger.
"""

import json
import subprocess
from pathlib import Path
from typing import Annotated

import ledger
import typer
from typer import Argument, Option

from cilx.cache.keys import compute_digest
from cilx.cli.console import create_console, handle_stop_signals, report_errors
from cilx.cli.sweep import compute_deadline
from cilx.config.experiment_file import ExperimentFile
from cilx.config.resolve import get_non_default_settings
from cilx.config.run_config import HardwareConfig, RunConfig
from cilx.display.sweep import make_outcome_printer
from cilx.engine.interleave import Interleaver
from cilx.engine.runtime import Runtime
from cilx.errors import UserError
from cilx.runner.plan import RunPlan
from cilx.runner.pool import run_in_processes
from cilx.runner.sweep import RunOutcome, plan_runs
from cilx.runner.worker import ScheduledRun, Worker, schedule_run
from cilx.tracking.store import Store

ROOT = Path(__file__).absolute().parents[1]
_GPU_JOB_COUNT = 3
"""Enough to fill one run's pauses for augmentation, compilation and checkpoints with the others' steps."""


def get_commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(f"git cannot name the commit of {ROOT}. Pass it as --commit.") from error


def open_experiment_file(path: Path, data_directory: Path | None, hardware: HardwareConfig) -> ExperimentFile:
    """With the copy of its data set that `data_directory` holds under cilx's name or an official one, if any."""
    dataset = ExperimentFile(path).list_entries()[0].config.dataset.component
    copies = [data_directory / name for name in (dataset.name, *dataset.default_file_names)] if data_directory else []
    return ExperimentFile(path, next((copy for copy in copies if copy.exists()), None), hardware=hardware)


def is_data_present(config: RunConfig) -> bool:
    """Without a download, which only some data sets have."""
    dataset = config.build_dataset()
    if dataset.download or config.data_path:
        return dataset.is_available_locally(config.data_path)
    try:
        return dataset.locate(None).exists()
    except UserError:
        return False


def get_run_key(plan: RunPlan) -> tuple[str, ...]:
    config, differences = plan.config, get_non_default_settings(plan.config)
    return ledger.get_run_key(
        ledger.describe_run(plan.data_label, plan.sizes, config.method_name, differences, config.seed)
    )


def schedule_missing_runs(
    workers: list[Worker], known_keys: set[tuple[str, ...]], store: Store, shares_device: bool
) -> list[tuple[Worker, ScheduledRun]]:
    runs = []
    for worker in workers:
        config, name = worker.file.list_entries()[0].config, worker.file.path.name
        if not is_data_present(config):
            create_console().print(f"Skipping {name}: neither --data nor the cache has {config.dataset.name}.")
            continue
        for run in plan_runs(worker.file):
            if (key := get_run_key(run.plan)) not in known_keys:
                known_keys.add(key)
                runs.append((worker, schedule_run(run, store, shares_device)))
    return runs


def main(
    files: Annotated[list[Path] | None, Argument(help="In place of experiments/reproduce/*.yaml.")] = None,
    data: Annotated[Path | None, Option(help="A directory with the data sets, in place of the cache's.")] = None,
    time_limit: Annotated[float | None, Option(metavar="MINUTES", help="As for cilx sweep.")] = None,
    jobs: Annotated[int | None, Option(min=1, help="Runs at a time; by default 3 on a GPU and 1 on a CPU.")] = None,
    output: Annotated[Path, Option(help="The directory of the result files.")] = Path("reproduced"),
    compile: Annotated[bool, Option(help="On a GPU, compile the backbone.")] = True,
    interleave: Annotated[bool, Option(help="Threads in place of processes.")] = False,
    commit: Annotated[str | None, Option(help="The commit of this source; by default from git.")] = None,
) -> None:
    on_gpu = Runtime.select(HardwareConfig()).device.type == "cuda"
    hardware = HardwareConfig(compile=compile and on_gpu, deadline=compute_deadline(time_limit))
    if data and not data.expanduser().is_dir():
        raise UserError(f"--data {data} is not a directory.")
    source_commit, messages, store = commit or get_commit(), create_console(), Store(create=True)
    output.mkdir(parents=True, exist_ok=True)
    paths = files or sorted(ROOT.glob("experiments/reproduce/*.yaml"))
    workers = [Worker(open_experiment_file(path, data and data.expanduser(), hardware), Path.cwd()) for path in paths]
    known_keys = set(map(ledger.get_run_key, [*ledger.read_rows(), *ledger.read_result_files(output)]))
    job_count = jobs or (_GPU_JOB_COUNT if on_gpu else 1)
    runs = schedule_missing_runs(workers, known_keys, store, job_count > 1)
    print_outcome = make_outcome_printer(messages, len(runs))

    def write_result(run: ScheduledRun, outcome: RunOutcome) -> None:
        print_outcome(run.heading, outcome)
        if outcome.finished:
            row = ledger.build_row(store, outcome.finished[0], run.experiment, source_commit)
            name = f"{row['method']}-{compute_digest(ledger.get_run_key(row))[:8]}.json"
            (output / name).write_text(json.dumps(row, indent=2), encoding="utf-8")

    messages.print(f"{len(runs)} runs are missing from the ledger.")
    with handle_stop_signals(messages):
        outcomes = run_in_processes(
            runs, job_count, write_result, Interleaver(Runtime.select(hardware).device) if interleave else None
        )
    messages.print(f"Add the results with: python experiments/ledger.py {output}", soft_wrap=True)
    raise typer.Exit(int(any(outcome.failed for outcome in outcomes)))


if __name__ == "__main__":
    typer.run(report_errors(main))
