from collections.abc import Iterator
from typing import Literal

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.data.images import Images
from cilx.data.tasks import Task
from cilx.engine.stages import Compute, Stage
from cilx.nn.network import Batch, Terms
from cilx.nn.objectives import Objective, SigmoidObjective
from cilx.nn.prototypes import Prototypes, compute_class_means

from .lwf import Lwf


@catalog.method("icarl")
class Icarl(Lwf):
    """iCaRL (Rebuffi et al., 2017): replay and distillation, classified by the nearest mean of exemplars."""

    class Spec(Lwf.Spec):
        loss: Literal["softmax", "sigmoid", "mixed"] = Field(
            "softmax",
            description="softmax: as LwF; sigmoid: the original binary loss; mixed: cross-entropy plus sigmoid targets",
        )

    spec: Spec
    exemplars = "required"

    def objective(self) -> Objective:
        return SigmoidObjective() if self.spec.loss == "sigmoid" else Objective()

    def build(self) -> None:
        self.prototypes = Prototypes(self.backbone.feature_dim)

    def plan(self, task: Task) -> Iterator[Stage]:
        yield from super().plan(task)
        yield Compute("prototypes", lambda: self._update_prototypes(self.memory.images(task)))

    def loss(self, batch: Batch) -> Terms:
        if self.spec.loss == "softmax":
            return super().loss(batch)
        if self.spec.loss == "sigmoid":
            return SigmoidObjective().loss(batch, batch.teacher.logits)
        old = self.task.old_class_count
        mean = F.binary_cross_entropy_with_logits(batch.logits[:, :old], batch.teacher.logits.sigmoid())
        return {"ce": F.cross_entropy(batch.logits, batch.labels), "distillation": self.spec.weight * old * mean}

    def classify(self, features: Tensor) -> Tensor:
        return self.prototypes.scores(features)

    def _update_prototypes(self, exemplars: Images) -> None:
        """Every class's mean moves with the backbone, so all are computed again."""
        self.prototypes.means = F.normalize(
            compute_class_means(F.normalize(exemplars.map(self.embed)), exemplars.labels)
        )
