"""What DER and MEMO share: a frozen branch per earlier task, a head on all their features, and an auxiliary head."""

from typing import cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx.data.tasks import Task
from cilx.nn.backbone import Backbone
from cilx.nn.network import Batch, Terms
from cilx.specs import ComponentSpec

from .replay import Replay


def compute_auxiliary_labels(labels: Tensor, old_class_count: int) -> Tensor:
    """0 for every old class, and 1, 2, ... for the new ones."""
    return (labels - old_class_count + 1).clamp(min=0)


class ExpansionMethod(Replay):
    """`backbone` is the newest branch, so `batch.features` and the add-ons see the features that are trained."""

    class Spec(ComponentSpec):
        auxiliary_weight: float = Field(1, ge=0, description="Weight of the auxiliary head's cross-entropy")

    spec: Spec

    def copy_branch(self) -> Backbone:
        """A copy of the part of `backbone` that each task has for itself."""
        raise NotImplementedError

    def get_branch_inputs(self, images: Tensor, maps: tuple[Tensor, ...]) -> Tensor:
        """The old branches' input, given the images and the stage outputs of `backbone`."""
        raise NotImplementedError

    def build(self) -> None:
        self.old_branches = nn.ModuleList()

    def grow(self, task: Task) -> None:
        """The old classes' scores stay as they were, for add-ons that run before the head is reinitialised."""
        super().grow(task)
        if task.index:
            self.old_branches.append(self.copy_branch())
            self.head.widen(self.backbone.feature_dim)
            self.auxiliary_head = type(self.head)(self.backbone.feature_dim)
            self.auxiliary_head.grow(task.new_class_count + 1)

    def embed(self, images: Tensor) -> Tensor:
        features, maps = self.backbone(images)
        inputs = self.get_branch_inputs(images, maps)
        return torch.cat([*(branch(inputs).features for branch in self.old_branches), features], dim=1)

    def loss(self, batch: Batch) -> Terms:
        labels = compute_auxiliary_labels(batch.labels, self.task.old_class_count)
        return {
            "ce": F.cross_entropy(self.compute_logits(batch), batch.labels),
            "auxiliary": self.spec.auxiliary_weight * F.cross_entropy(self.auxiliary_head(batch.features), labels),
        }

    def compute_logits(self, batch: Batch) -> Tensor:
        inputs = self.get_branch_inputs(batch.images, batch.maps)
        old_features = [batch.extract(cast("Backbone", branch), inputs).features for branch in self.old_branches]
        return self.head(torch.cat([*old_features, batch.features], dim=1))
