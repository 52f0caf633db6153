from collections.abc import Iterator
from typing import ClassVar

from pydantic import Field

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.method import Exemplars
from cilx.engine.stages import Stage
from cilx.nn.losses import local_cross_entropy, softmax_distillation
from cilx.nn.network import Batch, Terms
from cilx.specs import ComponentSpec

from .replay import Replay


@catalog.method("lwf")
class Lwf(Replay):
    """Learning without Forgetting (Li and Hoiem, 2017): distil the old logits, with or without exemplars."""

    class Spec(ComponentSpec):
        weight: float = Field(1, ge=0, description="Weight of the distillation")
        temperature: float = Field(2, gt=0, description="Temperature of the distillation")

    spec: Spec
    exemplars: ClassVar[Exemplars] = "optional"
    distils = True

    def plan(self, task: Task) -> Iterator[Stage]:
        yield self.make_training_stage(
            task, trainable=[self.backbone, self.head if self.memory.spec.enabled else self.head.new]
        )
        yield from self.make_exemplar_stages(task)

    def loss(self, batch: Batch) -> Terms:
        first = 0 if self.memory.spec.enabled else self.task.old_class_count
        distillation = softmax_distillation(batch.logits, batch.teacher.logits, self.spec.temperature)
        return {
            "ce": local_cross_entropy(batch.logits, batch.labels, first),
            "distillation": self.spec.weight * distillation,
        }
