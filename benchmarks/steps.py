"""Time, memory and stored bytes per task on 1,000 classes, with 1, 50 and 500 steps. Linux only."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import typer
from commands import write_directory
from common import use_empty_cache


def measure_run(directory: Path, step_count: int, device: str) -> str:
    options = f"--recipe slim --base 500 --steps {step_count} --base-epochs 0 --set dataset.image_size=8 --json"
    command = [sys.executable, "-m", "cilx", "run", "feat-star", "images", *options.split(), "--device", device]
    start_time = time.perf_counter()
    run_id = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["run_id"]
    seconds = time.perf_counter() - start_time
    # The largest of all children so far, which is this one if step counts ascend.
    peak_megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    size = sum(file.stat().st_size for file in directory.glob(f"mlruns/*/{run_id}/**/*") if file.is_file())
    task_count = step_count + 1
    return (
        f"{step_count} steps: {seconds:.0f} s, {seconds / task_count:.2f} s and {size / task_count / 1e6:.2f} MB "
        f"per task, {peak_megabytes:.0f} MB of memory"
    )


def main(device: str = "auto") -> None:
    """`feat-star` on an untrained backbone, so that scoring, tracking and checkpoints are most of the time."""
    with use_empty_cache() as directory:
        write_directory(directory / "images", 1000, 5)
        for step_count in (1, 50, 500):
            print(measure_run(directory, step_count, device), flush=True)


if __name__ == "__main__":
    typer.run(main)
