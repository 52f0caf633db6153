from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.stages import Stage
from cilx.nn.backbone import Backbone
from cilx.nn.heads import Head, LinearHead
from cilx.nn.network import Batch, Terms
from cilx.nn.objectives import Objective
from cilx.nn.prototypes import compute_covariance, split_by_class
from cilx.specs import DataInfo, Settings

from .prototype_replay import PrototypeReplay

MIX_COUNT = 4
_SAME_CLASS = -1


def get_pair_index(a: Tensor, b: Tensor) -> Tensor:
    """Numbers the unordered pairs of different classes 0, 1, 2, ..., whatever the number of classes."""
    high, low = torch.maximum(a, b), torch.minimum(a, b)
    return high * (high - 1) // 2 + low


def add_mixed_images(images: Tensor, labels: Tensor, old: int, spread: float) -> tuple[Tensor, Tensor]:
    """Class augmentation: append `MIXES` blends of each image with another. Pair p gets the label -2 - p."""
    count, device = len(labels), labels.device
    first = torch.arange(count, device=device).repeat(MIX_COUNT)
    second = torch.rand(MIX_COUNT, count, device=device).argsort(dim=1).flatten()
    # The median of 39 uniform draws is Beta(20, 20), and can be drawn inside a CUDA graph.
    shares = torch.rand(MIX_COUNT * count, 39, device=device).sort(dim=1).values[:, 19]
    shares = shares.masked_fill((shares - 0.5).abs() > spread, 0.5)
    a, b = labels[first] - old, labels[second] - old
    mixes = torch.lerp(images[second], images[first], shares.view(-1, 1, 1, 1))
    return torch.cat([images, mixes]), torch.cat([labels, (-2 - get_pair_index(a, b)).masked_fill(a == b, _SAME_CLASS)])


def compute_semantic_term(weights: Tensor, covariances: Tensor, labels: Tensor) -> Tensor:
    """[B, K] of (w_c - w_y)' S_y (w_c - w_y), from [K, D] weights and the [old, D, D] covariances S."""
    own = (labels[:, None] == torch.arange(len(weights), device=labels.device)).to(weights.dtype) @ weights
    offsets = weights - own[:, None]
    return ((offsets @ covariances[labels]) * offsets).sum(2)


class PairHead(LinearHead):
    """With outputs for the pairs of the newest classes, which start afresh in every task."""

    def grow(self, classes: int) -> None:
        super().grow(classes)
        self.pairs = self.initialize_weights(classes * (classes - 1) // 2)


@dataclass(frozen=True)
class PairObjective(Objective):
    spread: float = 0.1

    @property
    def views_per_image(self) -> int:
        return 1 + MIX_COUNT

    def build_head(self, backbone: Backbone) -> Head:
        return PairHead(backbone.feature_dim)

    def expand(self, images: Tensor, labels: Tensor, old: int = 0) -> tuple[Tensor, Tensor]:
        return add_mixed_images(images, labels, old, self.spread)

    def loss(self, batch: Batch) -> Terms:
        assert isinstance(batch.head, PairHead)
        pairs, labels = batch.head.pairs, batch.labels
        logits = torch.cat([batch.logits, F.linear(batch.features, pairs.weight[:, 0], pairs.bias[:, 0])], dim=1)
        targets = torch.where(labels >= _SAME_CLASS, labels, batch.logits.shape[1] - 2 - labels)
        return {"ce": F.cross_entropy(logits / self.temperature, targets, ignore_index=_SAME_CLASS)}


@catalog.method("il2a")
class Il2a(PrototypeReplay):
    """IL2A (Zhu et al., 2021): blends as extra classes, and old classes as a mean and covariance."""

    class Spec(PrototypeReplay.Spec):
        strength: float = Field(2.5, ge=0, description="Strength of the semantic augmentation")
        spread: float = Field(0.1, ge=0, le=0.5, description="A blend further than this from half is set to half")

    spec: Spec
    covariances: Tensor

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        tiny = {"method.spread": 0.2, "recipe.base.batch_size": 100, "recipe.later.batch_size": 100}
        return super().defaults(info) | (tiny if info.image_size == 64 else {})

    def objective(self) -> PairObjective:
        return PairObjective(temperature=self.temperature, spread=self.spec.spread)

    def build(self) -> None:
        super().build()
        self.register_buffer("covariances", torch.empty(0, self.backbone.feature_dim, self.backbone.feature_dim))

    def make_training_stages(self, task: Task) -> Iterator[Stage]:
        yield self.make_training_stage(
            task, expand=partial(self.objective().expand, old=task.old_class_count), freeze_norm=self.spec.freeze_norm
        )

    def fit_classifier(self, features: Tensor, labels: Tensor) -> None:
        super().fit_classifier(features, labels)
        new = torch.stack([compute_covariance(rows) for rows in split_by_class(features, labels)])
        self.covariances = torch.cat([self.covariances, new.to(features)])

    def compute_prototype_logits(self, means: Tensor, labels: Tensor) -> Tensor:
        spread = compute_semantic_term(self.head.weight[:, 0], self.covariances, labels)
        return self.head(means) + self.spec.strength / 2 * spread
