"""Every method's training step against the bare backbone passes that it makes."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Annotated

import torch
import typer
from common import activate_hardware, make_random_dataset, use_empty_cache
from torch import Tensor, nn

from cilx import catalog
from cilx.config.resolve import build_run_config
from cilx.config.run_config import HardwareConfig
from cilx.engine.callback import ProgressCallback
from cilx.engine.capture import CapturedStep, Step
from cilx.engine.factory import build_task_stream
from cilx.engine.fitter import Fitter
from cilx.engine.runtime import Runtime
from cilx.engine.stages import Features, Fit
from cilx.engine.trainer import RunWriter, Trainer
from cilx.nn.backbone import Backbone, BackboneOutput
from cilx.results.names import split_method_name


class MeasurementDone(Exception):
    """Carries the seconds of a step and of its bare passes out of the trainer."""


def record_backbone_passes(step: Callable[[], object]) -> Step:
    """What `step` asks of backbones, forward and backward, with no head, loss or optimiser."""
    calls: list[tuple[Backbone, Tensor, bool]] = []

    def note(module: nn.Module, inputs: tuple[Tensor], output: BackboneOutput) -> None:
        if isinstance(module, Backbone):
            images = inputs[0].detach().clone().requires_grad_(inputs[0].requires_grad)
            calls.append((module, images, output.features.requires_grad))

    with nn.modules.module.register_module_forward_hook(note):
        step()

    def bare(*inputs: Tensor) -> Tensor:
        for backbone, images, backward in calls:
            with torch.set_grad_enabled(backward):
                total = backbone(images).features.square().mean()
            if backward:
                torch.autograd.grad(total, [part for part in (images, *backbone.parameters()) if part.requires_grad])
        return total.detach()

    return bare


class StepTimer(Trainer):
    """Trains nothing, and stops at the main stage of the first later task."""

    rounds: int

    def _fit(self, stage: Fit) -> None:
        if stage.name != "later" or isinstance(stage.data, Features):
            return
        runtime = self._runtime
        fitter = Fitter(self.model, stage, self._config.recipe.augment, runtime)
        batches = stage.sampler(stage.data.labels, stage.schedule.batch_size)
        step, batch = fitter._step, next(fitter._iterate_batches([max(batches, key=len)]))
        sides: list[Step] = [step, record_backbone_passes(partial(step, *batch))]
        sides = [partial(CapturedStep(), side) for side in sides] if runtime.capture else sides
        warm_up, repeats = (3, 20) if runtime.device.type == "cuda" else (1, 1)

        def seconds(side: Step) -> float:
            start_time = time.perf_counter()
            for _ in range(repeats):
                result = side(*batch)
            result.sum().item()
            return (time.perf_counter() - start_time) / repeats

        timed = [list(map(seconds, sides)) for _ in range(warm_up + self.rounds)][warm_up:]
        raise MeasurementDone(median(whole for whole, _ in timed), median(whole / bare for whole, bare in timed))


def main(
    methods: Annotated[list[str] | None, typer.Argument()] = None,
    device: str = "auto",
    backbone: str = "resnet18",
    batch_size: int = 64,
    rounds: int = 3,
) -> None:
    hardware = HardwareConfig(device=device)
    runtime = Runtime.select(hardware)
    activate_hardware(hardware)
    data = make_random_dataset(20, batch_size // 8)
    settings = {"backbone.name": backbone, "protocol.base": 10, "protocol.steps": 1, "recipe.base.epochs": 0}
    settings |= {"recipe.later.batch_size": batch_size, "recipe.later.lr": 1e-5}
    learners = [
        name
        for name, method in catalog.method.list_components().items()
        if not (method.frozen or method.oracle or method.default_recipe == "pretrained")
    ]
    print(f"{runtime.device_name}, {backbone}, {runtime.precision}, batch {batch_size}, median of {rounds} pairs")
    with use_empty_cache():
        for learner in methods or [*learners, "lucir+clad"]:
            method, *addons = split_method_name(learner)
            config = build_run_config(method, "cifar100", addons=addons, overrides=settings, hardware=hardware)
            timer = StepTimer(config, build_task_stream(config, data), data.digest, RunWriter(), ProgressCallback())
            timer.rounds = rounds
            try:
                timer.run()
            except MeasurementDone as timed:
                print(f"{learner:12}{1000 * timed.args[0]:9.1f} ms {timed.args[1]:6.2f}x its bare passes", flush=True)


if __name__ == "__main__":
    typer.run(main)
