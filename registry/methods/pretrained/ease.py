from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.stages import Compute, Stage
from cilx.nn.adapters import AdapterSet
from cilx.nn.heads import CosineHead
from cilx.nn.network import Batch, Terms
from cilx.nn.prototypes import compute_class_means
from cilx.specs import ComponentSpec, DataInfo, Settings

from .transformer_method import TransformerMethod, make_tuning_settings


def complete_prototypes(prototypes: Tensor, class_tasks: Tensor) -> Tensor:
    """Fill entry (c, j) of [classes, tasks, D] wherever task j came after class c's, from the classes that have it."""
    completed, directions = prototypes.clone(), F.normalize(prototypes, dim=2)
    for earlier in range(prototypes.shape[1] - 1):
        targets = class_tasks == earlier
        cosines = directions[targets, earlier] @ directions[:, earlier].T
        for later in range(earlier + 1, prototypes.shape[1]):
            sources = class_tasks >= later
            completed[targets, later] = cosines[:, sources].softmax(1) @ prototypes[sources, later]
    return completed


@catalog.method("ease")
class Ease(TransformerMethod):
    """EASE (Zhou et al., 2024): one set of adapters per task on a frozen ViT, with prototypes in every subspace."""

    class Spec(ComponentSpec):
        width: int = Field(64, ge=1, le=4096, description="Width of an adapter's bottleneck")
        alpha: float = Field(0.1, ge=0, description="Total weight of the other tasks' subspaces in a class's score")

    spec: Spec
    prototypes: Tensor
    class_tasks: Tensor

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        # The authors', for ImageNet-R and for CIFAR-100.
        if info.is_large:
            return make_tuning_settings(20, 16, lr=0.05, weight_decay=5e-3)
        return make_tuning_settings(20, 48, lr=0.025)

    def build(self) -> None:
        self.require_transformer()
        self.adapters = nn.ModuleList()
        self.register_buffer("prototypes", torch.empty(0, 0, self.backbone.feature_dim))
        self.register_buffer("class_tasks", torch.empty(0, dtype=torch.long))

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.adapters.append(AdapterSet(self.backbone, self.spec.width))
        self.tuning_head = CosineHead(self.backbone.feature_dim)
        self.tuning_head.grow(task.new_class_count)

    def list_trainable(self) -> Sequence[nn.Module | nn.Parameter]:
        return [self.adapters[-1], self.tuning_head]

    def plan(self, task: Task) -> Iterator[Stage]:
        yield from super().plan(task)
        yield Compute("prototypes", lambda: self._add_prototypes(task))

    def loss(self, batch: Batch) -> Terms:
        logits = self.tuning_head(self.adapters[-1](self.backbone, batch.images))
        return {"ce": F.cross_entropy(logits, batch.labels - self.task.old_class_count)}

    def embed(self, images: Tensor) -> Tensor:
        return torch.cat([adapters(self.backbone, images) for adapters in self.adapters], dim=1)

    def classify(self, features: Tensor) -> Tensor:
        task_count = len(self.adapters)
        is_own_task = self.class_tasks[:, None] == torch.arange(task_count, device=features.device)
        weights = torch.where(is_own_task, 1.0, self.spec.alpha / max(task_count - 1, 1))
        directions = F.normalize(features.unflatten(1, (task_count, -1)), dim=2)
        return directions.flatten(1) @ (F.normalize(self.prototypes, dim=2) * weights[..., None]).flatten(1).T

    def _add_prototypes(self, task: Task) -> None:
        measured = compute_class_means(task.data.map(self.embed), task.data.labels).unflatten(1, (task.index + 1, -1))
        earlier = torch.cat([self.prototypes, measured.new_zeros(task.old_class_count, 1, measured.shape[2])], dim=1)
        self.class_tasks = F.pad(self.class_tasks, (0, task.new_class_count), value=task.index)
        self.prototypes = complete_prototypes(torch.cat([earlier, measured]), self.class_tasks)
