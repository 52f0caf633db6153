"""How much two runs on one CPU slow each other, with and without the CLI's contention monitor."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from unittest.mock import patch

import typer
from baselines import Epoch
from common import make_random_dataset
from training import CLASSES, make_cilx_loop

from cilx.config.hardware import HardwareConfig
from cilx.openmp import start_contention_monitor

_SETTINGS: dict[str, tuple[bool, dict[str, str]]] = {
    "With the monitor": (True, {}),
    "Without it": (False, {}),
    "One thread each": (True, {"OMP_NUM_THREADS": "1"}),
}
_run_epoch: Epoch


def _initialize_loop(has_monitor: bool) -> None:
    global _run_epoch
    if has_monitor:
        start_contention_monitor()
    _run_epoch = make_cilx_loop(make_random_dataset(CLASSES, 2), 64, HardwareConfig(device="cpu"), "resnet18-slim")
    _run_epoch()


def _measure_rate(seconds: float) -> float:
    end_time, rates = time.monotonic() + seconds, []
    while time.monotonic() < end_time:
        rates.append(_run_epoch())
    return median(rates)


def main(seconds: float = 5, rounds: int = 3) -> None:
    pairs = {name: [ProcessPoolExecutor(1, get_context("spawn")) for _ in range(2)] for name in _SETTINGS}
    for name, (has_monitor, variables) in _SETTINGS.items():
        with patch.dict(os.environ, variables):
            for future in [pool.submit(_initialize_loop, has_monitor) for pool in pairs[name]]:
                future.result()
    rates: dict[tuple[str, int], list[float]] = {(name, count): [] for name in pairs for count in (1, 2)}
    # Interleaved, so that a change in the machine's load affects every setting alike.
    for name, count in [*rates] * rounds:
        futures = [pool.submit(_measure_rate, seconds) for pool in pairs[name][:count]]
        rates[name, count].append(min(future.result() for future in futures))
    for name in pairs:
        alone, paired = (median(rates[name, count]) for count in (1, 2))
        print(f"{name}: {alone:.0f} images/s alone, {alone / paired:.1f}x slower in a pair")


if __name__ == "__main__":
    typer.run(main)
