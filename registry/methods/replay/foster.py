from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.stages import Compute, Fit, Stage
from cilx.nn.heads import LinearHead
from cilx.nn.losses import softmax_distillation
from cilx.nn.network import Batch, Network, Terms
from cilx.specs import ComponentSpec, DataInfo, Settings

from ...recipes import BRIGHTNESS, make_augmentation_settings, make_schedule_settings
from .replay import Replay


def compute_class_weights(image_counts: Tensor, beta: float) -> Tensor:
    """[classes] inverse effective numbers of samples, (1 - beta) / (1 - beta^n), scaled to mean 1."""
    weights = (1 - beta) / (1 - beta ** image_counts.double())
    return (weights / weights.mean()).float()


def balanced_distillation(logits: Tensor, teacher_logits: Tensor, weights: Tensor, temperature: float) -> Tensor:
    """Distillation to the teacher's probabilities times the [classes] `weights`, renormalised."""
    return softmax_distillation(logits, teacher_logits + temperature * weights.log(), temperature)


def get_default_beta(base_class_count: int, task: Task) -> float:
    """The boosting beta of the authors' CIFAR-100 configuration with the nearest task sizes."""
    size = task.new_class_count
    if base_class_count >= 2 * size:
        return 0.94 if size > 2 else 0.95
    first, decrement = (0.97, 0.01) if size >= 20 else (0.98, 0.005) if size >= 10 else (0.96, 0)
    return max(0.94, first - decrement * (task.index - 1))


class BoostedNetwork(Network):
    """The previous task's network, and what boosting adds to it. None of it is needed by the next task."""

    boosting_weights: Tensor
    compression_weights: Tensor

    def __init__(self, previous: Network, new_class_count: int) -> None:
        super().__init__(deepcopy(previous.backbone), deepcopy(previous.head))
        feature_dim, class_count = self.backbone.feature_dim, len(self.head.weight) + new_class_count
        self.booster = deepcopy(self.backbone)
        self.boosted_head = deepcopy(self.head)
        self.boosted_head.grow(new_class_count)
        self.boosted_head.widen(feature_dim)
        self.auxiliary_head = LinearHead(feature_dim)
        self.auxiliary_head.grow(class_count)
        self.register_buffer("boosting_weights", torch.ones(class_count))
        self.register_buffer("compression_weights", torch.ones(class_count))

    def embed(self, images: Tensor) -> Tensor:
        return torch.cat([self.backbone(images).features, self.booster(images).features], dim=1)

    def classify(self, features: Tensor) -> Tensor:
        return self.boosted_head(features)


@catalog.method("foster")
class Foster(Replay):
    """FOSTER (Wang et al., 2022): boost with a second backbone, then compress both into one."""

    class Spec(ComponentSpec):
        boosting_beta: float | None = Field(
            None, ge=0, lt=1, description="Beta of the weights that divide the logits; by default from the task sizes"
        )
        compression_beta: float = Field(0.97, ge=0, lt=1, description="Beta of the class weights in compression")
        compression_ratio: float = Field(0.765, gt=0, le=100, description="Compression epochs per boosting epoch")
        compression_weight: float = Field(1, gt=0, description="Weight of the compression loss; 4 under slim")
        temperature: float = Field(2, gt=0, description="Temperature of both distillations")
        predictor: Literal["student", "boosted"] = Field(
            "student", description="The compressed network, or the two-backbone one that the published figures score"
        )

    spec: Spec
    teacher: BoostedNetwork
    distils = True
    # The temperature squared. With the authors' weight of 1, a few hundred steps leave the student underfitted.
    recipe_settings: ClassVar[dict[str, Settings]] = {"slim": {"method.compression_weight": 4}}

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        settings = super().defaults(info)
        if info.image_size <= 32:
            settings["backbone.name"] = "resnet32"
            settings |= make_augmentation_settings(info, brightness=BRIGHTNESS, auto_augment="cifar10", cutout=16)
        else:
            settings |= make_augmentation_settings(info, brightness=BRIGHTNESS, auto_augment="imagenet")
        batch_size = 256 if info.is_large else 128
        settings |= make_schedule_settings("base", epochs=200, lr=0.1, batch_size=batch_size)
        settings |= make_schedule_settings("later", epochs=170, lr=0.1, batch_size=batch_size)
        return settings | ({"method.boosting_beta": 0.97} if info.is_large else {})

    def grow(self, task: Task) -> None:
        if task.index:
            self.teacher = BoostedNetwork(self, task.new_class_count)
        else:
            self._base_class_count = task.new_class_count
        self.head.grow(task.new_class_count)

    def plan(self, task: Task) -> Iterator[Stage]:
        if not task.index:
            yield from super().plan(task)
            return
        teacher = self.teacher
        # `backbone` is the new branch here, so that add-ons see its features. It then becomes the student.
        boosting = self.make_training_stage(task, [self.backbone, teacher.boosted_head, teacher.auxiliary_head])
        assert isinstance(boosting, Fit)
        yield Compute("weights", lambda: self._prepare_boosting(boosting.data.labels.bincount()))
        yield boosting
        yield Compute("student", self._initialize_student)
        epochs = max(1, round(self.spec.compression_ratio * boosting.schedule.epochs))
        yield replace(
            boosting,
            name="compression",
            schedule=boosting.schedule.model_copy(update={"epochs": epochs, "weight_decay": 0}),
            loss=self._compute_compression_loss,
            trainable=[self.backbone, self.head],
            is_main=False,
        )
        quota = self.memory.spec.get_quota(task.seen_class_count)
        yield Compute("exemplars", lambda: self.memory.add(task.data, quota, teacher.embed))

    def loss(self, batch: Batch) -> Terms:
        teacher = self.teacher
        logits = teacher.boosted_head(torch.cat([batch.teacher.features, batch.features], dim=1))
        return {
            "ce": F.cross_entropy(logits / teacher.boosting_weights, batch.labels),
            "auxiliary": F.cross_entropy(teacher.auxiliary_head(batch.features), batch.labels),
            "distillation": softmax_distillation(logits, batch.teacher.logits, self.spec.temperature),
        }

    def embed(self, images: Tensor) -> Tensor:
        return self.teacher.embed(images) if self._is_boosted else super().embed(images)

    def classify(self, features: Tensor) -> Tensor:
        return self.teacher.classify(features) if self._is_boosted else super().classify(features)

    @property
    def _is_boosted(self) -> bool:
        return self.spec.predictor == "boosted" and self.task.index > 0

    def _prepare_boosting(self, image_counts: Tensor) -> None:
        spec, teacher = self.spec, self.teacher
        beta = get_default_beta(self._base_class_count, self.task) if spec.boosting_beta is None else spec.boosting_beta
        teacher.boosting_weights.copy_(compute_class_weights(image_counts, beta))
        teacher.compression_weights.copy_(compute_class_weights(image_counts, spec.compression_beta))
        teacher.boosted_head.reset(self.task.old_class_count, self.backbone.feature_dim)

    def _initialize_student(self) -> None:
        self.teacher.booster.load_state_dict(self.backbone.state_dict())
        self.backbone.load_state_dict(self.teacher.backbone.state_dict())

    def _compute_compression_loss(self, batch: Batch) -> Terms:
        teacher = self.teacher
        features = torch.cat([batch.teacher.features, batch.extract(teacher.booster).features], dim=1)
        loss = balanced_distillation(
            batch.logits, teacher.boosted_head(features), teacher.compression_weights, self.spec.temperature
        )
        return {"distillation": self.spec.compression_weight * loss}
