from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.method import Method
from cilx.engine.stages import Stage
from cilx.nn.losses import local_cross_entropy
from cilx.nn.network import Batch, Terms
from cilx.specs import ComponentSpec


@catalog.method("finetune")
class Finetune(Method):
    """The lower bound: train on each new task with nothing against forgetting."""

    class Spec(ComponentSpec):
        ce_over: Literal["all", "new"] = Field("all", description="The classes that the cross-entropy spans")

    spec: Spec

    def plan(self, task: Task) -> Iterator[Stage]:
        yield self.make_training_stage(
            task, trainable=[self.backbone, self.head if self.spec.ce_over == "all" else self.head.new]
        )

    def loss(self, batch: Batch) -> Terms:
        first = 0 if self.spec.ce_over == "all" else self.task.old_class_count
        return {"ce": local_cross_entropy(batch.logits, batch.labels, first)}
