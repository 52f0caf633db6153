"""What the benchmarks share: random images, and the engine without tracking."""

import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from cilx.allocator import retain_freed_memory
from cilx.config.run_config import HardwareConfig, RunConfig
from cilx.data.packing import PackedDataset, Split
from cilx.engine.callback import ProgressCallback
from cilx.engine.factory import build_task_stream
from cilx.engine.runtime import Runtime
from cilx.engine.trainer import RunWriter, Trainer
from cilx.results.record import Record


@contextmanager
def use_empty_cache() -> Iterator[Path]:
    """A new cache and MLflow store, in a temporary directory that is also the current one."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        variables = {"CILX_CACHE": f"{directory}/cache", "MLFLOW_TRACKING_URI": f"sqlite:///{directory}/mlflow.db"}
        with patch.dict(os.environ, variables):
            yield Path(directory)


def make_random_dataset(classes: int, per_class: int, size: int = 32) -> PackedDataset:
    pixels = np.random.default_rng(0).integers(0, 256, (classes * per_class, size, size, 3), dtype=np.uint8)
    train = Split(pixels, np.arange(len(pixels)), np.arange(classes).repeat(per_class))
    test = train.select(train.order % per_class == 0)
    return PackedDataset([str(name) for name in range(classes)], train, test, f"random-{classes}-{per_class}-{size}")


class EpochTimer(ProgressCallback, RunWriter):
    """Notes the seconds of every epoch by task and stage."""

    def __init__(self) -> None:
        self.seconds: dict[tuple[int, str], list[float]] = defaultdict(list)
        self._task, self._stage, self._epochs_left, self._last = 0, "", 0, 0.0

    def on_task_start(self, index: int) -> None:
        self._task = index

    def on_stage_start(self, name: str, epoch_count: int, restored_epoch_count: int) -> None:
        self._stage, self._epochs_left, self._last = name, epoch_count, time.perf_counter()

    def log(self, record: Record) -> None:
        # The trainer logs after it has read the epoch's losses, so the device has finished.
        if self._epochs_left:
            self._epochs_left -= 1
            now = time.perf_counter()
            self.seconds[self._task, self._stage].append(now - self._last)
            self._last = now


def activate_hardware(hardware: HardwareConfig) -> Runtime:
    """Configure this process as the CLI does."""
    retain_freed_memory()
    runtime = Runtime.select(hardware)
    runtime.activate()
    return runtime


def time_epochs(config: RunConfig, data: PackedDataset) -> dict[tuple[int, str], list[float]]:
    activate_hardware(config.hardware)
    clock = EpochTimer()
    stream = build_task_stream(config, data)
    Trainer(config, stream, data.digest, clock, clock).run()
    return clock.seconds
