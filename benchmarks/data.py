"""The input pipeline: time to open a packed set, memory as a set grows, and its share of a training step."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import typer
from common import activate_hardware, use_empty_cache
from PIL import Image

from cilx.config.resolve import build_run_config
from cilx.config.run_config import HardwareConfig
from cilx.data.augment import iterate_augmented_batches
from cilx.data.packing import open_packed
from cilx.engine.callback import ProgressCallback
from cilx.engine.factory import build_method, build_task_stream
from cilx.engine.fitter import Fitter
from cilx.engine.runtime import Runtime
from cilx.engine.stages import Fit, make_shuffled_batches


def write_photos(directory: Path, count: int) -> Path:
    random = np.random.default_rng(0)
    for number in range(count):
        (directory / str(number % 4)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(random.integers(0, 256, (24, 32, 3), dtype=np.uint8)).resize((400, 300))
        image.save(directory / str(number % 4) / f"{number}.jpg")
    return directory


def measure_peak_megabytes(directory: Path, device: str) -> float:
    """Of a whole `cilx run`, packing included. Pages of the packed file are the system's to drop, and do not count."""
    options = f"--recipe slim --base 2 --steps 1 --base-epochs 1 --no-reference --device {device}".split()
    command = [sys.executable, "-m", "cilx", "run", "feat-star", str(directory), *options]
    peak = 0
    with subprocess.Popen(command, cwd=directory.parent, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
            time.sleep(0.02)
    if process.returncode:
        raise typer.Exit(process.returncode)
    return peak / 1024


def measure_best_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(2):
        start_time = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start_time)
    return min(seconds)


def measure_pipeline_share(dataset: str, data: Path | None, recipe: str, hardware: HardwareConfig) -> float:
    config = build_run_config(
        "finetune", dataset, recipe=recipe, overrides={"recipe.base.lr": 0.001}, hardware=hardware
    )
    runtime = Runtime.select(hardware)
    stream = build_task_stream(config, open_packed(config.build_dataset(), data))
    on_gpu = runtime.device.type == "cuda"
    images = stream.train[: None if on_gpu else 128 if config.data_info.is_large else 256 if recipe != "slim" else 2048]
    model = build_method(config)
    model.head.grow(sum(stream.sizes))
    stage = Fit("base", images, config.recipe.base, model.objective().loss, [model])
    epochs = Fitter(model, stage, config.recipe.augment, runtime).run_epochs(0, (), ProgressCallback())

    def feed() -> None:
        batches = make_shuffled_batches(images.labels, config.recipe.base.batch_size)
        int(sum(pixels[0, 0, 0, 0] for pixels, _ in iterate_augmented_batches(images, batches, config.recipe.augment)))

    return measure_best_seconds(feed) / measure_best_seconds(lambda: next(epochs))


def main(tinyimagenet: Path | None = None, device: str = "auto", images: int = 500) -> None:
    """Linux only. TinyImageNet is measured if its path is given."""
    hardware = HardwareConfig(device=device)
    runtime = Runtime.select(hardware)
    activate_hardware(hardware)
    print(runtime.device_name)
    if tinyimagenet:
        dataset = build_run_config("finetune", "tinyimagenet", hardware=hardware).build_dataset()
        print(f"Packed TinyImageNet opens in {measure_best_seconds(lambda: open_packed(dataset, tinyimagenet)):.2f} s")
        for recipe in ("slim", "rad"):
            share = measure_pipeline_share("tinyimagenet", tinyimagenet, recipe, hardware)
            print(f"Input pipeline, TinyImageNet, recipe {recipe}: {share:.1%} of training")
    with use_empty_cache() as scratch:
        directories = [write_photos(scratch / str(count), count) for count in (images, 10 * images)]
        small, large = (measure_peak_megabytes(directory, device) for directory in directories)
        print(f"Peak private memory at 224 pixels: {small:.0f} MB, and {large / small:.2f}x that with 10x the images")
        share = measure_pipeline_share(str(directories[1]), None, "clad", hardware)
        print(f"Input pipeline, 224 pixels, recipe clad: {share:.1%} of training")


if __name__ == "__main__":
    typer.run(main)
