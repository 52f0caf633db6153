"""What EFC++, AdaGauss, LDC and ADC share. Each trains its backbone in every task, then moves old class statistics."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from cilx.data.augment import iterate_augmented_batches
from cilx.data.images import get_inference_batch_size, to_float
from cilx.data.tasks import Task
from cilx.engine.method import Method
from cilx.engine.stages import Features, Fit
from cilx.nn.heads import ClassWeights
from cilx.nn.prototypes import Prototypes
from cilx.specs import Augmentation, ComponentSpec, Schedule

ROTATION = "Train the first task on four rotations with labels of their own"


def make_full_batches(labels: Tensor, batch_size: int) -> list[Tensor]:
    """Every row, in batches of one size without duplicates: the last batch overlaps the one before it."""
    order = torch.randperm(len(labels))
    return [order[:end][-batch_size:] for end in range(batch_size, len(labels) + batch_size, batch_size)]


def sample_gaussian(mean: Tensor, factor: Tensor, count: int) -> Tensor:
    """[count, D] samples with covariance `factor` times its transpose."""
    return mean + torch.randn(count, len(mean), device=mean.device) @ factor.T


def discard_parameters(*modules: nn.Module) -> None:
    """Empty the parameters of modules that serve one task only, so that later checkpoints omit their values."""
    for module in modules:
        for parameter in module.parameters():
            parameter.data = parameter.new_empty(0)


def _match_discarded_parameters(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A replayed `grow` has recreated the parameters that were discarded before `state` was saved."""
    for name, parameter in module.named_parameters():
        if (stored := state.get(prefix + name)) is not None and stored.shape == (0,):
            parameter.data = parameter.new_empty(0)


class ColdStartMethod(Method):
    class Spec(ComponentSpec):
        rotation: bool = Field(False, description=ROTATION)
        augment: bool = Field(True, description="Augment the images of the stages that follow the backbone's training")

    spec: Spec
    prototypes: Prototypes
    distils = True

    def build(self) -> None:
        self.register_load_state_dict_pre_hook(_match_discarded_parameters)

    def grow(self, task: Task) -> None:
        if task.index == 1:
            self.drop_rotation_outputs()
        super().grow(task)

    def drop_rotation_outputs(self) -> None:
        head = self.head
        head.outputs_per_class = 1
        head.old, head.new = (
            ClassWeights(part.weight[:, :1].clone(), part.bias[:, :1].clone()) for part in (head.old, head.new)
        )

    def embed_with_teacher(self, images: Tensor) -> Tensor:
        assert self.teacher is not None
        return self.teacher.embed(images)

    def embed_pairs(self, images: Tensor) -> Tensor:
        """[B, 2, D]: the old and the new features of the same view."""
        return torch.stack([self.embed_with_teacher(images), self.embed(images)], dim=1)

    def iterate_views(self) -> Iterator[Tensor]:
        """Yield one view of each of the task's images, in order, as batches of [B, H, W, 3] uint8 pixels."""
        data, augmentation = self.task.data, self.recipe.augment if self.spec.augment else Augmentation()
        batch_size = get_inference_batch_size(data.device, max(data.image_size, augmentation.crop_size))
        batches = list(torch.arange(len(data)).split(batch_size))
        return (pixels for pixels, _ in iterate_augmented_batches(data, batches, augmentation))

    def map_views(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([function(to_float(pixels)) for pixels in self.iterate_views()])

    def make_feature_stage(
        self,
        name: str,
        data: Features,
        schedule: Schedule,
        embed: Callable[[Tensor], Tensor],
        draw: Callable[[], Tensor] | None = None,
        **options: Any,
    ) -> Fit:
        """A `Fit` on frozen backbones. Each epoch fills `data.values` with `embed` of the task's images, then `draw()`.

        The values depend only on the model and the epoch's seed, so no checkpoint stores them. Where the task is too
        small for `schedule.min_steps`, an epoch has several passes over them.
        """
        image_count, is_embedded = len(self.task.data), False

        @torch.no_grad()
        def start_epoch(labels: Tensor, batch_size: int) -> list[Tensor]:
            nonlocal is_embedded
            if self.spec.augment or not is_embedded:
                data.values[:image_count] = self.map_views(embed)
                is_embedded = True
            if draw:
                data.values[image_count:] = draw()
            pass_count = math.ceil(schedule.count_epochs(len(labels)) / schedule.epochs)
            return [batch for _ in range(pass_count) for batch in make_full_batches(labels, batch_size)]

        return Fit(name, data, schedule, sampler=start_epoch, **options)

    def make_pair_stage(self, name: str, schedule: Schedule, **options: Any) -> Fit:
        """A `Fit` in which `batch.features` are `embed_pairs` of the task's images."""
        means, labels = self.prototypes.means, self.task.data.labels
        data = Features(means.new_empty(len(labels), 2, means.shape[1]), labels, 2 * len(labels) * self.spec.augment)
        return self.make_feature_stage(name, data, schedule, self.embed_pairs, **options)
