from collections.abc import Iterator
from copy import deepcopy

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.stages import Compute, Stage
from cilx.engine.task_layout import TaskLayout
from cilx.errors import UserError
from cilx.nn.backbone import Backbone
from cilx.nn.network import Batch, Terms
from cilx.nn.objectives import Objective
from cilx.specs import DataInfo, Settings

from ...recipes import make_schedule_settings
from .prototype_replay import PrototypeReplay


class ExpandedConvolution(nn.Module):
    """A 3x3 convolution with its BatchNorm folded in, and a 1x1 side branch that starts at zero."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.main = nn.utils.fuse_conv_bn_eval(conv.eval(), norm.eval())
        self.side = nn.Conv2d(conv.in_channels, conv.out_channels, 1, conv.stride[0], groups=conv.groups, bias=False)
        nn.init.zeros_(self.side.weight)

    def forward(self, maps: Tensor) -> Tensor:
        # Outside its own training stage the branch has been merged and is zero.
        return self.main(maps) + self.side(maps) if self.side.training else self.main(maps)

    @torch.no_grad()
    def merge(self) -> None:
        self.main.weight[:, :, 1:2, 1:2] += self.side.weight
        self.side.weight.zero_()


def expand_blocks(backbone: Backbone) -> None:
    """Replace the 3x3 convolutions inside residual blocks; the stem and the shortcuts get no branch."""
    for block in [module for module in backbone.modules() if hasattr(module, "downsample")]:
        for number in (1, 2):
            conv, norm = getattr(block, f"conv{number}"), getattr(block, f"bn{number}")
            if conv.kernel_size == (3, 3):
                if not isinstance(norm, nn.BatchNorm2d):
                    raise UserError("ssre folds BatchNorm into convolutions. Choose a ResNet that has it.")
                setattr(block, f"conv{number}", ExpandedConvolution(conv, norm))
                setattr(block, f"bn{number}", nn.Identity())


@catalog.method("ssre")
class Ssre(PrototypeReplay):
    """SSRE (Zhu et al., 2022): learn in side branches that fold into a frozen backbone."""

    class Spec(PrototypeReplay.Spec):
        distillation_weight: float = Field(1, ge=0, description="Weight of the summed feature distances")

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        later = make_schedule_settings("later", epochs=60, min_steps=700, drops=(45,), optimizer="adam", lr=2e-4)
        return super().defaults(info) | later

    def objective(self) -> Objective:
        return Objective(temperature=self.temperature)

    def check(self, layout: TaskLayout) -> None:
        self.require_maps()
        expand_blocks(deepcopy(self.backbone))

    def grow(self, task: Task) -> None:
        if task.index == 1:
            expand_blocks(self.backbone)
        super().grow(task)

    def make_training_stages(self, task: Task) -> Iterator[Stage]:
        expanded = [module for module in self.backbone.modules() if isinstance(module, ExpandedConvolution)]

        def merge() -> None:
            for module in expanded:
                module.merge()

        yield self.make_training_stage(
            task, trainable=[self.head, *(module.side for module in expanded)] if task.index else None
        )
        yield Compute("merge", merge)

    def loss(self, batch: Batch) -> Terms:
        """Samples that resemble an old class are distilled, and the others are learned."""
        similarities = self.prototypes.scores(batch.features).amax(1)
        errors = F.cross_entropy(batch.logits / self.temperature, batch.labels, reduction="none")
        distances = (batch.features - batch.teacher.features).norm(dim=1)
        return {
            "ce": ((1 - similarities) * errors).mean(),
            "prototypes": self.prototype_loss(),
            "distillation": self.spec.distillation_weight * (similarities * distances).sum(),
        }
