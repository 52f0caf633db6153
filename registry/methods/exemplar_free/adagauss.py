from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.optimizer import ParameterGroup
from cilx.engine.stages import Compute, Fit, Stage
from cilx.engine.task_layout import TaskLayout
from cilx.nn.backbone import Backbone
from cilx.nn.heads import Head, LinearHead
from cilx.nn.network import Batch, Terms
from cilx.nn.objectives import Objective
from cilx.nn.prototypes import Prototypes, compute_covariance, split_by_class
from cilx.specs import DataInfo, Schedule, Settings

from ...recipes import make_augmentation_settings, make_schedule_settings
from .cold_start import ROTATION, ColdStartMethod, discard_parameters, make_full_batches, sample_gaussian

_MILESTONES = (0.3, 0.6, 0.9)
_ADAPTER_BATCH_SIZE = 256
_MIN_VARIANCE = 1e-12
_clip_gradients = partial(nn.utils.clip_grad_norm_, max_norm=1)


def compute_cholesky_factor(covariance: Tensor, ridge: float) -> Tensor:
    """The variances are raised by the fraction `ridge`, so that a singular `covariance` has a factor too."""
    return torch.linalg.cholesky_ex(covariance + (ridge * covariance.diag() + _MIN_VARIANCE).diag()).L


def compute_anti_collapse_loss(features: Tensor) -> Tensor:
    """Minus the mean Cholesky diagonal, capped at 1, of the covariance of [B, D] `features`. B - 1 bounds its rank."""
    covariance = compute_covariance(features[:, : max(len(features) - 1, 1)])
    return -compute_cholesky_factor(covariance, 1e-4).diag().clamp(max=1).mean()


def compute_precisions(covariances: Tensor, shrinkage: float) -> Tensor:
    """The inverse correlation matrices of [C, D, D] `covariances` plus `shrinkage` times their mean variance."""
    variances = covariances.diagonal(dim1=1, dim2=2)
    added = (shrinkage * variances.mean(1, keepdim=True) + _MIN_VARIANCE).expand_as(variances)
    deviations = (variances + added).sqrt()
    return torch.linalg.inv((covariances + added.diag_embed()) / deviations[:, :, None] / deviations[:, None])


class BottleneckHead(LinearHead):
    """A bottleneck that persists, then the logits of the current task's classes only."""

    def __init__(self, input_dim: int, feature_dim: int, outputs_per_class: int) -> None:
        super().__init__(feature_dim, outputs_per_class)
        self.bottleneck = nn.Linear(input_dim, feature_dim)

    def grow(self, classes: int) -> None:
        self.old, self.new = self.initialize_weights(0), self.initialize_weights(classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.compute_logits(self.bottleneck(features))

    def compute_logits(self, reduced_features: Tensor) -> Tensor:
        return super().forward(reduced_features)


@dataclass(frozen=True)
class BottleneckObjective(Objective):
    feature_dim: int = 64

    def build_head(self, backbone: Backbone) -> Head:
        return BottleneckHead(backbone.feature_dim, self.feature_dim, self.views_per_image)


@catalog.method("adagauss")
class AdaGauss(ColdStartMethod):
    """AdaGauss (Rypeść et al., 2024): a Gaussian per class in a small feature space, moved by a learned adapter."""

    class Spec(ColdStartMethod.Spec):
        rotation: bool = Field(True, description=ROTATION)
        feature_dim: int = Field(64, ge=2, le=4096, description="S, the size of the bottleneck")
        hidden_dim: int = Field(2048, ge=1, le=65_536, description="Hidden units of the distiller and the adapter")
        weight: float = Field(10, ge=0, description="Lambda, the weight of the distillation")
        anti_collapse_weight: float = Field(1, ge=0, description="Weight of the anti-collapse loss")
        detached_fraction: float = Field(0.01, ge=0, le=1, description="Share of the epochs that train no features")
        head_lr_scale: float = Field(1, gt=0, le=1e6, description="Factor on the later rate of all but the backbone")
        adapter_epochs: int = Field(100, ge=1, le=100_000, description="Epochs that fit the adapter")
        adapter_lr: float = Field(0.01, gt=0, le=1e30, description="SGD's initial rate for the adapter")
        adapter_min_steps: int = Field(1000, ge=0, le=10**7, description="A small task repeats passes to reach this")
        sample_count: int = Field(10_000, ge=2, le=10**6, description="Samples that move each old Gaussian")
        shrinkage: float = Field(3, gt=0, description="Mean variances added to a covariance's diagonal for scoring")

    spec: Spec
    head: BottleneckHead
    covariances: Tensor
    step_count: Tensor
    # In slim's few steps, the paper's weight and rates leave new classes unlearned. Its batch exceeds feature_dim.
    recipe_settings: ClassVar[dict[str, Settings]] = {
        "slim": {
            "method.augment": False,
            "method.feature_dim": 32,
            "method.hidden_dim": 512,
            "method.weight": 1,
            "method.head_lr_scale": 10,
            "method.adapter_epochs": 10,
            "method.adapter_lr": 0.1,
        }
    }

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        schedule: Settings = {"epochs": 200, "decay": "steps", "milestones": _MILESTONES}
        return {
            **make_augmentation_settings(info, auto_augment="trivial" if info.image_size <= 32 else "off"),
            **make_schedule_settings("base", lr=0.1, batch_size=64, **schedule),
            **make_schedule_settings("later", lr=0.01, batch_size=256, **schedule),
        }

    def objective(self) -> Objective:
        return BottleneckObjective(rotation=self.spec.rotation, feature_dim=self.spec.feature_dim)

    def build(self) -> None:
        super().build()
        self.prototypes = Prototypes(self.spec.feature_dim)
        self.register_buffer("covariances", torch.empty(0, self.spec.feature_dim, self.spec.feature_dim))
        self.register_buffer("step_count", torch.zeros((), dtype=torch.long))
        self.projectors = nn.ModuleDict()

    def check(self, layout: TaskLayout) -> None:
        layout.require("adagauss", images=2)

    def drop_rotation_outputs(self) -> None:
        self.head.outputs_per_class = 1

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.step_count.zero_()
        outer, inner = self.spec.feature_dim, self.spec.hidden_dim
        for name in ("distiller", "adapter") if task.index else ():
            self.projectors[name] = nn.Sequential(nn.Linear(outer, inner), nn.GELU(), nn.Linear(inner, outer))

    def plan(self, task: Task) -> Iterator[Stage]:
        yield self._make_backbone_stage(task)
        if task.index:
            spec = self.spec
            schedule = Schedule(
                epochs=spec.adapter_epochs,
                min_steps=spec.adapter_min_steps,
                lr=spec.adapter_lr,
                batch_size=_ADAPTER_BATCH_SIZE,
                decay="steps",
                milestones=_MILESTONES,
            )
            trainable = [self.projectors["adapter"]]
            yield self.make_pair_stage(
                "adapter", schedule, loss=self._compute_adapter_loss, trainable=trainable, clip=_clip_gradients
            )
            yield Compute("drift", self._move_gaussians)
        yield Compute("statistics", self._add_gaussians)

    def embed(self, images: Tensor) -> Tensor:
        return self.head.bottleneck(super().embed(images))

    def embed_with_teacher(self, images: Tensor) -> Tensor:
        return self._reduce_teacher_features(super().embed_with_teacher(images))

    def classify(self, features: Tensor) -> Tensor:
        units, means = F.normalize(features), F.normalize(self.prototypes.means)
        gaussians = zip(means, compute_precisions(self.covariances, self.spec.shrinkage), strict=True)
        return -torch.stack([((units - mean) @ matrix * (units - mean)).sum(1) for mean, matrix in gaussians], dim=1)

    def _make_backbone_stage(self, task: Task) -> Fit:
        """Task 0 has the same loss and clipping as later tasks, so it is not the shared base model."""
        name, schedule = ("later", self.recipe.later) if task.index else ("base", self.recipe.base)
        schedule = schedule.model_copy(update={"epochs": schedule.count_epochs(len(task.data))})
        batch_count = -(-len(task.data) // schedule.batch_size)
        detached_step_count = int(self.spec.detached_fraction * schedule.epochs) * batch_count
        heads = [self.head, self.projectors["distiller"]] if task.index else [self.head]
        return Fit(
            name,
            task.data,
            schedule,
            partial(self._compute_backbone_loss, detached_step_count),
            [self.backbone, *heads],
            expand=None if task.index else self.objective().expand,
            sampler=make_full_batches,
            clip=_clip_gradients,
            after_step=lambda: self.step_count.add_(1),
            is_main=True,
            groups=[ParameterGroup(heads, lr_scale=self.spec.head_lr_scale if task.index else 1)],
        )

    def _compute_backbone_loss(self, detached_step_count: int, batch: Batch) -> Terms:
        features = self.head.bottleneck(batch.features)
        features = features.where(self.step_count >= detached_step_count, features.detach())
        terms = {
            "ce": F.cross_entropy(self.head.compute_logits(features), batch.labels - self.task.old_class_count),
            "anti_collapse": self.spec.anti_collapse_weight * compute_anti_collapse_loss(features),
        }
        if self.task.index:
            old_features = self._reduce_teacher_features(batch.teacher.features)
            terms["distillation"] = self.spec.weight * F.mse_loss(self.projectors["distiller"](features), old_features)
        return terms

    def _reduce_teacher_features(self, features: Tensor) -> Tensor:
        assert self.teacher is not None
        return cast("BottleneckHead", self.teacher.head).bottleneck(features)

    def _compute_adapter_loss(self, batch: Batch) -> Terms:
        old_features, new_features = batch.features.unbind(1)
        adapted = self.projectors["adapter"](old_features)
        anti_collapse = self.spec.anti_collapse_weight * compute_anti_collapse_loss(adapted)
        return {"mse": F.mse_loss(adapted, new_features), "anti_collapse": anti_collapse}

    def _move_gaussians(self) -> None:
        for mean, covariance in zip(self.prototypes.means, self.covariances, strict=True):
            factor = compute_cholesky_factor(covariance.cpu().double(), 1e-4).to(mean)
            samples = self.projectors["adapter"](sample_gaussian(mean, factor, self.spec.sample_count))
            mean.copy_(samples.mean(0))
            covariance.copy_(compute_covariance(samples))

    def _add_gaussians(self) -> None:
        data = self.task.data
        features, labels = data.map(self.embed), data.labels
        if self.recipe.augment.flip:
            features = torch.cat([features, data.map(lambda images: self.embed(images.flip(3)))])
            labels = labels.repeat(2)
        self.prototypes.add(features, labels)
        covariances = torch.stack([compute_covariance(rows) for rows in split_by_class(features, labels)])
        self.covariances = torch.cat([self.covariances, covariances.to(features)])
        discard_parameters(self.head.new, self.projectors)
