import math
from collections.abc import Iterator
from copy import deepcopy
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.method import Addon, Method
from cilx.engine.stages import Compute, Scratch, Stage
from cilx.errors import UserError
from cilx.nn.losses import masked_mean
from cilx.nn.network import Batch, Network, Terms
from cilx.nn.objectives import Objective
from cilx.nn.prototypes import compute_class_means
from cilx.specs import ComponentSpec, DataInfo, Settings

Selection = Literal["most", "least", "random"]


def select_conflict_classes(similarity: Tensor, proportion: float, choice: Selection) -> Tensor:
    """A [new, old] mask of each new class's conflict classes: at least one, ties going to the lower label."""
    # The margin keeps 0.29 * 100 from rounding down to 28.
    count = max(1, math.floor(proportion * similarity.shape[1] + 1e-9))
    keys = torch.rand(similarity.shape) if choice == "random" else similarity.cpu()
    ranks = keys.argsort(dim=1, descending=choice == "most", stable=True).argsort(dim=1)
    return (ranks < count).to(similarity.device)


def online_loss(units: Tensor, others: Tensor, conflicts: Tensor) -> Tensor:
    """Eq. 5 per sample: the mean of 1 + cos to the rows of `others` that the [B, B] mask names, or 0."""
    return masked_mean(1 + units @ others.T, conflicts)


def compute_offline_anchors(conflicts: Tensor, exemplar_units: Tensor, exemplar_labels: Tensor) -> Tensor:
    """[new, D] such that Eq. 6 is 1 + u . anchor: cosine is linear in the second unit vector."""
    members = conflicts[:, exemplar_labels].to(exemplar_units.dtype)
    return members @ exemplar_units / members.sum(1, keepdim=True)


@catalog.addon("clad")
class Clad(Addon):
    """CLAD (Xu et al., 2024): push each new class's features away from the old classes most like it."""

    class Spec(ComponentSpec):
        eta: float = Field(4, ge=0, description="Weight of the loss; 2 on podnet")
        proportion: float = Field(0.1, gt=0, le=1, description="Share of the old classes in each conflict set")
        classes: Selection = Field("most", description="Take the most similar, least similar or random old classes")
        similarity: Literal["logit", "cosine", "oracle"] = Field(
            "logit", description="The previous model's scores, its features' cosine, or a joint model's cosine"
        )
        online: bool = Field(True, description="Repel the conflict exemplars in the batch (Eq. 5)")
        offline: bool = Field(True, description="Repel the previous model's features of all of them (Eq. 6)")
        detach: bool = Field(False, description="Send the online term's gradient to the new samples only")

    spec: Spec
    conflicts: Tensor
    anchors: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        # A row per class seen, so that labels index them directly. The rows of old classes are empty.
        self.register_buffer("conflicts", torch.empty(0, dtype=torch.bool))
        self.register_buffer("anchors", torch.empty(0))
        self.joint: Network | None = None

    @property
    def oracle(self) -> bool:
        return self.spec.similarity == "oracle"

    @classmethod
    def defaults(cls, info: DataInfo, host: type[Method]) -> Settings:
        return {"clad.eta": 2} if host.name == "podnet" else {}

    def check(self, host: Method) -> None:
        if not host.memory.spec.enabled:
            raise UserError(f"clad needs exemplars, and this {host.name} run keeps none. Use a replay method.")
        if not (self.spec.online or self.spec.offline):
            raise UserError("clad.online and clad.offline are both off. Remove --with clad.")

    def grow(self, host: Method, task: Task) -> None:
        if self.oracle and task.index == 1:
            backbone = deepcopy(host.backbone)
            backbone.last_relu = True
            self.joint = Network(backbone, Objective().build_head(backbone))
            self.joint.head.grow(task.total_class_count)

    def plan(self, host: Method, task: Task) -> Iterator[Stage]:
        if self.joint and task.all_train_images is not None and task.index == 1:
            yield Scratch("oracle", task.all_train_images, Objective(), self.joint)
        if task.index:
            # The host has not trained on this task yet, so it still is the previous model.
            yield Compute("conflicts", lambda: self._predict_conflicts(host, task))

    def loss(self, batch: Batch) -> Terms:
        units, conflicts = F.normalize(batch.features), self.conflicts[batch.labels]
        terms = {}
        if self.spec.online:
            others = units.detach() if self.spec.detach else units
            terms["clad_online"] = online_loss(units, others, conflicts[:, batch.labels])
        if self.spec.offline:
            terms["clad_offline"] = 1 + (units * self.anchors[batch.labels]).sum(1)
        is_new = conflicts.any(1)
        return {name: self.spec.eta * masked_mean(values, is_new) for name, values in terms.items()}

    def _predict_conflicts(self, host: Method, task: Task) -> None:
        exemplars = host.memory.images(task)
        # The space of `batch.features`. A host with several backbones embeds into a wider one.
        units = F.normalize(exemplars.map(lambda images: host.backbone(images).features))
        if self.spec.similarity == "logit":
            similarity = compute_class_means(task.data.map(host.scores)[:, : task.old_class_count], task.data.labels)
        else:
            embed = (self.joint or host).embed
            old = compute_class_means(F.normalize(exemplars.map(embed)), exemplars.labels)
            new = compute_class_means(F.normalize(task.data.map(embed)), task.data.labels)
            similarity = F.normalize(new) @ F.normalize(old).T
        conflicts = select_conflict_classes(similarity, self.spec.proportion, self.spec.classes)
        self.conflicts = F.pad(conflicts, (0, task.new_class_count, task.old_class_count, 0))
        self.anchors = F.pad(
            compute_offline_anchors(conflicts, units, exemplars.labels), (0, 0, task.old_class_count, 0)
        )
