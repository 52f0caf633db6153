"""The backbone training and the classifier of LDC and ADC, which differ only in how they move old class means."""

from collections.abc import Iterator

from pydantic import Field
from torch import Tensor

from cilx.data.tasks import Task
from cilx.engine.stages import Compute, Stage
from cilx.nn.losses import local_cross_entropy, softmax_distillation
from cilx.nn.network import Batch, Terms
from cilx.nn.objectives import CosineObjective, Objective
from cilx.nn.prototypes import Prototypes
from cilx.specs import DataInfo, Settings

from ...recipes import BRIGHTNESS, make_augmentation_settings, make_schedule_settings
from .cold_start import ColdStartMethod


class CosineLwf(ColdStartMethod):
    class Spec(ColdStartMethod.Spec):
        weight: float = Field(10, ge=0, description="Weight of the distillation")
        temperature: float = Field(2, gt=0, description="Temperature of the distillation")

    spec: Spec

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        colour: Settings = {"brightness": BRIGHTNESS, "auto_augment": "cifar10"} if info.image_size <= 32 else {}
        later_lr = 0.001 if info.name == "tinyimagenet" else 0.05
        return {
            **make_augmentation_settings(info, **colour),
            **make_schedule_settings("base", epochs=200, drops=(60, 120, 160), lr=0.1),
            **make_schedule_settings("later", epochs=100, drops=(45, 90), lr=later_lr, weight_decay=2e-4),
        }

    def objective(self) -> Objective:
        return CosineObjective(rotation=self.spec.rotation, signed_features=False)

    def build(self) -> None:
        super().build()
        self.prototypes = Prototypes(self.backbone.feature_dim)

    def plan(self, task: Task) -> Iterator[Stage]:
        yield self.make_training_stage(task, expand=None)
        if task.index:
            yield from self.make_drift_stages()
        yield Compute("prototypes", lambda: self.prototypes.add(task.data.map(self.embed), task.data.labels))

    def make_drift_stages(self) -> Iterator[Stage]:
        """Yield the stages that move the old means into the new feature space."""
        raise NotImplementedError

    def loss(self, batch: Batch) -> Terms:
        distillation = softmax_distillation(batch.logits, batch.teacher.logits, self.spec.temperature)
        return {
            "ce": local_cross_entropy(batch.logits, batch.labels, self.task.old_class_count),
            "distillation": self.spec.weight * distillation,
        }

    def classify(self, features: Tensor) -> Tensor:
        return self.prototypes.scores(features)
