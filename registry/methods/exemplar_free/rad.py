from collections.abc import Iterator
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.method import Method
from cilx.engine.stages import Compute, Stage
from cilx.nn.losses import local_cross_entropy
from cilx.nn.network import Batch, Terms
from cilx.nn.objectives import Objective
from cilx.nn.prototypes import Prototypes
from cilx.specs import ComponentSpec, DataInfo, Settings

from ...recipes import require_sgd


def feature_kl(features: Tensor, teacher_features: Tensor) -> Tensor:
    """Eq. 3: KL(student || teacher) between the softmaxes of [B, D] features, averaged over the batch."""
    student, teacher = F.log_softmax(features, dim=1), F.log_softmax(teacher_features, dim=1)
    return (student.exp() * (student - teacher)).sum(1).mean()


@catalog.method("rad")
class Rad(Method):
    """Rotation Augmented Distillation (Chen and Chang, 2023): rotation labels, distilled from the base model."""

    class Spec(ComponentSpec):
        alpha: float = Field(1, ge=0, description="Weight of the cross-entropy (Eq. 4)")
        beta: float = Field(1, ge=0, description="Weight of the distillation (Eq. 4)")
        rotation: bool = Field(True, description="Train on four rotations with labels of their own (Table 3)")
        distillation: bool = Field(True, description="Distil the base model's features (Table 3)")
        kl_scale: float = Field(30, gt=0, description="Factor on the batch-mean KL, before beta; not in the paper")
        relative_kl: bool = Field(True, description="Divide the KL by the variance of the base model's features")
        clip_norm: float | None = Field(5, gt=0, description="Largest norm of a later task's gradient")
        ce_over: Literal["new", "all"] = Field("new", description="The classes that the cross-entropy spans")
        freeze_norm: bool = Field(True, description="Keep BatchNorm's statistics as the base task left them")
        classifier: Literal["nme", "head"] = Field("nme", description="Nearest class mean, or the trained head")

    spec: Spec
    feature_variance: Tensor

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        return require_sgd(0.001)

    def objective(self) -> Objective:
        return Objective(rotation=self.spec.rotation)

    def build(self) -> None:
        self.prototypes = Prototypes(self.backbone.feature_dim)
        self.register_buffer("feature_variance", torch.ones(()))

    def grow(self, task: Task) -> None:
        # The teacher is always the base model, never the previous one.
        if task.index == 1 and self.spec.distillation:
            self.teacher = self.snapshot()
        super().grow(task)

    def plan(self, task: Task) -> Iterator[Stage]:
        head = self.head.new if self.spec.ce_over == "new" else self.head
        clip = partial(nn.utils.clip_grad_norm_, max_norm=self.spec.clip_norm) if self.spec.clip_norm else None
        yield self.make_training_stage(
            task, trainable=[self.backbone, head], freeze_norm=self.spec.freeze_norm, clip=clip
        )
        yield Compute("prototypes", lambda: self._add_prototypes(task.data.map(self.embed), task.data.labels))

    def loss(self, batch: Batch) -> Terms:
        spec = self.spec
        first = self.task.old_class_count * self.head.outputs_per_class if spec.ce_over == "new" else 0
        terms = {"ce": spec.alpha * local_cross_entropy(batch.logits, batch.labels, first)}
        if spec.distillation:
            kl = feature_kl(batch.features, batch.teacher.features)
            terms["distillation"] = spec.beta * spec.kl_scale * kl / self.feature_variance
        return terms

    def classify(self, features: Tensor) -> Tensor:
        return self.prototypes.scores(features) if self.spec.classifier == "nme" else super().classify(features)

    def _add_prototypes(self, features: Tensor, labels: Tensor) -> None:
        self.prototypes.add(features, labels)
        if self.task.index == 0 and self.spec.relative_kl:
            # The KL is about half the variance of the features' change. Wide networks and long training give
            # small features, which a fixed weight would leave free to change by as much as their own size.
            self.feature_variance = features.var(dim=1).mean()
