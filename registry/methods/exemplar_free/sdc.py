from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.method import Method
from cilx.engine.stages import Compute, Fit, Stage, make_shuffled_batches
from cilx.engine.task_layout import TaskLayout
from cilx.nn.losses import masked_mean
from cilx.nn.network import Batch, Terms
from cilx.nn.prototypes import Prototypes
from cilx.specs import ComponentSpec, DataInfo, Settings

from ...recipes import make_augmentation_settings, make_schedule_settings


def triplet_loss(units: Tensor, labels: Tensor, margin: float) -> Tensor:
    """The mean of max(0, d(a, p) - d(a, n) + margin) over all triplets among [B, D] unit vectors."""
    distances = (2 - 2 * units @ units.T).clamp(min=1e-12).sqrt()
    same = labels[:, None] == labels
    positive = same & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    hinges = (distances[:, :, None] - distances[:, None, :] + margin).clamp(min=0)
    return masked_mean(hinges.flatten(), (positive[:, :, None] & ~same[:, None, :]).flatten())


def make_class_batches(labels: Tensor, batch_size: int, per_class: int) -> list[Tensor]:
    """`per_class` images of every class, in batches of at least two classes. Small classes repeat theirs."""
    members = [(labels == label).nonzero().flatten() for label in labels.unique()]
    drawn = torch.stack([rows[torch.randperm(len(rows))[torch.arange(per_class) % len(rows)]] for rows in members])
    groups = make_shuffled_batches(drawn, max(2, batch_size // per_class), smallest=2)
    return [drawn[classes].flatten() for classes in groups]


def estimate_drift(means: Tensor, before: Tensor, after: Tensor, sigma: float) -> Tensor:
    """How far each of the [K, D] means has moved, judged by the new images that lay near it `before`."""
    return (-torch.cdist(means, before).square() / (2 * sigma**2)).softmax(dim=1) @ (after - before)


@catalog.method("sdc")
class Sdc(Method):
    """Semantic Drift Compensation (Yu et al., 2020): a triplet embedding whose prototypes follow its drift."""

    class Spec(ComponentSpec):
        sigma: float = Field(0.2, ge=1e-6, description="Reach of each new image in the drift estimate")
        margin: float = Field(0, ge=0, description="Margin of the triplet loss")
        per_class: int = Field(8, ge=2, description="Images of each class in an epoch")
        dimensions: int = Field(512, ge=2, le=65_536, description="Size of the embedding")

    spec: Spec
    before: Tensor
    # Its sampler sets the length of an epoch, so a minimum of steps would be printed but not applied.
    recipe_settings: ClassVar[dict[str, Settings]] = {"slim": {"recipe.later.min_steps": 0}}

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        adam = make_schedule_settings(
            "later", epochs=51, drops=(), optimizer="adam", lr=1e-6, weight_decay=2e-4, batch_size=32
        )
        return make_augmentation_settings(info) | adam

    def build(self) -> None:
        self.embedding = nn.Linear(self.backbone.feature_dim, self.spec.dimensions)
        self.prototypes = Prototypes(self.spec.dimensions)
        self.register_buffer("before", torch.empty(0))

    def check(self, layout: TaskLayout) -> None:
        layout.require("sdc", classes=2)

    def plan(self, task: Task) -> Iterator[Stage]:
        if task.index == 0:
            yield self.make_training_stage(task)
        else:
            yield Compute("before", lambda: setattr(self, "before", task.data.map(self.embed)))
        sampler = partial(make_class_batches, per_class=self.spec.per_class)
        yield Fit(
            "later" if task.index else "embedding",
            task.data,
            self.recipe.later,
            self.loss,
            [self.backbone, self.embedding],
            freeze_norm=task.index > 0,
            sampler=sampler,
        )
        yield Compute("prototypes", lambda: self._compensate(task))

    def loss(self, batch: Batch) -> Terms:
        return {"triplet": triplet_loss(F.normalize(self.embedding(batch.features)), batch.labels, self.spec.margin)}

    def embed(self, images: Tensor) -> Tensor:
        return F.normalize(self.embedding(super().embed(images)))

    def classify(self, features: Tensor) -> Tensor:
        return self.prototypes.scores(features, "euclidean")

    def _compensate(self, task: Task) -> None:
        after = task.data.map(self.embed)
        if task.index:
            self.prototypes.means += estimate_drift(self.prototypes.means, self.before, after, self.spec.sigma)
        self.prototypes.add(after, task.data.labels)
        self.before = after.new_empty(0)
