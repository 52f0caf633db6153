"""Checking a method and its add-ons together before training, on a few images and without any update."""

from dataclasses import replace

import numpy as np
import torch

from cilx.cache.keys import hash_plugin_modules
from cilx.config.run_config import RunConfig
from cilx.data.images import to_float
from cilx.data.packing import PackedDataset, Split
from cilx.engine.callback import ProgressCallback
from cilx.engine.factory import build_task_stream
from cilx.engine.stages import Features, Fit, Scratch
from cilx.engine.trainer import RunWriter, Trainer
from cilx.errors import LossConflictError
from cilx.nn.network import Batch

_IMAGES_PER_CLASS = 8


class _PreflightTrainer(Trainer):
    def run_first_tasks(self) -> None:
        for index in range(min(2, len(self._stream))):
            self._advance_to_task(index)
            self._run_stages()

    @torch.no_grad()
    def _fit(self, stage: Fit) -> None:
        if isinstance(stage.data, Features):
            return
        data = stage.data[:_IMAGES_PER_CLASS]
        images, labels = to_float(data.pixels()), data.labels.to(data.device)
        stage.loss(Batch(self.model.eval(), *(stage.expand(images, labels) if stage.expand else (images, labels))))

    def _scratch(self, stage: Scratch) -> None:
        if stage.into is self.model:
            self._fit(
                Fit(stage.name, stage.data, self._config.recipe.base, stage.loss, [], expand=stage.objective.expand)
            )


def check_addon_losses(config: RunConfig, packed: PackedDataset) -> None:
    """Raise `LossConflictError` now, not hours later in task 1. The built-in add-ons check their own hosts."""
    if not config.addons or not hash_plugin_modules(*(learner.component for learner in config.learners)):
        return
    config = config.model_copy(update={"hardware": config.hardware.model_copy(update={"deadline": None})})
    sample = _take_sample(packed.train)
    stream = build_task_stream(config, replace(packed, train=sample, test=sample))
    try:
        _PreflightTrainer(config, stream, packed.digest, RunWriter(), ProgressCallback()).run_first_tasks()
    except LossConflictError:
        raise
    except (Exception, SystemExit):
        # So few images and no training can cause errors that the run would not have. It repeats this check.
        return


def _take_sample(split: Split) -> Split:
    sample = split.select(split.compute_rank_in_class() < _IMAGES_PER_CLASS)
    return Split(sample.pixels[sample.order], np.arange(len(sample.order)), sample.labels)
