"""The training loop."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cilx.data.augment import iterate_augmented_batches
from cilx.data.images import copy_to_device, to_float
from cilx.engine.callback import ProgressCallback
from cilx.engine.capture import CapturedStep
from cilx.engine.compiler import get_compiled_forward
from cilx.engine.distributed import ProcessGroup, ShardedForward
from cilx.engine.interleave import QueueLimiter
from cilx.engine.metric_logger import find_metric_loggers, pop_metrics
from cilx.engine.optimizer import Optimizer
from cilx.engine.runtime import Runtime, seed_generators
from cilx.engine.stages import Features, Fit
from cilx.errors import DivergedError
from cilx.nn.network import Batch, Forward, Network, run_backbone, skip_backbone
from cilx.specs import Augmentation


class EpochResult(NamedTuple):
    """Means over the epoch's images."""

    losses: dict[str, float]
    metrics: dict[str, float]


class Fitter:
    """Runs one `Fit` stage, an epoch at a time."""

    def __init__(self, network: Network, stage: Fit, augmentation: Augmentation, runtime: Runtime) -> None:
        self._network = network
        self._stage = stage
        self._augmentation = augmentation
        self._runtime = runtime
        self._captured = CapturedStep() if runtime.capture else None
        self._group = ProcessGroup(runtime.device_count)
        self._forward: Forward = run_backbone
        self._term_names: list[str] = []
        self._metric_names: list[str] = []
        self._metric_loggers = find_metric_loggers(network)
        self.optimizer = Optimizer(_unfreeze_only(network, stage), stage.schedule, runtime, stage.groups)

    def run_epochs(
        self, first_epoch: int, seed_key: tuple[int | str, ...], callback: ProgressCallback
    ) -> Iterator[EpochResult]:
        stage = self._stage
        callback.on_stage_start(stage.name, stage.schedule.epochs, first_epoch)
        for epoch in range(first_epoch, stage.schedule.epochs):
            seed_generators(*seed_key, epoch)
            result = self._run_epoch(epoch, callback)
            if names := [name for name, value in result.losses.items() if not math.isfinite(value)]:
                raise DivergedError(
                    f"The loss term '{names[0]}' is not finite in epoch {epoch + 1} of stage '{stage.name}'. "
                    f"Decrease the learning rate (now {stage.schedule.lr:g}) or the term's weight."
                )
            yield result

    def _run_epoch(self, epoch: int, callback: ProgressCallback) -> EpochResult:
        data, schedule = self._stage.data, self._stage.schedule
        batches = self._stage.sampler(data.labels, schedule.batch_size)
        if self._group.size > 1:
            self._forward = ShardedForward(self._group)
        step = partial(self._captured, self._step) if self._captured else self._step
        totals, limiter = None, QueueLimiter(self._runtime.device)
        for index, (inputs, labels, indices) in enumerate(self._iterate_batches(batches)):
            progress = (epoch + index / len(batches)) / schedule.epochs
            self.optimizer.set_learning_rate(schedule.compute_learning_rate(progress))
            values = step(inputs, labels, indices)
            totals = values * len(labels) if totals is None else totals.add_(values, alpha=len(labels))
            callback.on_step_end(1 / len(batches))
            limiter.count_step()
        limiter.wait_until_idle()
        assert totals is not None, "a sampler yields at least one batch"
        means, term_count = (totals / sum(map(len, batches))).tolist(), len(self._term_names)
        losses = dict(zip(self._term_names, means[:term_count], strict=True))
        return EpochResult(losses, dict(zip(self._metric_names, means[term_count:], strict=True)))

    def _iterate_batches(self, batches: list[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each batch's pixels or features, labels and indices, on the device."""
        data, device = self._stage.data, self._runtime.device
        positions = [batch if batch.ndim == 1 else batch[:, 0] for batch in batches]
        sizes = [len(batch) for batch in batches]
        indices = copy_to_device(torch.cat(batches), device).split(sizes)
        pairs: Iterator[tuple[Tensor, Tensor]]
        if isinstance(data, Features):
            rows = copy_to_device(torch.cat(positions), device)
            labels = copy_to_device(data.labels, device)[rows]
            pairs = zip((data.values[part] for part in rows.split(sizes)), labels.split(sizes), strict=True)
        else:
            pairs = iterate_augmented_batches(data, positions, self._augmentation)
        return ((*pair, batch) for pair, batch in zip(pairs, indices, strict=True))

    def _step(self, inputs: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        stage = self._stage
        forward: Forward = skip_backbone
        if not isinstance(stage.data, Features):
            # An epoch's short last batch is not worth a compilation of its own.
            compiled = self._runtime.compile and len(labels) % stage.schedule.batch_size == 0
            inputs, forward = to_float(inputs), get_compiled_forward() if compiled else self._forward
        if stage.expand:
            inputs, labels = stage.expand(inputs, labels)
        terms = stage.loss(Batch(self._network, inputs, labels, forward, indices))
        metrics = pop_metrics(self._metric_loggers)
        self._term_names, self._metric_names = list(terms), list(metrics)
        values = torch.stack(list(terms.values()))
        with self._group.average_gradients(self._network):
            self.optimizer.backward_and_step(values.sum(), stage.clip)
        if stage.after_step:
            with torch.no_grad():
                stage.after_step()
        if not metrics:
            return values.detach()
        return torch.cat([values.detach(), *(values.new_ones(1) * value for value in metrics.values())])


def _unfreeze_only(network: Network, stage: Fit) -> list[nn.Parameter]:
    """Freeze all but what the stage trains, and return the parameters that it does train."""
    network.eval().requires_grad_(False)
    for module in network.backbone.modules():
        module.training = stage.update_norm and isinstance(module, _BatchNorm)
    for part in stage.trainable:
        part.requires_grad_(True)
        if isinstance(part, nn.Module):
            for module in part.modules():
                module.training = not (stage.freeze_norm and isinstance(module, _BatchNorm))
    return [parameter for parameter in network.parameters() if parameter.requires_grad and parameter.numel()]
