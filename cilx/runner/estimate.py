"""Estimating a run's duration from the stages that its method plans, and from timed backbone passes.

Work is counted in training passes: one image through the backbone, forward and backward.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from cilx.data.images import get_inference_batch_size
from cilx.data.packing import PackedDataset, Split
from cilx.data.tasks import TaskStream
from cilx.engine.callback import ProgressCallback
from cilx.engine.method import Method
from cilx.engine.stages import Features, Fit, Scratch, make_shuffled_batches
from cilx.engine.trainer import RunWriter, Trainer
from cilx.nn.backbone import Backbone
from cilx.runner.plan import RunPlan

_FORWARD_WORK = 1 / 3


@dataclass(frozen=True)
class WorkEstimate:
    task_work: list[float]
    """Of each task, and last of the reference model if the run has one."""
    epoch_work: dict[tuple[int, str], float]
    """Of one epoch, by task index and stage name. Task 1 stands for every later task."""
    rate: float
    """Training passes per second."""

    @property
    def seconds(self) -> float:
        return sum(self.task_work) / self.rate


def estimate_work(plan: RunPlan) -> WorkEstimate:
    config, layout = plan.config, plan.layout
    stream = _build_blank_stream(plan)
    trainer = Trainer(config, stream, "", RunWriter(), ProgressCallback())
    rate = measure_rate(trainer.model.backbone)
    exemplar_counts = [count and count * config.memory.get_quota(count) for count in [0, *accumulate(layout.sizes)]]
    image_counts = [count + exemplar_counts[index] for index, count in enumerate(layout.task_image_counts)]
    totals, epoch_work, growth = [], {}, 0.0
    for index, schedule in enumerate([config.recipe.base, config.recipe.later][: len(image_counts)]):
        totals.append(float(image_counts[index] * schedule.epochs))
        # No stage runs here, so a plan that reads a stage's result can fail. The generic total then stands.
        with suppress(Exception, SystemExit):
            total, trained_image_count = image_counts[index] * _FORWARD_WORK, 0
            if index:
                old = stream.get_task(0).data
                trainer.model.memory.store(old[old.compute_rank_in_class() < config.memory.get_quota(layout.sizes[0])])
            for stage in trainer.list_stages(index):
                if isinstance(stage, Scratch):
                    epoch_work[index, stage.name] = float(len(stage.data) * stage.objective.views_per_image)
                    total += epoch_work[index, stage.name] * config.recipe.base.epochs
                elif isinstance(stage, Fit):
                    epoch_work[index, stage.name] = _estimate_epoch(trainer.model, stage)
                    total += epoch_work[index, stage.name] * stage.schedule.epochs
                    trained_image_count += len(stage.data) * stage.schedule.epochs
                else:
                    total += stage.forward_count * _FORWARD_WORK
            totals[index] = total
            if index and len(image_counts) > 2:
                # A network that expands makes more frozen passes in every task.
                backbone_count = _count_other_backbones(trainer.model)
                trainer.list_stages(2)
                growth = (_count_other_backbones(trainer.model) - backbone_count) * trained_image_count * _FORWARD_WORK
    task_work = totals[:1]
    task_work += [(totals[1] + step * growth) * count / image_counts[1] for step, count in enumerate(image_counts[1:])]
    # A frozen backbone embeds each test image once; any other does so after every task.
    scored_class_counts = layout.sizes if plan.has_frozen_backbone else accumulate(layout.sizes)
    class_work = _FORWARD_WORK * plan.statistics.test / sum(layout.sizes)
    task_work = [work + count * class_work for work, count in zip(task_work, scored_class_counts, strict=True)]
    if config.needs_reference:
        epoch_work[1, "reference"] = float(sum(layout.train_counts))
        task_work.append(epoch_work[1, "reference"] * config.recipe.base.epochs)
    return WorkEstimate(task_work, epoch_work, rate)


def measure_rate(backbone: Backbone) -> float:
    """Training passes per second, from the fastest of three batches."""
    device, size = backbone.mean.device, backbone.info.image_size
    batch_size = get_inference_batch_size(device, size) // (2 if device.type == "cpu" else 1)
    images = torch.rand(batch_size, 3, size, size, device=device)
    backbone.requires_grad_(True)
    seconds = []
    for _ in range(3):
        start_time = time.perf_counter()
        total = backbone(images).features.sum()
        total.backward()
        total.item()
        seconds.append(time.perf_counter() - start_time)
    return batch_size / min(seconds)


@torch.no_grad()
def _estimate_epoch(model: Method, stage: Fit) -> float:
    data, batch_size = stage.data, stage.schedule.batch_size
    if isinstance(data, Features):
        return data.forward_count * _FORWARD_WORK
    has_own_sampler = stage.sampler is not make_shuffled_batches
    image_count = len(data)
    if has_own_sampler:
        image_count = sum(max(len(batch), batch_size) for batch in stage.sampler(data.labels, batch_size))
    views_per_image = 1.0
    if stage.expand and len(data) > 1:
        images = torch.zeros(2, 3, data.image_size, data.image_size, device=data.device)
        views_per_image = len(stage.expand(images, data.labels[:2].to(data.device))[0]) / 2
    has_backward = stage.is_main or has_own_sampler or model.backbone in stage.trainable
    frozen_work = _FORWARD_WORK * _count_other_backbones(model) * (stage.is_main or not has_own_sampler)
    return image_count * views_per_image * ((1 if has_backward else _FORWARD_WORK) + frozen_work)


def _count_other_backbones(model: Method) -> float:
    """Teachers and frozen branches, in units of the parameter count of `model.backbone`."""
    backbones = [module for module in model.modules() if isinstance(module, Backbone)]
    sizes = {backbone: sum(parameter.numel() for parameter in backbone.parameters()) for backbone in backbones}
    return sum(sizes.values()) / sizes[model.backbone] - 1


def _build_blank_stream(plan: RunPlan) -> TaskStream:
    """The run's tasks and image counts over one black image, so that a dry run needs no packed data."""
    info, counts = plan.config.data_info, plan.layout.train_counts
    pixels, labels = (
        np.zeros((1, info.stored_size, info.stored_size, 3), np.uint8),
        np.arange(len(counts)).repeat(counts),
    )
    split = Split(pixels, np.zeros_like(labels), labels)
    packed = PackedDataset(list(map(str, range(len(counts)))), split, split, "")
    return TaskStream(packed, plan.layout.task_labels, plan.runtime.device, info.image_size)
