import math
from collections.abc import Iterator
from typing import ClassVar

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.data.images import Images
from cilx.data.tasks import Task
from cilx.engine.method import Exemplars
from cilx.engine.stages import Compute, Fit, Stage
from cilx.engine.task_layout import TaskLayout
from cilx.errors import UserError
from cilx.nn.heads import CosineHead
from cilx.nn.losses import cosine_distillation, masked_mean
from cilx.nn.network import Batch, Terms
from cilx.nn.objectives import CosineObjective, Objective
from cilx.nn.prototypes import compute_class_means
from cilx.specs import ComponentSpec, DataInfo, Settings

from .replay import Replay


def margin_ranking_loss(cosines: Tensor, labels: Tensor, old: int, margin: float, rivals: int) -> Tensor:
    """On [B, classes] cosines: old-class samples should lead their `rivals` nearest new classes by `margin`."""
    own = cosines.gather(1, labels[:, None])
    nearest = cosines[:, old:].topk(min(rivals, cosines.shape[1] - old), dim=1).values
    return masked_mean((margin - own + nearest).clamp(min=0).mean(1), labels < old)


@catalog.method("lucir")
class Lucir(Replay):
    """LUCIR (Hou et al., 2019): a cosine head, feature distillation and margin ranking."""

    class Spec(ComponentSpec):
        weight: float = Field(5, ge=0, description="Weight of the distillation, times sqrt(old / new classes)")
        margin: float = Field(0.5, ge=0, le=2, description="Margin of the ranking loss")
        rivals: int = Field(2, ge=1, description="New classes ranked against each exemplar")
        imprint: bool | None = Field(
            None, description="Start new weights at their classes' mean features; by default only without exemplars"
        )
        balanced_epochs: int = Field(0, ge=0, description="Epochs of head fine-tuning on the memory after each task")

    spec: Spec
    head: CosineHead
    exemplars: ClassVar[Exemplars] = "optional"
    distils = True

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        return super().defaults(info) | {"method.weight": 10 if info.is_large else 5}

    def objective(self) -> Objective:
        return CosineObjective()

    def check(self, layout: TaskLayout) -> None:
        if self.spec.balanced_epochs and not self.memory.spec.enabled:
            raise UserError("method.balanced_epochs needs exemplars. Pass --exemplars 1 or more.")

    def plan(self, task: Task) -> Iterator[Stage]:
        imprint = not self.memory.spec.enabled if self.spec.imprint is None else self.spec.imprint
        if task.index and imprint:
            yield Compute("imprint", lambda: self._imprint(task.data))
        yield self.make_training_stage(task, trainable=[self.backbone, self.head.new, self.head.scale])
        yield from self.make_exemplar_stages(task)
        if task.index and self.spec.balanced_epochs:
            halved = self.recipe.later.make_constant_schedule(
                self.spec.balanced_epochs, 0.01, milestones=(0.5,), gamma=0.1
            )
            yield Fit("balanced", self.memory.images(task), halved, self._head_loss, [self.head])

    def loss(self, batch: Batch) -> Terms:
        weight = self.spec.weight * math.sqrt(self.task.old_class_count / self.task.new_class_count)
        return self._head_loss(batch) | {
            "distillation": weight * cosine_distillation(batch.features, batch.teacher.features)
        }

    def _head_loss(self, batch: Batch) -> Terms:
        cosines = self.head.cosines(batch.features)
        return {
            "ce": F.cross_entropy(self.head.scale * cosines, batch.labels),
            "margin": margin_ranking_loss(
                cosines, batch.labels, self.task.old_class_count, self.spec.margin, self.spec.rivals
            ),
        }

    def _imprint(self, data: Images) -> None:
        self.head.imprint(compute_class_means(F.normalize(data.map(self.embed)), data.labels)[:, None])
