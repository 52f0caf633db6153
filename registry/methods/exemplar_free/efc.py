from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.optimizer import ParameterGroup
from cilx.engine.stages import Compute, Features, Stage
from cilx.nn.backbone import Backbone
from cilx.nn.heads import Head, LinearHead
from cilx.nn.losses import local_cross_entropy
from cilx.nn.network import Batch, Terms
from cilx.nn.objectives import Objective
from cilx.nn.prototypes import Prototypes, compute_covariance, split_by_class
from cilx.specs import DataInfo, Schedule, Settings

from ...recipes import make_augmentation_settings, make_schedule_settings
from .cold_start import ROTATION, ColdStartMethod, sample_gaussian

_COVARIANCE_RIDGE = 1e-5
_BALANCED_BATCH_SIZE = 256


def compute_feature_matrix(features: Tensor, weights: Tensor) -> Tensor:
    """E: the mean over [N, D] `features` of W' (diag(p) - p p') W, for [C, D] `weights` W and their softmax p."""
    exact_weights = weights.cpu().double()
    probabilities = (features.cpu().double() @ exact_weights.T).softmax(dim=1)
    fisher = probabilities.mean(0).diag() - probabilities.T @ probabilities / len(features)
    return (exact_weights.T @ fisher @ exact_weights).to(features)


def compute_elastic_loss(changes: Tensor, matrix: Tensor, weight: float, damping: float) -> Tensor:
    """The mean of d' (weight E + damping I) d over the rows d of [B, D] `changes`."""
    return ((weight * changes @ matrix + damping * changes) * changes).sum(1).mean()


def estimate_drift(means: Tensor, old_features: Tensor, new_features: Tensor, matrix: Tensor, sigma: float) -> Tensor:
    """[C, D]: for each mean, the features' changes weighted by their old proximity to it under the metric `matrix`."""
    proximities = torch.stack([-((offsets := old_features - mean) @ matrix * offsets).sum(1) for mean in means])
    minimum, maximum = proximities.aminmax()
    scaled = (proximities - minimum) / (maximum - minimum).clamp(min=torch.finfo(means.dtype).tiny)
    return (scaled / (2 * sigma**2)).softmax(dim=1) @ (new_features - old_features)


class RotationBiasHead(LinearHead):
    """Only the rotation outputs have a bias."""

    @property
    def bias(self) -> Tensor:
        bias = super().bias
        return bias * (torch.arange(self.outputs_per_class, device=bias.device) > 0)


@dataclass(frozen=True)
class EfcObjective(Objective):
    def build_head(self, backbone: Backbone) -> Head:
        return RotationBiasHead(backbone.feature_dim, self.views_per_image)


@catalog.method("efc++")
class Efc(ColdStartMethod):
    """EFC++ (Magistri et al., 2025): hold the feature directions that matter, then rebalance the head on Gaussians."""

    class Spec(ColdStartMethod.Spec):
        rotation: bool = Field(True, description=ROTATION)
        weight: float = Field(10, ge=0, description="Lambda, the weight of the empirical feature matrix")
        damping: float = Field(0.1, ge=0, description="Eta, the weight of the plain squared feature change")
        sigma: float = Field(0.2, ge=1e-6, description="Width of the kernel that estimates the drift of old means")
        head_lr_scale: float = Field(1, gt=0, le=1e6, description="Factor on the later rate of the new head")
        balanced_epochs: int = Field(50, ge=1, le=100_000, description="Epochs that rebalance the head")
        balanced_lr: float = Field(1e-3, gt=0, le=1e30, description="SGD's rate for the rebalancing")
        balanced_min_steps: int = Field(1000, ge=0, le=10**7, description="A small task repeats passes to reach this")

    spec: Spec
    feature_matrix: Tensor
    factors: Tensor
    image_counts: Tensor
    # After slim's few steps the new head is nearly untrained, so the rebalancing needs a higher rate.
    recipe_settings: ClassVar[dict[str, Settings]] = {
        "slim": {"method.augment": False, "method.balanced_epochs": 20, "method.balanced_lr": 0.01}
    }

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        adam: Settings = {"epochs": 100, "optimizer": "adam", "weight_decay": 2e-4, "batch_size": 64}
        settings = make_augmentation_settings(info) | make_schedule_settings("later", drops=(), lr=1e-4, **adam)
        if info.is_large:
            settings |= {"recipe.later.lr": 1e-5, "method.head_lr_scale": 10}
            return settings | make_schedule_settings("base", epochs=160, drops=(80, 120, 150), lr=0.1, batch_size=64)
        if info.natural and info.image_size <= 32:
            # The authors' smallest crop is 0.08 of the padded 40 x 40 image.
            settings["recipe.augment.crop_area"] = 0.125
        return settings | make_schedule_settings("base", drops=(45, 90), lr=1e-3, **adam)

    def objective(self) -> Objective:
        return EfcObjective(rotation=self.spec.rotation)

    def build(self) -> None:
        super().build()
        feature_dim = self.backbone.feature_dim
        self.prototypes = Prototypes(feature_dim)
        self.register_buffer("feature_matrix", torch.zeros(feature_dim, feature_dim))
        # Covariances never move and are only sampled from, so their Cholesky factors are stored in their place.
        self.register_buffer("factors", torch.empty(0, feature_dim, feature_dim))
        self.register_buffer("image_counts", torch.empty(0, dtype=torch.long))

    def plan(self, task: Task) -> Iterator[Stage]:
        if task.index == 0:
            yield self.make_training_stage(task)
        else:
            # Parameters in place of modules leave the whole backbone in evaluation mode.
            trainable: list[nn.Module | nn.Parameter] = [*self._list_trainable_parameters(), self.head.new]
            groups = [ParameterGroup([self.head.new], lr_scale=self.spec.head_lr_scale)]
            yield self.make_training_stage(task, trainable, expand=None, groups=groups)
            yield Compute("drift", self._move_means, forward_count=2 * len(task.data))
            yield self._make_balanced_stage(task)
        yield Compute("statistics", self._add_statistics)

    def loss(self, batch: Batch) -> Terms:
        changes = batch.features - batch.teacher.features
        return {
            "ce": local_cross_entropy(batch.logits, batch.labels, self.task.old_class_count),
            "elastic": compute_elastic_loss(changes, self.feature_matrix, self.spec.weight, self.spec.damping),
        }

    def _list_trainable_parameters(self) -> list[nn.Parameter]:
        modules = (module for module in self.backbone.modules() if not isinstance(module, _BatchNorm))
        return [parameter for module in modules for parameter in module.parameters(recurse=False)]

    def _move_means(self) -> None:
        old_features, new_features = self.map_views(self.embed_pairs).unbind(1)
        means = self.prototypes.means
        means += estimate_drift(means, old_features, new_features, self.feature_matrix, self.spec.sigma)

    def _make_balanced_stage(self, task: Task) -> Stage:
        spec, means = self.spec, self.prototypes.means
        labels = torch.cat([task.data.labels, torch.repeat_interleave(self.image_counts[: task.old_class_count].cpu())])
        schedule = Schedule(
            epochs=spec.balanced_epochs,
            min_steps=spec.balanced_min_steps,
            lr=spec.balanced_lr,
            batch_size=_BALANCED_BATCH_SIZE,
            decay="steps",
        )
        return self.make_feature_stage(
            "balanced",
            Features(means.new_empty(len(labels), means.shape[1]), labels, len(task.data) * spec.augment),
            schedule,
            self.embed,
            self._draw_old_features,
            loss=lambda batch: {"ce": F.cross_entropy(batch.logits, batch.labels)},
            trainable=[self.head],
        )

    def _draw_old_features(self) -> Tensor:
        """As many of each class as it had images, in the order of the labels."""
        gaussians = zip(self.prototypes.means, self.factors, self.image_counts.tolist(), strict=True)
        return torch.cat([sample_gaussian(mean, factor, count) for mean, factor, count in gaussians])

    def _add_statistics(self) -> None:
        features, labels = self.map_views(self.embed), self.task.data.labels
        self.feature_matrix = compute_feature_matrix(features, self.head.weight[:, 0])
        self.prototypes.add(features, labels)
        classes = split_by_class(features, labels)
        ridge = _COVARIANCE_RIDGE * torch.eye(features.shape[1], dtype=torch.float64)
        factors = torch.stack([torch.linalg.cholesky(compute_covariance(rows) + ridge) for rows in classes])
        self.factors = torch.cat([self.factors, factors.to(features)])
        self.image_counts = torch.cat([self.image_counts, self.image_counts.new_tensor(list(map(len, classes)))])
