import hashlib
import math
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.images import to_float
from cilx.data.tasks import Task
from cilx.data.unlabelled import read_unlabelled
from cilx.engine.method import Method
from cilx.engine.stages import Fit, Stage
from cilx.engine.task_layout import TaskLayout
from cilx.errors import UserError
from cilx.nn.losses import local_cross_entropy, softmax_distillation
from cilx.nn.network import Batch, Terms
from cilx.specs import ComponentSpec, DataInfo, Settings

from ...recipes import make_augmentation_settings, make_schedule_settings

_TILES_PER_SIDE = 4


class SideHeads(nn.Module):
    def __init__(self, feature_dim: int, classes: int, count: int) -> None:
        super().__init__()
        self.count = count
        self.linear = nn.Linear(feature_dim, count * classes)

    def forward(self, features: Tensor) -> Tensor:
        """[heads, B, classes]"""
        return self.linear(features).unflatten(1, (self.count, -1)).transpose(0, 1)


def compute_discrepancy(logits: Tensor) -> Tensor:
    """From [heads, B, classes]: the mean absolute difference of the softmaxes, summed over pairs of heads."""
    probabilities = logits.softmax(dim=2)
    return (probabilities[:, None] - probabilities).abs().mean((2, 3)).sum() / 2


def make_mosaics(images: Tensor) -> Tensor:
    """Images of no class: each tile is taken from a random image of the batch, which is first shifted and turned."""
    count, channels, size, _ = images.shape
    tile = torch.arange(size, device=images.device) * _TILES_PER_SIDE // size
    donors = torch.randint(count, (count, _TILES_PER_SIDE, _TILES_PER_SIDE), device=images.device)
    sources = images.roll((size // 3, size // 2), (2, 3)).transpose(2, 3)
    return sources.gather(0, donors[:, tile][:, :, tile][:, None].expand(-1, channels, -1, -1))


@catalog.method("muc")
class Muc(Method):
    """MUC-LwF (Liu et al., 2020): distil through side heads trained to disagree on unlabelled images."""

    class Spec(ComponentSpec):
        side_heads: int = Field(3, ge=1, le=32, description="Side heads per task")
        side_share: float = Field(0.4, ge=0, le=10, description="Their epochs, as a share of a later task's")
        temperature: float = Field(2, gt=0, description="Temperature of the distillation")
        unlabelled: str | None = Field(
            None, description="A directory of images or a data set's name; by default mosaics of the task's own images"
        )

    spec: Spec
    # Training images share a tensor with side images, which have the data's size.
    recipe_settings: ClassVar[dict[str, Settings]] = {"pretrained": {"recipe.augment.crop_size": 0}}
    distils = True

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        return make_augmentation_settings(info) | make_schedule_settings(
            "base", "later", epochs=200, drops=(120, 160, 180), lr=0.1
        )

    def build(self) -> None:
        self.sides: SideHeads | None = None
        self.previous_sides: SideHeads | None = None

    @cached_property
    def unlabelled(self) -> Tensor | None:
        """Read on first use, so that a trained model loads without them."""
        source, backbone = self.spec.unlabelled, self.backbone
        return read_unlabelled(source, backbone.info).to(backbone.mean.device) if source else None

    def check(self, layout: TaskLayout) -> None:
        if self.unlabelled is not None and (shared := layout.count_shared_images(self.unlabelled)):
            raise UserError(
                f"{shared} images of method.unlabelled are in the run's own data set, and would show it old and "
                "future classes. Name another source."
            )

    def hash_external_inputs(self) -> Settings:
        if self.unlabelled is None:
            return {}
        return {"method.unlabelled_digest": hashlib.sha256(self.unlabelled.cpu().numpy().tobytes()).hexdigest()[:20]}

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.previous_sides = self.sides
        self.sides = SideHeads(self.backbone.feature_dim, task.new_class_count, self.spec.side_heads)

    def plan(self, task: Task) -> Iterator[Stage]:
        assert self.sides
        yield self.make_training_stage(task)
        shorter = self.recipe.later.model_copy(update={"epochs": self._side_epochs})
        yield Fit("sides", task.data, shorter, self._side_loss, [self.sides], expand=self._add_unlabelled_images)

    def loss(self, batch: Batch) -> Terms:
        assert self.previous_sides
        share, temperature = self.task.index / (self.task.index + 1), self.spec.temperature
        sides, teacher_sides = (self.previous_sides(f).flatten(0, 1) for f in (batch.features, batch.teacher.features))
        return {
            "ce": (1 - share) * local_cross_entropy(batch.logits, batch.labels, self.task.old_class_count),
            "distillation": share * softmax_distillation(batch.logits, batch.teacher.logits, temperature),
            "side_distillation": share * softmax_distillation(sides, teacher_sides, temperature),
        }

    @property
    def _side_epochs(self) -> int:
        return math.ceil(self.spec.side_share * self.recipe.later.epochs)

    def _add_unlabelled_images(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The second stream: as many unlabelled images again."""
        if self.unlabelled is None:
            return torch.cat([images, make_mosaics(images)]), labels
        drawn = torch.randint(len(self.unlabelled), labels.shape, device=labels.device)
        return torch.cat([images, to_float(self.unlabelled[drawn])]), labels

    def _side_loss(self, batch: Batch) -> Terms:
        assert self.sides
        labelled, unlabelled = self.sides(batch.features).chunk(2, dim=1)
        labels = (batch.labels - self.task.old_class_count).repeat(self.sides.count)
        return {
            "ce": self.sides.count * F.cross_entropy(labelled.flatten(0, 1), labels),
            "discrepancy": -compute_discrepancy(unlabelled),
        }
