"""Planning a run that adds the classes of new data to a finished run, as one more task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from cilx.cache.keys import compute_digest
from cilx.config.extension import build_extension_config, build_extension_dataset
from cilx.config.run_config import ModelConfig, TrackingConfig
from cilx.data.dataset import DatasetStatistics
from cilx.data.extension import Exemplars, build_extension_data, select_class
from cilx.data.packing import PackedDataset, open_packed
from cilx.data.unlabelled import count_shared_images
from cilx.engine.checkpoint import Checkpoint
from cilx.engine.factory import build_method
from cilx.engine.method import Method
from cilx.engine.runtime import pin_hardware
from cilx.engine.task_layout import TaskLayout
from cilx.errors import UserError, format_truncated_list
from cilx.inference.predictor import load_checked_config
from cilx.results.record import Record
from cilx.results.stored_run import StoredRun
from cilx.runner.old_tests import find_old_test_images
from cilx.runner.plan import RunPlan, check_layout, get_input_settings
from cilx.specs import Settings
from cilx.tracking.store import Store

_LABEL_SEPARATOR = "; extended to task "


@dataclass(frozen=True, kw_only=True)
class ExtensionPlan(RunPlan):
    parent: StoredRun
    data_digest: str
    """Of the parent's data and the new data. Unlike `packed.digest`, it is the same for parents of any seed."""

    @cached_property
    def settings(self) -> Settings:
        return super().settings | {"parent_run_id": self.parent.run_id, "data_digest": self.data_digest}


def plan_extension(
    store: Store,
    parent: StoredRun,
    data_path: Path,
    tracking: TrackingConfig,
    *,
    old_data: Sequence[Path] = (),
    new_only: bool = False,
    overrides: Settings | None = None,
    device: str = "auto",
    allow_code_changes: bool = False,
) -> ExtensionPlan:
    """Raises `UserError`, before any training, if `parent` cannot learn the classes at `data_path`."""
    with store.download_checkpoint(parent) as file:
        checkpoint = Checkpoint.load(file)
    settings, record = checkpoint.metadata["settings"], Record.model_validate(checkpoint.metadata["record"])
    model_config = pin_hardware(load_checked_config(checkpoint, device, allow_code_changes))
    model, info = build_method(model_config), model_config.data_info
    exemplars = _get_exemplars(parent, checkpoint, model, model_config)

    dataset = build_extension_dataset(model_config, settings, data_path, overrides or {})
    data_name, dataset.info = dataset.info.name, info
    new_data = open_packed(dataset, None).split_validation(dataset.spec.holdout)
    labels = _select_new_classes(new_data, record.class_names, new_only)
    train, test = (
        {name: select_class(split, label) for name, label in labels.items()}
        for split in (new_data.train, new_data.test)
    )
    tasks = [*record.tasks, list(labels)]
    config = build_extension_config(model_config, settings, dataset, tasks, overrides or {}, tracking)

    counts = [len(images.order) for images in train.values()]
    # The old classes' counts are not stored, and have passed these checks already.
    layout = TaskLayout(list(map(len, tasks)), [max(*counts, 100)] * len(record.total) + counts)
    layout = replace(layout, count_shared_images=partial(count_shared_images, new_data))
    check_layout(config, layout, model)

    old_test = find_old_test_images(store, parent, record, info, new_data, old_data)
    new_digests = [images.hash_class(labels[name]) for part in (train, test) for name, images in part.items()]
    packed = build_extension_data(
        tasks, exemplars, train, old_test | test, compute_digest([parent.run_id, new_digests])
    )
    # A record from before digests were stored has none.
    old_digests = record.test_digests or [
        images.hash_class(images.labels[0]) if (images := old_test.get(name)) else "" for name in record.class_names
    ]
    appended = {
        "tasks": tasks,
        "total": record.total + [len(images.order) for images in test.values()],
        "test_digests": old_digests + new_digests[len(labels) :],
    }
    stale = {"reference_correct", "similarity", "confusion", "costs"}
    metadata = checkpoint.metadata | {"record": record.model_dump(exclude=stale) | appended}
    return ExtensionPlan(
        config,
        replace(packed, generated_test_files=new_data.generated_test_files),
        DatasetStatistics(len(packed.class_names), sum(counts), len(packed.test.labels)),
        f"{parent.data_label.partition(_LABEL_SEPARATOR)[0]}{_LABEL_SEPARATOR}{len(record.tasks)} with {data_name}",
        [*new_data.notes, *_describe_unscored_tasks(tasks, packed)],
        layout,
        tasks,
        model.frozen,
        get_input_settings(model),
        initial_checkpoint=replace(checkpoint, metadata=metadata, exemplars={}),
        parent=parent,
        data_digest=compute_digest([parent.settings["data_digest"], new_digests]),
    )


def _get_exemplars(parent: StoredRun, checkpoint: Checkpoint, model: Method, config: ModelConfig) -> Exemplars:
    if model.oracle or any(addon.oracle for addon in model.attached_addons):
        raise UserError(
            f"'{parent.method}' trains on the images of all tasks, so it cannot be extended. Start from a run of "
            "another method."
        )
    if checkpoint.exemplars:
        return Exemplars(checkpoint.exemplars["indices"].numpy(), checkpoint.exemplars["pixels"].numpy())
    if config.memory.enabled:
        raise UserError(
            f"The checkpoint of {parent.name} has no exemplar pixels, because cilx 0.3 or earlier wrote it. "
            "Repeat that run with this version."
        )
    return Exemplars(np.empty(0, np.int64), np.empty(0, np.uint8))


def _select_new_classes(data: PackedDataset, old_names: list[str], new_only: bool) -> dict[str, int]:
    """The labels in `data` of the classes to learn. Names that differ only in letter case are the same class."""
    old_keys, trained_labels = {name.casefold() for name in old_names}, set(data.train.labels.tolist())
    labels = {name: label for label, name in enumerate(data.class_names) if name.casefold() not in old_keys}
    known = [name for label, name in enumerate(data.class_names) if name not in labels and label in trained_labels]
    if not labels:
        raise UserError(
            f"The model already has every class of DATA: {format_truncated_list(data.class_names)}. "
            "extend adds classes, not images of existing ones."
        )
    if known and not new_only:
        raise UserError(
            f"The model already has the classes {format_truncated_list(known)}. Remove them from DATA, or pass "
            "--new-only to ignore their training images."
        )
    if empty := [name for name, label in labels.items() if label not in trained_labels]:
        raise UserError(f"DATA has no training images of {format_truncated_list(empty)}. Add some, or remove these.")
    return labels


def _describe_unscored_tasks(tasks: list[list[str]], packed: PackedDataset) -> list[str]:
    scored_names = {packed.class_names[label] for label in np.unique(packed.test.labels)}
    notes = []
    if old_indices := [index for index, task in enumerate(tasks[:-1]) if task[0] not in scored_names]:
        notes.append(
            f"Not scored, because their test images were not found: tasks {format_truncated_list(old_indices)}. "
            "If they have moved, pass --old-data."
        )
    if tasks[-1][0] not in scored_names:
        notes.append("The new task is not scored, because some of its classes have no test images.")
    return notes
