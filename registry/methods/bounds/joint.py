from collections.abc import Iterator

from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.method import Method
from cilx.engine.stages import Scratch, Stage
from cilx.specs import ComponentSpec


@catalog.method("joint")
class Joint(Method):
    """The upper bound: one model trained on all classes, scored at each step on those seen so far."""

    class Spec(ComponentSpec):
        every_step: bool = Field(False, description="At every step, train a new model on the classes seen so far")

    spec: Spec
    oracle = True

    def build(self) -> None:
        self.frozen = not self.spec.every_step

    def grow(self, task: Task) -> None:
        if self.spec.every_step or task.index == 0:
            self.head = self.objective().build_head(self.backbone)
            self.head.grow(task.seen_class_count if self.spec.every_step else task.total_class_count)

    def plan(self, task: Task) -> Iterator[Stage]:
        assert task.all_train_images is not None
        if self.spec.every_step:
            yield Scratch(
                "joint",
                task.all_train_images[task.all_train_images.labels < task.seen_class_count],
                self.objective(),
                self,
            )
        elif task.index == 0:
            yield Scratch("joint", task.all_train_images, self.objective(), self)

    def classify(self, features: Tensor) -> Tensor:
        return super().classify(features)[:, : self.task.seen_class_count]
