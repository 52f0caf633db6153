"""Replay methods: what CLAD adds to a step, and whether steps slow down as tasks go by."""

from statistics import median

import typer
from common import make_random_dataset, time_epochs, use_empty_cache

from cilx.config.resolve import build_run_config
from cilx.config.run_config import HardwareConfig
from cilx.engine.runtime import Runtime


def main(device: str = "auto", backbone: str = "resnet18-slim", per_class: int = 32, rounds: int = 2) -> None:
    hardware = HardwareConfig(device=device)
    runtime = Runtime.select(hardware)
    data = make_random_dataset(100, per_class)
    settings = {"backbone.name": backbone, "protocol.base": 50, "protocol.steps": 25, "memory.total": 200}
    settings |= {"recipe.base.epochs": 0, "recipe.later.epochs": 4, "recipe.later.lr": 0.001}

    def seconds_per_image(*addons: str) -> list[float]:
        """In each step, from its fastest epoch."""
        config = build_run_config("lucir", "cifar100", addons=addons, overrides=settings, hardware=hardware)
        epochs = time_epochs(config, data)
        exemplars = [old * config.memory.get_quota(old) for old in range(50, 100, 2)]
        return [min(epochs[step + 1, "later"]) / (2 * per_class + kept) for step, kept in enumerate(exemplars)]

    with use_empty_cache():
        runs = [(seconds_per_image(), seconds_per_image("clad")) for _ in range(rounds)]
    host, with_clad = ([min(step) for step in zip(*side, strict=True)] for side in zip(*runs, strict=True))
    print(f"{runtime.device_name}, {backbone}, {runtime.precision}; base 50, 25 steps, a memory of 200")
    print(f"lucir+clad against lucir, median step: {median(b / a for a, b in zip(host, with_clad, strict=True)):.3f}x")
    for name, steps in (("lucir", host), ("lucir+clad", with_clad)):
        print(
            f"{name}, time per image in steps 21-25 against steps 2-6: {median(steps[-5:]) / median(steps[1:6]):.3f}x"
        )


if __name__ == "__main__":
    typer.run(main)
