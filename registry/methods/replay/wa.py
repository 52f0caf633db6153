from collections.abc import Iterator
from dataclasses import dataclass

import torch.nn.functional as F
from pydantic import Field

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.stages import Compute, Stage
from cilx.nn.backbone import Backbone
from cilx.nn.heads import BiasFreeHead, Head
from cilx.nn.losses import softmax_distillation
from cilx.nn.network import Batch, Terms
from cilx.nn.objectives import Objective
from cilx.specs import ComponentSpec, DataInfo, Settings

from ...recipes import BRIGHTNESS, make_augmentation_settings, make_schedule_settings
from .replay import Replay


def make_pycil_settings(info: DataInfo, later_drops: tuple[int, ...]) -> Settings:
    """PyCIL's network, augmentation and schedules. `later_drops` are epochs, of 170."""
    return {
        "backbone.name": "resnet32" if info.image_size <= 32 else "resnet18",
        **make_augmentation_settings(info, brightness=BRIGHTNESS),
        **make_schedule_settings("base", epochs=200, drops=(60, 120, 170), lr=0.1),
        **make_schedule_settings("later", epochs=170, drops=later_drops, lr=0.1, weight_decay=2e-4),
    }


def align_weights(head: Head) -> None:
    """Scale the new classes' weights so that their mean norm equals that of the old classes' weights."""
    head.new.weight.mul_(head.old.weight.norm(dim=2).mean() / head.new.weight.norm(dim=2).mean())


@dataclass(frozen=True)
class BiasFreeObjective(Objective):
    """Cross-entropy on a linear head without biases."""

    def build_head(self, backbone: Backbone) -> Head:
        return BiasFreeHead(backbone.feature_dim)


@catalog.method("wa")
class Wa(Replay):
    """Weight Aligning (Zhao et al., 2020): replay and distillation, then new weights scaled to the old ones' norm."""

    class Spec(ComponentSpec):
        temperature: float = Field(2, gt=0, description="Temperature of the distillation")
        clip: bool = Field(False, description="Clip the head's weights at 0 after each step of a later task")

    spec: Spec
    distils = True

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        return super().defaults(info) | make_pycil_settings(info, later_drops=(60, 100, 140))

    def objective(self) -> Objective:
        return BiasFreeObjective()

    def plan(self, task: Task) -> Iterator[Stage]:
        yield self.make_training_stage(task, after_step=self._clip_weights if self.spec.clip else None)
        if task.index:
            yield Compute("align", lambda: align_weights(self.head))
        yield from self.make_exemplar_stages(task)

    def loss(self, batch: Batch) -> Terms:
        share = self.task.old_class_count / self.task.seen_class_count
        return {
            "ce": (1 - share) * F.cross_entropy(batch.logits, batch.labels),
            "distillation": share * softmax_distillation(batch.logits, batch.teacher.logits, self.spec.temperature),
        }

    def _clip_weights(self) -> None:
        for part in (self.head.old, self.head.new):
            part.weight.clamp_(min=0)
