from collections.abc import Iterator
from copy import deepcopy

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.stages import Compute, Stage
from cilx.errors import UserError
from cilx.nn.backbone import Backbone, BackboneOutput
from cilx.specs import DataInfo, Settings

from ...backbones import TimmModel
from ...resnet32 import ResNet32
from .expansion import ExpansionMethod
from .wa import align_weights, make_pycil_settings


def get_last_stage(backbone: Backbone) -> nn.Module:
    if isinstance(backbone, ResNet32):
        return backbone.stages[-1]
    if isinstance(backbone, TimmModel) and backbone.has_maps:
        return backbone.net.layer4
    raise UserError(
        f"Method 'memo' splits a ResNet at its last stage, and backbone '{backbone.name}' has none that it can locate. "
        "Use resnet32, resnet18 or another timm ResNet as --backbone."
    )


class StageBranch(Backbone):
    """A copy of a ResNet's last stage, with pooling. Its input is the previous stage's map before the ReLU."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone.spec, backbone.info)
        self.feature_dim, self.autocast = backbone.feature_dim, backbone.autocast
        self.stage = deepcopy(get_last_stage(backbone))

    def forward(self, maps: Tensor) -> BackboneOutput:
        with self.use_reduced_precision():
            return BackboneOutput(F.relu(self.stage(F.relu(maps))).mean((2, 3), dtype=torch.float32))


@catalog.method("memo")
class Memo(ExpansionMethod):
    """MEMO (Zhou et al., 2023): a shared trunk, one more last stage per task, and weight alignment."""

    class Spec(ExpansionMethod.Spec):
        train_trunk: bool | None = Field(
            None, description="Train the trunk in later tasks; by default unless the base task is twice their size"
        )

    spec: Spec

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        return super().defaults(info) | make_pycil_settings(info, later_drops=(80, 120, 150))

    def build(self) -> None:
        super().build()
        get_last_stage(self.backbone)

    def copy_branch(self) -> Backbone:
        return StageBranch(self.backbone)

    def get_branch_inputs(self, images: Tensor, maps: tuple[Tensor, ...]) -> Tensor:
        """Not detached: the gradient reaches the trunk through the frozen branches too."""
        return maps[-2]

    def plan(self, task: Task) -> Iterator[Stage]:
        if task.index:
            old_dim = self.head.feature_dim - self.backbone.feature_dim
            yield Compute("reset", lambda: self.head.reset(task.old_class_count, old_dim))
            trained = self.backbone if self._is_trunk_trained(task) else get_last_stage(self.backbone)
            yield self.make_training_stage(task, [trained, self.head, self.auxiliary_head])
            yield Compute("align", lambda: align_weights(self.head))
        else:
            yield self.make_training_stage(task)
        yield from self.make_exemplar_stages(task)

    def grow(self, task: Task) -> None:
        super().grow(task)
        if not task.index:
            self._base_class_count = task.new_class_count

    def _is_trunk_trained(self, task: Task) -> bool:
        if self.spec.train_trunk is None:
            return self._base_class_count < 2 * task.new_class_count
        return self.spec.train_trunk
