from collections.abc import Iterator, Sequence
from copy import deepcopy

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.data.images import to_float
from cilx.data.tasks import Task
from cilx.engine.method import Method
from cilx.engine.stages import Compute, Stage, make_shuffled_batches
from cilx.nn.losses import local_cross_entropy
from cilx.nn.network import Batch, Terms
from cilx.specs import ComponentSpec, DataInfo, Settings

from ...recipes import BRIGHTNESS, make_augmentation_settings, make_schedule_settings


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def elastic_penalty(weights: Tensor, anchor: Tensor, fisher: Tensor) -> Tensor:
    return (fisher * (weights - anchor).square()).sum() / 2


@catalog.method("ewc")
class Ewc(Method):
    """Elastic Weight Consolidation (Kirkpatrick et al., 2017): hold the weights that mattered before."""

    class Spec(ComponentSpec):
        weight: float = Field(1000, ge=0, description="Lambda, the weight of the penalty")
        fisher_limit: float = Field(1e-4, gt=0, description="Upper limit of each entry of the Fisher estimate")

    spec: Spec
    anchor: Tensor
    fisher: Tensor

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        return {
            **make_augmentation_settings(info, brightness=BRIGHTNESS),
            **make_schedule_settings("base", epochs=200, drops=(60, 120, 170), lr=0.1),
            **make_schedule_settings("later", epochs=180, drops=(70, 120, 150), lr=0.1, weight_decay=2e-4),
        }

    def build(self) -> None:
        size = sum(parameter.numel() for parameter in self.backbone.parameters())
        self.register_buffer("anchor", torch.zeros(size))
        self.register_buffer("fisher", torch.zeros(size))

    def plan(self, task: Task) -> Iterator[Stage]:
        yield self.make_training_stage(task, trainable=[self.backbone, self.head.new])
        yield Compute("fisher", lambda: self._consolidate(task))

    def loss(self, batch: Batch) -> Terms:
        penalty = elastic_penalty(flatten_tensors(list(self.backbone.parameters())), self.anchor, self.fisher)
        return {
            "ce": local_cross_entropy(batch.logits, batch.labels, self.task.old_class_count),
            "penalty": self.spec.weight * penalty,
        }

    def _consolidate(self, task: Task) -> None:
        """PyCIL's estimate, to which its lambda belongs: the mean square of each batch's gradient."""
        backbone = deepcopy(self.backbone).requires_grad_(True)
        backbone.autocast = None
        parameters = list(backbone.parameters())
        batches = make_shuffled_batches(task.data.labels, self.recipe.later.batch_size)
        squares = torch.zeros_like(self.fisher)
        for positions in batches:
            data = task.data[positions]
            with torch.enable_grad():
                logits = self.head(backbone(to_float(data.pixels())).features)
                loss = F.cross_entropy(logits, data.labels.to(data.device))
            squares += flatten_tensors(torch.autograd.grad(loss, parameters, materialize_grads=True)).square()
        self.fisher.lerp_(
            (squares / len(batches)).clamp(max=self.spec.fisher_limit), task.new_class_count / task.seen_class_count
        )
        self.anchor = flatten_tensors(parameters)
