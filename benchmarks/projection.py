"""The full time of RAD on TinyImageNet (base 50, 25 steps, no reference), projected from a run of few epochs."""

import time

import typer
from common import make_random_dataset, time_epochs, use_empty_cache

from cilx.config.resolve import build_run_config
from cilx.config.run_config import HardwareConfig
from cilx.engine.runtime import Runtime


def main(device: str = "auto", per_class: int = 500, compile: bool = False) -> None:
    """On random training images of the real number and size. It leaves out packing, tracking and most scoring."""
    hardware = HardwareConfig(device=device, compile=compile)
    runtime, split = Runtime.select(hardware), {"protocol.base": 50, "protocol.steps": 25}
    full = build_run_config("rad", "tinyimagenet", overrides=split, hardware=hardware).recipe
    # One later task in five, since they are alike.
    short = {"protocol.base": 50, "protocol.steps": 5, "recipe.base.epochs": 2, "recipe.later.epochs": 2}
    config, data = (
        build_run_config("rad", "tinyimagenet", overrides=short, hardware=hardware),
        make_random_dataset(80, per_class, 64),
    )
    with use_empty_cache():
        start_time = time.perf_counter()
        epochs = time_epochs(config, data)
        timed = time.perf_counter() - start_time
    base, *later = (seconds[-1] for seconds in epochs.values())
    outside_epochs = timed - sum(map(sum, epochs.values()))
    total = base * full.base.epochs + 5 * sum(later) * full.later.epochs + 5 * outside_epochs
    print(f"{runtime.device_name}: a base epoch takes {base:.2f} s, and a later one {sum(later) / 5:.2f} s")
    print(f"Projected for the whole run: {total / 60:.1f} min")


if __name__ == "__main__":
    typer.run(main)
