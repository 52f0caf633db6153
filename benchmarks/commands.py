"""Every command as a user types it, on a small and a large input. Ratios are to the imports that it cannot avoid."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import typer
from common import use_empty_cache
from mlflow.entities import Metric, Param
from PIL import Image

from cilx.tracking.store import RECORD_FILE, Store

_TRAINING = "import torch, timm, mlflow"
_READING = "import mlflow, mlflow.store.tracking.sqlalchemy_store"
_SIZES = {"small": (10, 20), "large": (100, 300)}
"""Classes, and images of each."""


def write_directory(directory: Path, classes: int, per_class: int) -> None:
    random = np.random.default_rng(0)
    for label in range(classes):
        (directory / str(label)).mkdir(parents=True)
        for number, pixels in enumerate(random.integers(0, 256, (per_class, 32, 32, 3), dtype=np.uint8)):
            Image.fromarray(pixels).save(directory / str(label) / f"{number}.png", compress_level=1)


def copy_run(run_id: str, experiment: str, count: int) -> None:
    """Runs of five seeds each, that differ in one setting."""
    store = Store()
    run = store.client.get_run(run_id)
    record = store.load_record(store.get_run(run_id)).model_dump_json()
    template = run.to_proto().data
    for number in range(count):
        name = f"{experiment}-{number}"
        copy = store.create_run(experiment, name, run.data.tags | {"mlflow.runName": name})
        changes = {"seed": str(number % 5), "method.variant": str(number // 5)}
        params = [Param(key, value) for key, value in (run.data.params | changes).items()]
        store.client.log_batch(copy, list(map(Metric.from_proto, template.metrics)), params)
        store.client.log_text(copy, record, RECORD_FILE)
        store.client.set_terminated(copy)


class Stopwatch:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._floors = {code: min(self._run("-c", code)[0] for _ in range(2)) for code in (_TRAINING, _READING)}

    def __call__(self, label: str, command: str, floor: str = _TRAINING) -> str:
        seconds, output = self._run("-m", "cilx", *command.split())
        print(f"{label:52}{seconds:7.1f} s {seconds / self._floors[floor]:6.1f}x its imports", flush=True)
        return output

    def _run(self, *arguments: str) -> tuple[float, str]:
        start_time = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], cwd=self._directory, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return time.perf_counter() - start_time, done.stdout


def main(device: str = "auto", most_runs: int = 2500) -> None:
    with use_empty_cache() as directory:
        timed = Stopwatch(directory)
        for size, (classes, per_class) in _SIZES.items():
            print(f"{size}: {classes} classes, {classes * per_class:,} images of 32 pixels; slim, one base epoch")
            write_directory(directory / size, classes, per_class)
            job = f"./{size} --recipe slim --steps 5 --base-epochs 1 --no-reference --device {device} --json"
            timed("run --dry-run, cold: packing", f"run feat-star {job} --dry-run")
            timed("run --dry-run, warm", f"run feat-star {job} --dry-run")
            run = json.loads(timed("run feat-star, cold: base model and evaluation", f"run feat-star {job}"))["run_id"]
            timed("run feat-star, warm: evaluation", f"run feat-star {job} --again")
            timed("run icarl --epochs 0, warm: herding and evaluation", f"run icarl {job} --epochs 0")
            timed("run, finished already", f"run feat-star {job}")
            seeds = list(range(classes))
            file = {"dataset": size, "recipe": "slim", "methods": ["feat-star", "rad"], "seeds": seeds}
            (directory / "sweep.yaml").write_text(json.dumps(file))
            timed(f"sweep --dry-run, {2 * len(seeds)} runs", f"sweep sweep.yaml --device {device} --dry-run")
            timed("predict, every image", f"predict {run} {size} --device {device}")
            timed("features", f"features {run} {size}.npz --data {size} --device {device}")
            timed("export", f"export {run} {size}-model")
            timed("analyze", f"analyze {run}", _READING)
        for count in (200, most_runs):
            copy_run(run, f"copies{count}", count)
            for kind in ("table", "html", "json"):
                command = f"compare --experiment copies{count} --format {kind}"
                output = timed(f"compare, {count:,} runs, {kind}", command, _READING)
            if sum(row["n"] for row in json.loads(output)) != count:
                sys.exit("compare lost runs")
        timed("show, among them", f"show {run}", _READING)


if __name__ == "__main__":
    typer.run(main)
