from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.engine.frozen import FrozenMethod
from cilx.errors import UserError
from cilx.nn.objectives import Objective
from cilx.nn.rotation import ROTATION_COUNT
from cilx.specs import ComponentSpec, Settings

from .low_rank_gaussians import BaseTaskGaussians, PooledGaussians

_EMBEDDING_FIELDS = {"views", "stages", "grid", "mirror", "expansion"}
_MAX_FILTERED_SIDE = 8
"""A larger map is pooled to this side before the random filters, which bounds their cost at any image size."""


def pool_filter_responses(stage: Tensor, filters: Tensor) -> Tensor:
    """[B, F]: the spatial mean of the rectified responses of a [B, C, H, W] `stage` to [channels, F] `filters`.

    Unlike the channels' means, these depend on which channels are active together.
    """
    positions = F.adaptive_avg_pool2d(stage.float(), min(_MAX_FILTERED_SIDE, stage.shape[-1])).flatten(2).mT
    directions = F.normalize(filters[: stage.shape[1]], dim=0)
    return (positions[..., : len(directions)] @ directions).relu_().mean(1)


@catalog.method("strata")
class Strata(FrozenMethod):
    """cilx's own: low-rank Gaussians on every stage of a frozen rotation base, expanded by random filters."""

    class Spec(ComponentSpec):
        views: int = Field(1, ge=1, le=ROTATION_COUNT, description="Quarter turns of each image that are joined")
        stages: int = Field(4, ge=1, le=12, description="At most this many stages or blocks, counted from the last")
        grid: int = Field(1, ge=1, le=4, description="Each stage of a ResNet is pooled to this many cells a side")
        expansion: int = Field(512, ge=0, le=4096, description="Random filters on each ResNet stage but the last")
        rank: int = Field(64, ge=0, le=1024, description="Directions kept per class; at most a quarter of its images")
        mixing: float = Field(0.1, ge=0, lt=1, description="Weight of a class's own covariance against the shared")
        ridge: float | None = Field(
            None, gt=0, description="Added to the shared covariance, times its mean variance; by default from the sizes"
        )
        mirror: bool = Field(True, description="Average each view with its mirror image, at twice the cost")
        shared_covariance: Literal["all", "base"] = Field("all", description="Of all classes seen, or the base task's")

    spec: Spec
    filters: Tensor
    recipe_settings: ClassVar[dict[str, Settings]] = {
        # One pass, as the other methods on pretrained weights take.
        "pretrained": {"method.mirror": False, "method.stages": 6, "method.ridge": 0.3}
    }

    def objective(self) -> Objective:
        return Objective(rotation=True)

    def build(self) -> None:
        spec, block_count = self.spec, self.backbone.block_count
        if not (block_count or self.backbone.has_maps):
            raise UserError("strata works on the stages of a ResNet or the blocks of a ViT. Choose one as --backbone.")
        if block_count and spec.grid > 1:
            raise UserError(f"method.grid={spec.grid} applies to a ResNet only. Set method.grid=1.")
        if spec.expansion and not block_count:
            # Independent of the run's seed, so that seeds share the cached features of pretrained weights.
            generator = torch.Generator().manual_seed(0)
            self.register_buffer("filters", torch.randn(self.backbone.feature_dim, spec.expansion, generator=generator))
        classifier = PooledGaussians if spec.shared_covariance == "all" else BaseTaskGaussians
        self.gaussians = classifier(spec.rank, spec.mixing, spec.ridge)

    def describe_embedding(self) -> Settings:
        return self.spec.model_dump(include=_EMBEDDING_FIELDS)

    def embed(self, images: Tensor) -> Tensor:
        sides = [images, images.flip(3)] if self.spec.mirror else [images]
        views = [torch.stack([self._pool(side, turns) for side in sides]).mean(0) for turns in range(self.spec.views)]
        joined = torch.cat(views, dim=1)
        return F.normalize(joined if self.backbone.block_count else joined.sqrt())

    def fit_classifier(self, features: Tensor, labels: Tensor) -> None:
        fit = self.gaussians.add if self.is_scored else self.gaussians.accumulate
        fit(features, labels)

    def classify(self, features: Tensor) -> Tensor:
        return self.gaussians.scores(features)

    def _pool(self, images: Tensor, turns: int) -> Tensor:
        images = images.rot90(turns, (2, 3))
        if self.backbone.block_count:
            return self._pool_blocks(images)
        maps = self.backbone(images).maps[-self.spec.stages :]
        parts = [F.adaptive_avg_pool2d(F.relu(stage).float(), self.spec.grid).flatten(1) for stage in maps]
        if self.spec.expansion and not turns:
            parts += [pool_filter_responses(stage, self.filters) for stage in maps[:-1]]
        return torch.cat(parts, dim=1)

    def _pool_blocks(self, images: Tensor) -> Tensor:
        blocks = range(self.backbone.block_count)[-self.spec.stages :]
        class_tokens = self.backbone.pool_blocks(images, blocks)[:, :, 0]
        return F.normalize(class_tokens, dim=2).flatten(1)
