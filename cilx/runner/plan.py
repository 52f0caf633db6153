"""`RunPlan`: a `RunConfig` with its device, data, tasks and identity, checked before any training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from cilx.cache.keys import compute_digest, hash_code
from cilx.config.run_config import RunConfig
from cilx.data.dataset import Dataset, DatasetStatistics
from cilx.data.listing import Listing, list_official_images
from cilx.data.packing import PackedDataset, open_for_dry_run, open_packed
from cilx.data.unlabelled import count_shared_images
from cilx.engine.checkpoint import Checkpoint
from cilx.engine.factory import build_method
from cilx.engine.frozen import FrozenMethod
from cilx.engine.method import Method
from cilx.engine.preflight import check_addon_losses
from cilx.engine.runtime import Runtime, pin_hardware
from cilx.engine.stages import MIN_BATCH_SIZE
from cilx.engine.task_layout import TaskLayout
from cilx.engine.trainer import Trainer
from cilx.errors import UserError
from cilx.nn.backbone import Backbone
from cilx.specs import Settings

DataOpener = Callable[[Dataset, Path | None], PackedDataset | Listing]


@dataclass(frozen=True)
class RunPlan:
    config: RunConfig
    """With the device and precision resolved."""
    packed: PackedDataset | None
    """None only in a dry run on data that is not downloaded or packed yet."""
    statistics: DatasetStatistics
    data_label: str
    data_notes: Sequence[str]
    layout: TaskLayout
    task_class_names: list[list[str]] | None
    """None if the data set is not downloaded yet."""
    has_frozen_backbone: bool
    input_settings: Settings
    """What the method reads besides its tasks' images."""
    initial_checkpoint: Checkpoint | None = None
    """Where training starts, if not before task 0."""

    @property
    def sizes(self) -> list[int]:
        return self.layout.sizes

    @property
    def runtime(self) -> Runtime:
        return Runtime.select(self.config.hardware)

    @cached_property
    def code(self) -> dict[str, str]:
        return hash_code(Trainer, *self.config.model_classes)

    @cached_property
    def settings(self) -> Settings:
        """The config's settings, and everything else that determines the result."""
        assert self.packed
        assert self.task_class_names
        return self.config.to_settings() | {
            **self.input_settings,
            "device": self.runtime.device.type,
            "task_sizes": self.sizes,
            "class_order": [name for names in self.task_class_names for name in names],
            "data_digest": self.packed.compute_normalized_digest(self.config.data_info),
            "code_digest": compute_digest(self.code),
        }

    @cached_property
    def identity(self) -> str:
        return compute_digest(self.settings)


def plan_run(config: RunConfig, dry_run: bool = False, open_data: DataOpener | None = None) -> RunPlan:
    """Raises `UserError` for a run that cannot work; before a download, if the data set's size is known."""
    config = pin_hardware(config)
    Runtime.select(config.hardware).activate()
    model, dataset = build_method(config), config.build_dataset()
    _check_input_size(model.backbone)
    for addon in model.attached_addons:
        addon.check(model)
    if not dataset.is_available_locally(config.data_path) and (official := list_official_images(dataset)):
        plan = _build_plan(config, dataset, model, official)
        if dry_run:
            return plan
    open_data = open_data or (open_for_dry_run if dry_run else open_packed)
    plan = _build_plan(config, dataset, model, open_data(dataset, config.data_path))
    if plan.packed:
        check_addon_losses(config, plan.packed)
    return plan


def _build_plan(config: RunConfig, dataset: Dataset, model: Method, data: PackedDataset | Listing) -> RunPlan:
    names, protocol = data.class_names, config.build_protocol()
    if isinstance(data, PackedDataset):
        label = _format_data_label(config, dataset, data.statistics)
        packed = data.split_validation(dataset.spec.holdout)
        counts, statistics, notes = packed.train.counts.tolist(), packed.statistics, packed.notes
    else:
        packed, counts, official = None, data.train_counts, dataset.statistics
        digest = official.digest if official else None
        statistics = DatasetStatistics(len(counts), sum(counts), data.test_count, digest, data.has_generated_split)
        label = _format_data_label(config, dataset, statistics) if names else f"{dataset.info.name} (to be downloaded)"
        notes = [f"Split: {data.split_source}.", "The counts are from a file listing; no image was decoded."]
    layout, task_class_names = TaskLayout(protocol.sizes(len(counts)), counts), None
    if names:
        tasks = protocol.split(names)
        layout = TaskLayout([len(task) for task in tasks], [counts[index] for task in tasks for index in task])
        task_class_names = [[names[index] for index in task] for task in tasks]
    layout = replace(layout, train_counts=protocol.limit_train_counts(layout.train_counts))
    statistics = replace(statistics, train=sum(layout.train_counts))
    layout = replace(layout, count_shared_images=partial(count_shared_images, packed)) if packed else layout
    check_layout(config, layout, model)
    return RunPlan(
        config, packed, statistics, label, notes, layout, task_class_names, model.frozen, get_input_settings(model)
    )


def get_input_settings(model: Method) -> Settings:
    digests = model.hash_external_inputs()
    is_oracle = model.oracle or any(addon.oracle for addon in model.attached_addons)
    return digests | {"extra_data": "all tasks" if is_oracle else "external files" if digests else "none"}


@torch.no_grad()
def _check_input_size(backbone: Backbone) -> None:
    size = backbone.info.image_size
    try:
        backbone.eval()(torch.zeros(2, 3, size, size, device=backbone.mean.device))
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"The backbone fails on images of {getattr(backbone, 'input_size', size)} pixels: {error}\n"
            "If it needs another size, use --set backbone.input_size=N."
        ) from error


def check_layout(config: RunConfig, layout: TaskLayout, model: Method) -> None:
    class_count, memory_size = sum(layout.sizes), config.memory.total
    if memory_size and memory_size < class_count:
        raise UserError(f"memory.total={memory_size} is less than one image for each of the {class_count} classes.")
    for index, count in enumerate(layout.task_image_counts):
        # A frozen method takes no gradient step after the base task.
        if count < MIN_BATCH_SIZE and not (index and isinstance(model, FrozenMethod)):
            raise UserError(f"A task requires at least {MIN_BATCH_SIZE} training images, but task {index} has {count}.")
    model.check(layout)


def _format_data_label(config: RunConfig, dataset: Dataset, statistics: DatasetStatistics) -> str:
    notes = [*dataset.describe_copy(statistics), *config.build_protocol().notes]
    if dataset.spec.holdout:
        notes.append(f"validation on {100 * dataset.spec.holdout:g}% of the training images")
    if config.backbone.component.is_pretrained(config.backbone.spec):
        notes.append("pretrained backbone")
    return f"{dataset.info.name} ({'; '.join(notes)})" if notes else dataset.info.name
