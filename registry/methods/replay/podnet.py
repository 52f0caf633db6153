import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.images import Images
from cilx.data.tasks import Task
from cilx.engine.stages import Compute, Fit, Stage
from cilx.nn.backbone import Backbone
from cilx.nn.heads import ClassWeights, CosineHead, Head
from cilx.nn.losses import cosine_distillation
from cilx.nn.network import Batch, Terms
from cilx.nn.objectives import Objective
from cilx.nn.prototypes import split_by_class
from cilx.specs import ComponentSpec, DataInfo, Settings

from .replay import Replay


class ProxyHead(CosineHead):
    """The local similarity classifier: a class's score is the softmax-weighted mean over its proxies."""

    def initialize_weights(self, classes: int) -> ClassWeights:
        weight = torch.randn(classes, self.outputs_per_class, self.feature_dim) * math.sqrt(2 / self.feature_dim)
        return ClassWeights(weight, torch.zeros(classes, self.outputs_per_class))

    def forward(self, features: Tensor) -> Tensor:
        similarities = 2 * self.cosines(features).unflatten(1, (-1, self.outputs_per_class)) - 2
        return (similarities.softmax(2) * similarities).sum(2)


def nca_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """As the authors' code has it: with the largest logit at 0, the true class counts as 0 in the denominator."""
    shifted = logits - logits.amax(1, keepdim=True)
    is_own = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    return (shifted.masked_fill(is_own, 0).logsumexp(1) - (shifted * is_own).sum(1)).mean()


def pod_spatial_loss(maps: Sequence[Tensor], teacher_maps: Sequence[Tensor]) -> Tensor:
    """The distance between the squared [B, C, H, W] maps' row and column sums, averaged over batch and stages."""

    def pooled(stage: Tensor) -> Tensor:
        # In the maps' order in memory, which halves the time.
        energy = stage.permute(0, 2, 3, 1).float().square()
        return F.normalize(torch.cat([energy.sum(1).flatten(1), energy.sum(2).flatten(1)], dim=1))

    distances = [(pooled(a) - pooled(b)).norm(dim=1) for a, b in zip(maps, teacher_maps, strict=True)]
    return torch.stack(distances).mean()


def compute_cluster_centres(units: Tensor, count: int) -> Tensor:
    """[count, D] k-means centres. A class with too few distinct images repeats them."""
    from scipy.cluster.vq import kmeans2

    distinct = units.unique(dim=0)
    if len(distinct) <= count:
        return distinct[torch.arange(count) % len(distinct)]
    centres, _ = kmeans2(units.numpy(), count, iter=20, minit="++", seed=int(torch.randint(2**31, ())))
    return torch.from_numpy(centres)


@dataclass(frozen=True)
class ProxyObjective(Objective):
    proxies: int = 10

    def build_head(self, backbone: Backbone) -> Head:
        backbone.last_relu = False
        return ProxyHead(backbone.feature_dim, self.proxies)

    def loss(self, batch: Batch) -> Terms:
        assert isinstance(batch.head, ProxyHead)
        return {"nca": nca_loss(batch.head.scale * batch.logits, batch.labels)}


@catalog.method("podnet")
class Podnet(Replay):
    """PODNet (Douillard et al., 2020): pooled distillation of every stage, and several proxies a class."""

    class Spec(ComponentSpec):
        proxies: int = Field(10, ge=1, le=100, description="Proxies per class")
        spatial_weight: float = Field(3, ge=0, description="Weight of POD-spatial, times sqrt(seen / new classes)")
        flat_weight: float = Field(1, ge=0, description="Weight of the feature distillation, times the same")
        balanced_epochs: int = Field(20, ge=0, description="Epochs of proxy fine-tuning on the memory")
        balanced_lr: float = Field(0.05, gt=0, description="Its constant learning rate")
        balanced_norm: bool = Field(True, description="Update BatchNorm's statistics in it, as the authors do")

    spec: Spec
    head: ProxyHead
    distils = True

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        large = {"method.spatial_weight": 8, "method.flat_weight": 10, "method.balanced_lr": 0.01}
        return super().defaults(info) | (large if info.is_large else {})

    def objective(self) -> Objective:
        return ProxyObjective(proxies=self.spec.proxies)

    def build(self) -> None:
        self.require_maps()

    def plan(self, task: Task) -> Iterator[Stage]:
        if task.index:
            yield Compute("imprint", lambda: self._imprint(task.data))
        clip = partial(nn.utils.clip_grad_value_, clip_value=5)
        yield self.make_training_stage(task, trainable=[self.backbone, self.head.new, self.head.scale], clip=clip)
        yield from self.make_exemplar_stages(task)
        if task.index:
            constant = self.recipe.later.make_constant_schedule(self.spec.balanced_epochs, self.spec.balanced_lr)
            proxies = [self.head.old, self.head.new]
            yield Fit(
                "balanced",
                self.memory.images(task),
                constant,
                self.objective().loss,
                proxies,
                update_norm=self.spec.balanced_norm,
            )

    def loss(self, batch: Batch) -> Terms:
        growth = math.sqrt(self.task.seen_class_count / self.task.new_class_count)
        return self.objective().loss(batch) | {
            "spatial": growth * self.spec.spatial_weight * pod_spatial_loss(batch.maps, batch.teacher.maps),
            "flat": growth * self.spec.flat_weight * cosine_distillation(batch.features, batch.teacher.features),
        }

    def _imprint(self, data: Images) -> None:
        classes = split_by_class(F.normalize(data.map(self.embed)), data.labels)
        self.head.imprint(torch.stack([compute_cluster_centres(units, self.spec.proxies) for units in classes]).float())
