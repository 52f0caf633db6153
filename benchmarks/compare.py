"""`cilx compare` on many runs, in every format: the median wall-clock and CPU time of each command."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import typer
from common import use_empty_cache
from mlflow.entities import Metric, Param

from cilx.results.tags import SweepTag, format_sweep_key
from cilx.tracking.store import RECORD_FILE, Store

_SEED_COUNT = 5
_FORMATS = ("table", "markdown", "latex", "csv", "json", "html")
_TEMPLATE_RUN = "run feat-star digits --recipe slim --base 4 --steps 3 --base-epochs 1 --device cpu --json"


def run_command(command: str, directory: Path) -> tuple[float, float, str]:
    """Return its wall-clock seconds, its CPU seconds and its output."""
    start_time, start_usage = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.check_output([sys.executable, "-m", "cilx", *command.split()], cwd=directory, text=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = usage.ru_utime + usage.ru_stime - start_usage.ru_utime - start_usage.ru_stime
    return time.perf_counter() - start_time, cpu_seconds, output


def write_runs(template_id: str, run_count: int, step_count: int) -> None:
    """Runs of 100 classes with random counts, in rows of five seeds that differ in one setting."""
    store, random = Store(), np.random.default_rng(0)
    template, record = store.client.get_run(template_id).data, store.load_record(store.get_run(template_id))
    sizes = [50, *[50 // step_count] * step_count]
    bounds = np.cumsum([0, *sizes])
    record.tasks = [list(map(str, range(start, start + size))) for start, size in zip(bounds, sizes, strict=False)]
    record.total, record.similarity = [100] * sum(sizes), random.random((50, 50)).tolist()
    record.confusion = [(row, column, 1) for row in range(100) for column in range(30)]
    tag = SweepTag(method_index=0, dataset_index=0, file_digest="", time=0).model_dump_json()
    for index in range(run_count):
        tags = {"mlflow.runName": f"run-{index}", "cilx.task_sizes": str(sizes), format_sweep_key("grid"): tag}
        run_id = store.create_run("many", f"run-{index}", template.tags | tags)
        changes = {"seed": str(index % _SEED_COUNT), "method.variant": str(index // _SEED_COUNT)}
        metrics = [Metric(key, value + random.random(), 0, 0) for key, value in template.metrics.items()]
        store.client.log_batch(run_id, metrics, [Param(*item) for item in (template.params | changes).items()])
        record.correct = [random.integers(0, 100, class_count).tolist() for class_count in bounds[1:]]
        store.client.log_text(run_id, record.model_dump_json(), RECORD_FILE)
        store.client.set_terminated(run_id)


def main(run_count: int = 200, step_count: int = 10, repeat_count: int = 3) -> None:
    with use_empty_cache() as directory:
        write_runs(json.loads(run_command(_TEMPLATE_RUN, directory)[2])["run_id"], run_count, step_count)
        command = "compare --experiment many"
        if sum(row["n"] for row in json.loads(run_command(f"{command} --format json", directory)[2])) != run_count:
            sys.exit("compare lost runs")
        extra_flags = "--label run-0=first --baseline first --columns avg,final,parameters,memory,time,passes"
        for title, flags in (("default", ""), ("baseline, costs", extra_flags)):
            for name in _FORMATS:
                samples = [run_command(f"{command} --format {name} {flags}", directory) for _ in range(repeat_count)]
                seconds, cpu_seconds = median(s[0] for s in samples), median(s[1] for s in samples)
                print(f"{run_count} runs, {name:9}{title:16}{seconds:6.2f} s, CPU {cpu_seconds:5.2f} s", flush=True)


if __name__ == "__main__":
    typer.run(main)
