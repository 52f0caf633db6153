"""The base class of PASS, IL2A and SSRE."""

from collections.abc import Iterator

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilx.data.tasks import Task
from cilx.engine.method import Method
from cilx.engine.stages import Compute, Stage
from cilx.nn.losses import frobenius_distillation
from cilx.nn.network import Batch, Terms
from cilx.nn.prototypes import Prototypes
from cilx.specs import ComponentSpec, DataInfo, Settings

from ...recipes import BRIGHTNESS, make_augmentation_settings, make_schedule_settings


class PrototypeReplay(Method):
    """What PASS, IL2A and SSRE share: old classes reach the head as prototypes, and features are distilled."""

    class Spec(ComponentSpec):
        temperature: float = Field(0.1, gt=0, description="Divides the logits; 1 on large images")
        freeze_norm: bool = Field(False, description="Keep BatchNorm's statistics as the base task left them")
        prototype_weight: float = Field(10, ge=0, description="Weight of the cross-entropy on old prototypes")
        distillation_weight: float = Field(10, ge=0, description="Weight of the feature distillation")

    spec: Spec
    distils = True

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        adam = {"optimizer": "adam", "lr": 1e-3, "weight_decay": 2e-4, "batch_size": 64}
        # The prototype loss outweighs the new classes' loss, which wins only after thousands of steps.
        later = adam | {"min_steps": 2000}
        if info.is_large:
            return {
                "method.temperature": 1,
                **make_augmentation_settings(info),
                **make_schedule_settings("base", epochs=160, drops=(80, 120, 150), lr=0.1, batch_size=64),
                **make_schedule_settings("later", epochs=100, drops=(45, 90), **later),
            }
        small = (
            make_augmentation_settings(info, brightness=BRIGHTNESS)
            if info.image_size <= 32
            else make_augmentation_settings(info, crop=False)
        )
        base = make_schedule_settings("base", epochs=101, drops=(45, 90), **adam)
        return small | base | make_schedule_settings("later", epochs=101, drops=(45, 90), **later)

    @property
    def temperature(self) -> float:
        """That of the current task. It is first asked for while the method is being built."""
        return self.spec.temperature if getattr(self, "teacher", None) else self._base_temperature

    @property
    def _base_temperature(self) -> float:
        # Under SGD a temperature would make the steps far too large, and PASS itself drops it there.
        return self.spec.temperature if self.recipe.base.optimizer == "adam" else 1.0

    def build(self) -> None:
        self.prototypes = Prototypes(self.backbone.feature_dim)

    def grow(self, task: Task) -> None:
        super().grow(task)
        if task.index == 1:
            # The base classes keep their probabilities if the temperature changes.
            for parameter in self.head.old.parameters():
                parameter.data *= self.spec.temperature / self._base_temperature

    def plan(self, task: Task) -> Iterator[Stage]:
        yield from self.make_training_stages(task)
        yield Compute("prototypes", lambda: self.fit_classifier(task.data.map(self.embed), task.data.labels))

    def make_training_stages(self, task: Task) -> Iterator[Stage]:
        yield self.make_training_stage(task, freeze_norm=self.spec.freeze_norm)

    def fit_classifier(self, features: Tensor, labels: Tensor) -> None:
        self.prototypes.add(features, labels)

    def compute_prototype_logits(self, means: Tensor, labels: Tensor) -> Tensor:
        return self.head(means)

    def loss(self, batch: Batch) -> Terms:
        distillation = frobenius_distillation(batch.features, batch.teacher.features)
        return self.objective().loss(batch) | {
            "prototypes": self.prototype_loss(),
            "distillation": self.spec.distillation_weight * distillation,
        }

    def prototype_loss(self) -> Tensor:
        means, labels = self.prototypes.sample(self.recipe.later.batch_size)
        logits = self.compute_prototype_logits(means, labels) / self.temperature
        return self.spec.prototype_weight * F.cross_entropy(logits, self.head.outputs_per_class * labels)
