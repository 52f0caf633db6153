from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

from cilx import catalog
from cilx.nn.losses import local_cross_entropy
from cilx.nn.network import Batch, Terms
from cilx.nn.transformer import Insertions
from cilx.specs import ComponentSpec, DataInfo, Settings

from .transformer_method import TransformerMethod, make_tuning_settings, select_rows


def select_by_vote(selected: Tensor, pool_size: int) -> Tensor:
    """Replace every row of [B, K] indices by the K most frequent ones."""
    counts = (selected[..., None] == torch.arange(pool_size, device=selected.device)).sum((0, 1))
    return counts.argsort(descending=True, stable=True)[: selected.shape[1]].expand_as(selected)


@catalog.method("l2p")
class L2P(TransformerMethod):
    """L2P (Wang et al., 2022): each image selects input prompts from a pool, on a frozen ViT."""

    class Spec(ComponentSpec):
        pool_size: int = Field(10, ge=1, le=1024, description="Prompts in the pool, each with a key")
        length: int = Field(5, ge=1, le=256, description="Tokens per prompt")
        top_k: int = Field(5, ge=1, description="Prompts selected per image")
        key_weight: float = Field(0.1, ge=0, description="Weight of the selected keys' cosines to the query")
        training_vote: bool = Field(True, description="In training, a batch uses its most frequently selected prompts")

        @model_validator(mode="after")
        def _check_top_k(self) -> Self:
            if self.top_k > self.pool_size:
                raise ValueError(f"top_k={self.top_k} exceeds pool_size={self.pool_size}")
            return self

    spec: Spec

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        # LAMDA-PILOT's, for ImageNet-R and for CIFAR-100.
        epochs, batch_size = (10, 32) if info.is_large else (5, 16)
        return make_tuning_settings(epochs, batch_size, optimizer="adam", lr=0.001875, weight_decay=0, drops=())

    def build(self) -> None:
        self.require_transformer()
        pool_size, feature_dim = self.spec.pool_size, self.backbone.feature_dim
        self.prompts = nn.Parameter(torch.empty(pool_size, self.spec.length, feature_dim).uniform_(-1, 1))
        self.keys = nn.Parameter(torch.empty(pool_size, feature_dim).uniform_(-1, 1))

    def list_trainable(self) -> Sequence[nn.Module | nn.Parameter]:
        return [self.prompts, self.keys, self.head.new]

    def loss(self, batch: Batch) -> Terms:
        selected = self._select_prompts(batch.features)
        if self.spec.training_vote:
            selected = select_by_vote(selected, self.spec.pool_size)
        logits = self.head(self._embed_with_prompts(batch.images, selected))
        cosines = select_rows(F.normalize(self.keys), selected) @ F.normalize(batch.features)[:, :, None]
        return {
            "ce": local_cross_entropy(logits, batch.labels, self.task.old_class_count),
            "key": -self.spec.key_weight * cosines.sum() / len(cosines),
        }

    def embed(self, images: Tensor) -> Tensor:
        return self._embed_with_prompts(images, self._select_prompts(self.backbone(images).features))

    def _select_prompts(self, queries: Tensor) -> Tensor:
        return (queries @ F.normalize(self.keys).T).topk(self.spec.top_k).indices

    def _embed_with_prompts(self, images: Tensor, selected: Tensor) -> Tensor:
        prompts = select_rows(self.prompts, selected).flatten(1, 2)
        return self.backbone.compute_tokens(images, Insertions(prompts), 1 + prompts.shape[1])[:, 1:].mean(1)
