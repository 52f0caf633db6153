"""The contract of a method, checked on a tiny run. `cilx check` runs these checks, and so do cilx's own tests."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from cilx import catalog
from cilx.config.resolve import build_run_config
from cilx.config.run_config import HardwareConfig, RunConfig
from cilx.data.images import PixelStore, to_float
from cilx.data.packing import PackedDataset, open_packed
from cilx.engine.callback import ProgressCallback
from cilx.engine.checkpoint import Checkpoint
from cilx.engine.factory import build_task_stream
from cilx.engine.fitter import Fitter
from cilx.engine.trainer import RunWriter, Trainer
from cilx.errors import UserError
from cilx.inference.predictor import Predictor
from cilx.runner.plan import plan_run
from cilx.specs import Settings

TINY_SETTINGS = {
    "protocol.base": 2,
    "protocol.steps": 2,
    "recipe.base.epochs": 2,
    "recipe.later.epochs": 2,
    "recipe.base.batch_size": 16,
    "recipe.later.batch_size": 16,
    "recipe.base.lr": 0.02,
}


class MemoryWriter(RunWriter):
    """Keeps every checkpoint, and the model's state after each task."""

    def __init__(self) -> None:
        self.checkpoints: list[Checkpoint] = []
        self.finished: list[dict[str, Tensor]] = []

    def save(self, checkpoint: Checkpoint, finished_task: int | None) -> None:
        self.checkpoints.append(deepcopy(checkpoint))
        if finished_task is not None:
            self.finished.append(self.checkpoints[-1].model)


class HostReadDetector(TorchDispatchMode):
    """Lists the operations that a CUDA graph cannot hold: a value read by Python, or a value-dependent shape."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: set[str] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.index.Tensor:
            self.operations |= {
                "boolean indexing" for index in args[1] if index is not None and index.dtype == torch.bool
            }
        elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
            self.operations.add(str(function))
        return function(*args, **(kwargs or {}))


def check_method(method: str, addons: Sequence[str] = (), settings: Settings | None = None) -> dict[str, str | None]:
    """Train `method` on six digits under `slim`, and return each check's violation, or None where it passed."""
    has_memory = catalog.method.find(method)[0].exemplars != "never"
    overrides = TINY_SETTINGS | ({"memory.per_class": 3} if has_memory else {}) | (settings or {})
    hardware = HardwareConfig(device="cpu", precision="fp32", checkpoint_seconds=0)
    config = build_run_config(method, "digits", addons=addons, recipe="slim", overrides=overrides, hardware=hardware)
    data = select_subset(open_packed(config.build_dataset(), None), 6, 12, 6)
    plan_run(config, open_data=lambda dataset, data_path: data)
    return ContractChecker(config, data).run_checks()


def select_subset(packed: PackedDataset, class_count: int, train_count: int, test_count: int) -> PackedDataset:
    """The first `class_count` classes, with at most so many images of each."""
    train, test = (
        split.select((split.labels < class_count) & (split.compute_rank_in_class() < count))
        for split, count in ((packed.train, train_count), (packed.test, test_count))
    )
    digest = f"{packed.digest}-{class_count}-{train_count}-{test_count}"
    return PackedDataset(packed.class_names[:class_count], train, test, digest)


def find_differing_keys(first: dict[str, Tensor], second: dict[str, Tensor]) -> list[str]:
    return sorted(
        k for k in first | second if k not in first or k not in second or not torch.equal(first[k], second[k])
    )


class ContractChecker:
    """`config` has three tasks, and checkpoints after every epoch. All checks share one instrumented run."""

    def __init__(self, config: RunConfig, data: PackedDataset) -> None:
        self._config = config
        self._data = data
        self._stream = build_task_stream(config, data)
        self._writer = MemoryWriter()
        self._host_reads = HostReadDetector()
        self._access_violation: str | None = None

    def run_checks(self) -> dict[str, str | None]:
        checks: dict[str, Callable[[], str | None]] = {
            "saved state": self._check_saved_state,
            "exact resume": self._check_resume,
            "prediction from a checkpoint": self._check_checkpoint_predictions,
            "image access": lambda: self._access_violation,
            "graph capture": self._check_host_reads,
            "frozen networks": self._check_frozen_networks,
            "batch independence": self._check_batch_independence,
        }
        # An empty cache, so that the base task's steps are run and checked too.
        with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, CILX_CACHE=directory):
            self._checkpoint_path = Path(directory, "checkpoint.safetensors")
            _ = self._trainer
            return {name: check() for name, check in checks.items()}

    @cached_property
    def _trainer(self) -> Trainer:
        trainer = Trainer(self._config, self._stream, self._data.digest, self._writer, ProgressCallback())
        run_step = Fitter._step

        def run_checked_step(fitter: Fitter, *inputs: Tensor) -> Tensor:
            with self._host_reads:
                return run_step(fitter, *inputs)

        with patch.object(Fitter, "_step", run_checked_step), self._monitor_image_access(trainer):
            trainer.run()
        return trainer

    @contextmanager
    def _monitor_image_access(self, trainer: Trainer) -> Iterator[None]:
        model, take, run_stages = trainer.model, PixelStore.take, trainer._run_stages
        allowed: set[int] = set()

        def take_checked(store: PixelStore, groups: Sequence[Tensor]) -> Iterator[Tensor]:
            if store is not self._stream.train._store or not allowed.issuperset(torch.cat(list(groups)).tolist()):
                self._access_violation = f"Task {model.task.index} read images that are neither its own nor exemplars."
            return take(store, groups)

        def run_checked_stages() -> None:
            exemplars = [indices.cpu() for name, indices in model.state_dict().items() if name.endswith(".rows")]
            old_count = model.task.old_class_count
            if old_count and sum(map(len, exemplars)) > old_count * model.memory.spec.get_quota(old_count):
                self._access_violation = f"Task {model.task.index} starts with more exemplars than the memory allows."
            allowed.clear()
            allowed.update(torch.cat([model.task.data.indices, *exemplars]).tolist())
            with patch.object(PixelStore, "take", take_checked):
                run_stages()

        is_oracle = model.oracle or any(addon.oracle for addon in model.attached_addons)
        with patch.object(trainer, "_run_stages", run_stages if is_oracle else run_checked_stages):
            yield

    def _check_saved_state(self) -> str | None:
        try:
            self._trainer.check_saved_state()
        except UserError as error:
            return str(error)
        return None

    def _check_resume(self) -> str | None:
        """From after the base task, and from inside and after every stage of the next and the last task."""
        expected, hardware = self._trainer, self._config.hardware.model_copy(update={"checkpoint_seconds": 1e9})
        config = self._config.model_copy(update={"hardware": hardware})
        for checkpoint in self._writer.checkpoints:
            cursor, scored_count = checkpoint.metadata["cursor"], len(checkpoint.metadata["record"]["correct"])
            if cursor["epochs"] > 1 or not (cursor["task"] == 2 or scored_count == 1):
                continue
            checkpoint.save(self._checkpoint_path)
            resumed = Trainer(config, self._stream, self._data.digest, RunWriter(), ProgressCallback())
            resumed.restore(Checkpoint.load(self._checkpoint_path))
            record = resumed.run()
            differences = find_differing_keys(resumed.model.state_dict(), expected.model.state_dict())
            differences += [
                key for key in ("losses", "correct") if getattr(record, key) != getattr(expected.record, key)
            ]
            if differences:
                return f"Resumed in task {cursor['task']} after {cursor['stages']} stages, {differences[0]} differs."
        return None

    def _check_checkpoint_predictions(self) -> str | None:
        self._writer.checkpoints[-1].save(self._checkpoint_path)
        test, record = self._stream.test, self._trainer.record
        predictor = Predictor(self._checkpoint_path, self._config.hardware.device)
        predicted = predictor.predict_labels(list(np.asarray(test.pixels().cpu())))
        pairs = Counter(zip(test.labels.tolist(), map(record.class_names.index, predicted), strict=True))
        is_equal = sorted((*pair, count) for pair, count in pairs.items()) == record.confusion
        return None if is_equal else "The last checkpoint predicts other labels than the run did."

    def _check_host_reads(self) -> str | None:
        operations = ", ".join(sorted(self._host_reads.operations))
        return f"A training step reads from the device: {operations}." if operations else None

    def _check_frozen_networks(self) -> str | None:
        model, (base, previous, last) = self._trainer.model, self._writer.finished

        def select(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}

        if model.distils and find_differing_keys(select(last, "teacher.backbone."), select(previous, "backbone.")):
            return "The teacher differs from the previous task's network."
        if model.frozen and find_differing_keys(select(last, "backbone."), select(base, "backbone.")):
            return "The method declares `frozen`, but its backbone changed after the base task."
        return None

    @torch.no_grad()
    def _check_batch_independence(self) -> str | None:
        model, images = self._trainer.model.eval(), to_float(self._stream.test.pixels())
        # Images of several tasks, so that a vote over the batch would overrule some of them.
        images = images[:: max(1, len(images) // 6)]
        # Batches of equal size, because kernels round differently by size.
        alone = torch.stack([model.scores(image.expand_as(images))[0] for image in images])
        is_equal = torch.allclose(model.scores(images), alone, rtol=1e-3, atol=1e-3)
        return None if is_equal else "An image's scores depend on the other images of its batch."
