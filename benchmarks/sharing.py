"""Six real runs on one cached base model, against six cold ones; and what tracking costs the first."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import typer
from common import use_empty_cache

from cilx import api
from cilx.allocator import retain_freed_memory
from cilx.engine.scratch import ScratchModel
from cilx.engine.trainer import Trainer
from cilx.runner.run_writer import MlflowRunWriter


class Meter:
    """Adds up the seconds spent in a function."""

    def __init__(self, owner: Any, name: str) -> None:
        self.seconds = 0.0
        patch.object(owner, name, self._wrapped(getattr(owner, name))).start()

    def _wrapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def measured(*arguments: Any, **options: Any) -> Any:
            start_time = time.perf_counter()
            result = function(*arguments, **options)
            self.seconds += time.perf_counter() - start_time
            return result

        return measured


def main(data: Path | None = None, device: str = "auto") -> None:
    """CIFAR-100 under the slim recipe, base 50. A cold run is taken as a warm one plus the base model's training."""
    data = data and data.absolute()
    retain_freed_memory()
    with use_empty_cache():
        base, executing = Meter(ScratchModel, "_train"), Meter(api, "execute_run")
        training = Meter(Trainer, "run")
        writers = [Meter(MlflowRunWriter, name) for name in ("log", "save")]
        seconds = []
        for method in ("feat-star", "fetril"):
            for steps in (10, 5, 25):
                start_time = time.perf_counter()
                options: dict[str, Any] = {"recipe": "slim", "base": 50, "data": data, "device": device}
                run = api.run(method, "cifar100", steps=steps, **options, reference=False, quiet=True)
                seconds.append(time.perf_counter() - start_time)
                average = run.metrics["avg_incremental_accuracy"]
                print(f"{method}, {steps} steps: {seconds[-1]:.0f} s, average accuracy {average:.2f}", flush=True)
                if len(seconds) == 1:
                    tracking = executing.seconds - training.seconds + sum(writer.seconds for writer in writers)
                    print(f"  base model {base.seconds:.0f} s; tracking and checkpoints {tracking / seconds[0]:.1%}")
    print(f"All six: {sum(seconds):.0f} s, {sum(seconds) / (sum(seconds) + 5 * base.seconds):.2f} of six cold runs")


if __name__ == "__main__":
    typer.run(main)
