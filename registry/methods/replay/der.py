import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.data.images import Images
from cilx.data.tasks import Task
from cilx.engine.stages import Compute, Fit, Stage
from cilx.nn.backbone import Backbone
from cilx.nn.heads import Head
from cilx.nn.network import Batch, Terms
from cilx.nn.objectives import Objective
from cilx.specs import DataInfo, Schedule, Settings

from ...recipes import BRIGHTNESS, make_augmentation_settings, make_schedule_settings
from .expansion import ExpansionMethod
from .wa import BiasFreeObjective


class WarmUpSchedule(Schedule):
    """The learning rate rises by `lr / epochs` per epoch, to `lr` in the last one."""

    def compute_learning_rate(self, progress: float) -> float:
        # The margin keeps an epoch's first step from rounding down to the previous epoch.
        return self.lr * (math.floor(progress * self.epochs + 1e-9) + 1) / self.epochs


def select_balanced_subset(data: Images, seed: int) -> Images:
    """A random subset in which every class has the smallest class's image count."""
    shuffled = data[torch.randperm(len(data), generator=torch.Generator().manual_seed(seed))]
    return shuffled[shuffled.compute_rank_in_class() < data.labels.unique(return_counts=True)[1].min()]


@dataclass(frozen=True)
class ZeroResidualObjective(BiasFreeObjective):
    """Each residual block of an untrained timm ResNet starts as the identity."""

    def build_head(self, backbone: Backbone) -> Head:
        if not backbone.is_pretrained(backbone.spec):
            for module in backbone.modules():
                if zero_last_scale := getattr(module, "zero_init_last", None):
                    zero_last_scale()
        return super().build_head(backbone)


@catalog.method("der")
class Der(ExpansionMethod):
    """Dynamically Expandable Representation (Yan et al., 2021): one more backbone per task, and a rebalanced head."""

    class Spec(ExpansionMethod.Spec):
        warmup_ratio: float = Field(0.0625, ge=0, le=1, description="Warm-up epochs per later epoch, rounded up")
        balanced_epochs: int = Field(30, ge=0, description="Epochs of head retraining on a balanced subset")
        balanced_lr: float = Field(0.1, gt=0, description="Its learning rate, which drops tenfold halfway")
        temperature: float = Field(5, gt=0, description="Its temperature; 1 on large images")
        zero_init: bool = Field(True, description="Start each residual block as the identity; off under slim")

    spec: Spec
    recipe_settings: ClassVar[dict[str, Settings]] = {"slim": {"method.zero_init": False}}

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        settings = super().defaults(info) | make_augmentation_settings(info, brightness=BRIGHTNESS)
        if info.is_large:
            settings |= {"method.temperature": 1, "method.warmup_ratio": 0.1}
            return settings | make_schedule_settings(
                "base", "later", epochs=200, drops=(60, 120, 160, 180), lr=0.1, batch_size=256
            )
        return (
            settings
            | make_schedule_settings("base", epochs=200, drops=(60, 120, 160), lr=0.1)
            | make_schedule_settings("later", epochs=160, drops=(100, 120), lr=0.1)
        )

    def objective(self) -> Objective:
        return ZeroResidualObjective() if self.spec.zero_init else BiasFreeObjective()

    def copy_branch(self) -> Backbone:
        return deepcopy(self.backbone)

    def get_branch_inputs(self, images: Tensor, maps: tuple[Tensor, ...]) -> Tensor:
        return images

    def grow(self, task: Task) -> None:
        super().grow(task)
        # Drawn here because `grow` is seeded and replayed, so that a resumed `plan` selects the same subset.
        self._subset_seed = int(torch.randint(2**31, ()))

    def plan(self, task: Task) -> Iterator[Stage]:
        if task.index:
            yield from self._plan_later_task(task)
        else:
            yield self.make_training_stage(task)
        yield from self.make_exemplar_stages(task)

    def _plan_later_task(self, task: Task) -> Iterator[Stage]:
        spec, main = self.spec, self.make_training_stage(task, [self.backbone, self.head, self.auxiliary_head])
        assert isinstance(main, Fit)
        assert isinstance(main.data, Images)
        yield Compute("reset", self.head.reset)
        if warmup_epochs := math.ceil(spec.warmup_ratio * main.schedule.epochs):
            rising = WarmUpSchedule(**main.schedule.model_dump() | {"epochs": warmup_epochs})
            yield replace(main, name="warmup", schedule=rising)
            yield Compute("reset_heads", self._reset_heads)
        yield main
        if spec.balanced_epochs:
            yield Compute("reset_balanced", self.head.reset)
            schedule = main.schedule.make_constant_schedule(
                spec.balanced_epochs, spec.balanced_lr, milestones=(0.5,), gamma=0.1
            )
            subset = select_balanced_subset(main.data, self._subset_seed)
            yield Fit("balanced", subset, schedule, self._compute_balanced_loss, [self.head])

    def _reset_heads(self) -> None:
        self.head.reset()
        self.auxiliary_head.reset()

    def _compute_balanced_loss(self, batch: Batch) -> Terms:
        return {"ce": F.cross_entropy(self.compute_logits(batch) / self.spec.temperature, batch.labels)}
