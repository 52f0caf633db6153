from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.stages import Stage
from cilx.engine.task_layout import TaskLayout
from cilx.nn.adapters import AdapterSet
from cilx.nn.heads import CosineHead
from cilx.nn.network import Batch, Terms
from cilx.specs import ComponentSpec, DataInfo, Settings

from ..pretrained.transformer_method import TransformerMethod, make_tuning_settings
from .random_features import RandomFeatureRidge

RIDGES = [10.0**exponent for exponent in range(-8, 9)]
_FIT_FRACTION = 0.8
_MAX_SEARCH_IMAGE_COUNT = 25_000
_MIN_RELATIVE_RIDGE = 1e-13
"""Times the trace of H'H. A smaller ridge is below that matrix's rounding error, and its factorisation can fail."""


def compute_validation_errors(hidden: Tensor, targets: Tensor, fit_count: int, ridges: Sequence[float]) -> Tensor:
    """For each ridge, the squared error on the later rows of a fit to the first `fit_count`.

    One eigendecomposition, of the smaller of HH' and H'H, serves every ridge.
    """
    fitted, held_out = hidden[:fit_count], hidden[fit_count:]
    if fit_count <= hidden.shape[1]:
        values, vectors = torch.linalg.eigh(fitted @ fitted.T)
        left, right = held_out @ fitted.T @ vectors, vectors.T @ targets[:fit_count]
    else:
        values, vectors = torch.linalg.eigh(fitted.T @ fitted)
        left, right = held_out @ vectors, vectors.T @ (fitted.T @ targets[:fit_count])
    predictions = (left @ (right / (values.clamp(min=0)[:, None] + ridge)) for ridge in ridges)
    return torch.stack([F.mse_loss(predicted, targets[fit_count:]) for predicted in predictions])


@catalog.method("ranpac")
class RanPac(RandomFeatureRidge, TransformerMethod):
    """RanPAC (McDonnell et al., 2023): adapters tuned in the first task, then ridge regression on random features."""

    class Spec(ComponentSpec):
        tuning: Literal["adapter", "none"] = Field("adapter", description="What the first task trains")
        width: int = Field(64, ge=1, le=4096, description="Width of an adapter's bottleneck")
        expansion: int = Field(
            10_000, ge=0, le=32_768, description="Random features, or 0 for none; the state grows as their square"
        )
        ridge: float | None = Field(None, gt=0, description="By default chosen in each task, on a fifth of its images")

    spec: Spec
    recipe_settings: ClassVar[dict[str, Settings]] = {"slim": {"backbone.name": "vit-slim", "method.expansion": 512}}

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        # The authors do not crop CIFAR-100's test images.
        return make_tuning_settings(20, 48, lr=0.01) | ({} if info.is_large else {"backbone.crop_fraction": 1})

    @classmethod
    def trains_on_pretrained_weights(cls, spec: Any) -> bool:
        return spec.tuning != "none"

    def build(self) -> None:
        self.register_projection(torch.randn(self.backbone.feature_dim, self.spec.expansion))
        if self.spec.tuning == "adapter":
            self.require_transformer(remedy=", or --set method.tuning=none")
            self.adapters = AdapterSet(self.backbone, self.spec.width)
            self.tuning_head = CosineHead(self.backbone.feature_dim)

    def check(self, layout: TaskLayout) -> None:
        if self.spec.tuning == "adapter":
            super().check(layout)

    def grow(self, task: Task) -> None:
        super().grow(task)
        if task.index == 0 and self.spec.tuning == "adapter":
            self.tuning_head.grow(task.new_class_count)

    def list_trainable(self) -> Sequence[nn.Module | nn.Parameter]:
        return [self.adapters, self.tuning_head]

    def make_first_task_stages(self, task: Task) -> Iterator[Stage]:
        if self.spec.tuning == "adapter":
            return TransformerMethod.plan(self, task)
        return super().make_first_task_stages(task)

    def loss(self, batch: Batch) -> Terms:
        return {"ce": F.cross_entropy(self.tuning_head(self.embed(batch.images)), batch.labels)}

    def embed(self, images: Tensor) -> Tensor:
        return self.adapters(self.backbone, images) if self.spec.tuning == "adapter" else super().embed(images)

    def describe_embedding(self) -> Settings | None:
        # Tuned adapters are particular to one run.
        return None if self.spec.tuning == "adapter" else {}

    def fit_classifier(self, features: Tensor, labels: Tensor) -> None:
        self.accumulate_sums(features, labels)
        if not self.is_scored:
            return
        ridge = self.spec.ridge or self._select_ridge(features, labels)
        ridge = max(ridge, _MIN_RELATIVE_RIDGE * float(self.gram.trace()))
        self.log_metric("ridge", ridge)
        regularized_gram = self.gram.clone()
        regularized_gram.diagonal().add_(ridge)
        self.solve_weights(regularized_gram)

    def _select_ridge(self, features: Tensor, labels: Tensor) -> float:
        order = torch.randperm(len(labels))[:_MAX_SEARCH_IMAGE_COUNT]
        hidden = self._expand(features[order]).double()
        targets = F.one_hot(labels[order] - self.task.old_class_count).to(hidden)
        return RIDGES[int(compute_validation_errors(hidden, targets, int(_FIT_FRACTION * len(order)), RIDGES).argmin())]
