"""Every method under every recipe on real images: the accuracy on old and new classes after one later task."""

from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import product
from typing import Annotated

import torch
import typer
from common import activate_hardware, use_empty_cache

from cilx import catalog
from cilx.config.resolve import build_run_config
from cilx.config.run_config import HardwareConfig
from cilx.data.packing import PackedDataset, open_packed
from cilx.engine.callback import ProgressCallback
from cilx.engine.factory import build_task_stream
from cilx.engine.trainer import RunWriter, Trainer
from cilx.errors import DivergedError
from cilx.results.metrics import compute_accuracy_matrix
from cilx.results.names import split_method_name

_CLASS_COUNT = 8


def measure_accuracies(learner: str, recipe: str, device: str) -> str:
    torch.set_num_threads(1)
    settings = {"backbone.name": "resnet18-slim", "protocol.base": 4, "protocol.steps": 1}
    hardware = HardwareConfig(device=device)
    method, *addons = split_method_name(learner)
    config = build_run_config(method, "digits", addons=addons, recipe=recipe, overrides=settings, hardware=hardware)
    activate_hardware(hardware)
    # Scored on held-out training images, because defaults may be chosen by these figures.
    full = open_packed(config.build_dataset(), None).split_validation(0.25)
    train, test = (split.select(split.labels < _CLASS_COUNT) for split in (full.train, full.test))
    data = PackedDataset(full.class_names[:_CLASS_COUNT], train, test, "recipes")
    try:
        (base,), (old, new) = compute_accuracy_matrix(
            Trainer(config, build_task_stream(config, data), data.digest, RunWriter(), ProgressCallback()).run()
        )
    except DivergedError as error:
        return str(error)
    return f"base {base:3.0f}, then old {old:3.0f}, new {new:3.0f}"


def main(
    methods: Annotated[list[str] | None, typer.Argument()] = None,
    recipe: list[str] | None = None,
    device: str = "auto",
    jobs: int = 2,
) -> None:
    """On digits 0 to 7, four in each task, with the slim backbone and every other setting as shipped."""
    cases = list(
        product(
            methods or [*catalog.method.list_components(), "lucir+clad", "lucir+cwd"],
            recipe or catalog.recipe.list_components(),
        )
    )
    with use_empty_cache(), ProcessPoolExecutor(jobs, torch.multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(measure_accuracies, *case, device): case for case in cases}
        for future in as_completed(futures):
            print("{:12}{:6}".format(*futures[future]) + future.result(), flush=True)


if __name__ == "__main__":
    typer.run(main)
