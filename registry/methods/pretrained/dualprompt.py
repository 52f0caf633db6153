from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.tasks import Task
from cilx.nn.losses import local_cross_entropy
from cilx.nn.network import Batch, Terms
from cilx.nn.transformer import Insertions
from cilx.specs import ComponentSpec, DataInfo, Listed, Settings

from .transformer_method import TransformerMethod, make_tuning_settings, select_rows


@catalog.method("dualprompt")
class DualPrompt(TransformerMethod):
    """DualPrompt (Wang et al., 2022): a shared prefix and one prefix per task in a frozen ViT's attention."""

    class Spec(ComponentSpec):
        general_blocks: Listed[int] = Field((0, 1), description="Blocks with the prefix that all tasks share")
        expert_blocks: Listed[int] = Field((2, 3, 4), min_length=1, description="Blocks with a prefix per task")
        general_length: int = Field(5, ge=1, le=256, description="Key rows, and value rows, of the general prefix")
        expert_length: int = Field(5, ge=1, le=256, description="Key rows, and value rows, of an expert prefix")
        key_weight: float = Field(0.1, ge=0, description="Weight of the task key's cosine to the query")

    spec: Spec

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        # LAMDA-PILOT's, for ImageNet-R and for CIFAR-100.
        return make_tuning_settings(
            10 if info.is_large else 5, 24, optimizer="adam", lr=0.001, weight_decay=0, drops=()
        )

    def build(self) -> None:
        self.require_transformer([*self.spec.general_blocks, *self.spec.expert_blocks])
        self.general = self._draw_parameter(len(self.spec.general_blocks), 2, self.spec.general_length)
        self.experts = nn.ParameterList()
        self.keys = nn.ParameterList()

    def grow(self, task: Task) -> None:
        super().grow(task)
        if task.index:
            self.experts.append(nn.Parameter(self.experts[-1].detach().clone()))
        else:
            self.experts.append(self._draw_parameter(len(self.spec.expert_blocks), 2, self.spec.expert_length))
        self.keys.append(self._draw_parameter())

    def list_trainable(self) -> Sequence[nn.Module | nn.Parameter]:
        return [self.general, self.experts[-1], self.keys[-1], self.head.new]

    def loss(self, batch: Batch) -> Terms:
        experts = self.experts[-1].expand(len(batch.images), -1, -1, -1, -1)
        logits = self.head(self._embed_with_experts(batch.images, experts))
        return {
            "ce": local_cross_entropy(logits, batch.labels, self.task.old_class_count),
            "key": -self.spec.key_weight * F.cosine_similarity(batch.features, self.keys[-1][None]).mean(),
        }

    def embed(self, images: Tensor) -> Tensor:
        selected = (self.backbone(images).features @ F.normalize(torch.stack(list(self.keys))).T).argmax(1)
        return self._embed_with_experts(images, select_rows(torch.stack(list(self.experts)), selected))

    def _embed_with_experts(self, images: Tensor, experts: Tensor) -> Tensor:
        """`experts` is [B, expert blocks, 2, length, feature_dim]."""
        general = self.general.expand(len(images), -1, -1, -1, -1)
        blocks = (*self.spec.general_blocks, *self.spec.expert_blocks)
        prefixes = dict(zip(blocks, (*general.unbind(1), *experts.unbind(1)), strict=True))
        return self.backbone.compute_tokens(images, Insertions(prefixes=prefixes))[:, 0]

    def _draw_parameter(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(torch.empty(*shape, self.backbone.feature_dim).uniform_(-1, 1))
