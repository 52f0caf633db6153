"""The base class of methods that train the base model and then only fit a classifier to its features."""

from collections.abc import Iterator

from torch import Tensor

from cilx.data.tasks import Task
from cilx.engine.classifier_stage import make_classifier_stage
from cilx.engine.method import Method
from cilx.engine.stages import Stage


class FrozenMethod(Method):
    """Subclasses write `fit_classifier` and `classify`. Each image passes through the frozen backbone once."""

    frozen = True
    is_scored = True
    """False while `fit_classifier` may only accumulate, since another call precedes any call of `classify`."""

    def fit_classifier(self, features: Tensor, labels: Tensor) -> None:
        """Learn the task's classes from what `embed` gives for its unaugmented training images."""
        raise NotImplementedError

    def make_first_task_stages(self, task: Task) -> Iterator[Stage]:
        """The base model, unless pretrained weights are used as they are."""
        if self.recipe.base.epochs or not self.backbone.is_pretrained(self.backbone.spec):
            yield self.make_training_stage(task)

    def plan(self, task: Task) -> Iterator[Stage]:
        if task.index == 0:
            yield from self.make_first_task_stages(task)
        yield make_classifier_stage(
            lambda: self.embed_images(task.data), lambda features: self.fit_classifier(features, task.data.labels)
        )
