from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.tasks import Task
from cilx.errors import UserError
from cilx.nn.losses import local_cross_entropy
from cilx.nn.network import Batch, Terms
from cilx.nn.transformer import Insertions
from cilx.specs import ComponentSpec, DataInfo, Listed, Settings

from .transformer_method import TransformerMethod, make_tuning_settings


def draw_orthonormal_rows(earlier: Tensor, count: int) -> Tensor:
    """Gram-Schmidt on Gaussian rows: [blocks, count, D], orthonormal and orthogonal to `earlier`, [blocks, N, D].

    Where N + count exceeds D, the oldest rows of `earlier` are ignored.
    """
    block_count, _, size = earlier.shape
    rows = torch.cat([earlier.detach().cpu(), torch.randn(block_count, count, size)], dim=1)[:, -size:]
    basis, factor = torch.linalg.qr(rows.double().mT)
    return (basis * factor.diagonal(dim1=1, dim2=2).sign()[:, None]).mT[:, -count:].float().contiguous()


class ComponentTable(nn.Module):
    """[blocks, components, size], of which only the current task's `new` part trains."""

    old: Tensor

    def __init__(self, block_count: int, size: int) -> None:
        super().__init__()
        self.register_buffer("old", torch.empty(block_count, 0, size))
        self.new = nn.Parameter(torch.empty(block_count, 0, size))

    def forward(self) -> Tensor:
        return torch.cat([self.old, self.new], dim=1)

    def grow(self, count: int) -> None:
        self.old = self().detach()
        self.new = nn.Parameter(draw_orthonormal_rows(self.old, count))


@catalog.method("coda-prompt")
class CodaPrompt(TransformerMethod):
    """CODA-Prompt (Smith et al., 2023): a frozen ViT's prefix is a weighted sum of components that tasks add."""

    class Spec(ComponentSpec):
        blocks: Listed[int] = Field((0, 1, 2, 3, 4), min_length=1, description="Blocks with a prefix")
        components: int = Field(10, ge=1, description="Components that each task adds; the paper has 100 / tasks")
        length: int = Field(4, ge=1, le=256, description="Key rows, and value rows, of a prefix")

    spec: Spec

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        # The authors', for ImageNet-R and for CIFAR-100.
        epochs, crop_fraction = (50, 224 / 256) if info.is_large else (20, 1)
        return {
            "backbone.interpolation": "bilinear",
            "backbone.crop_fraction": crop_fraction,
            **({"recipe.augment.crop_area": 0.08} if info.natural else {}),
            **make_tuning_settings(epochs, 128, optimizer="adam", lr=0.001, weight_decay=0, decay="quarter-cosine"),
        }

    def build(self) -> None:
        self.require_transformer(self.spec.blocks)
        block_count, feature_dim = len(self.spec.blocks), self.backbone.feature_dim
        if self.spec.components > feature_dim:
            raise UserError(f"method.components={self.spec.components} exceeds the backbone's width, {feature_dim}.")
        self.keys = ComponentTable(block_count, feature_dim)
        self.attention = ComponentTable(block_count, feature_dim)
        self.prompts = ComponentTable(block_count, 2 * self.spec.length * feature_dim)

    def grow(self, task: Task) -> None:
        super().grow(task)
        for table in (self.keys, self.attention, self.prompts):
            table.grow(self.spec.components)

    def list_trainable(self) -> Sequence[nn.Module | nn.Parameter]:
        return [self.keys, self.attention, self.prompts, self.head.new]

    def loss(self, batch: Batch) -> Terms:
        logits = self.head(self._embed_with_queries(batch.images, batch.features))
        return {"ce": local_cross_entropy(logits, batch.labels, self.task.old_class_count)}

    def embed(self, images: Tensor) -> Tensor:
        return self._embed_with_queries(images, self.backbone(images).features)

    def compute_prefixes(self, queries: Tensor) -> Tensor:
        """[blocks, B, 2, length, feature_dim]: the prompts weighted by cos(query * attention, key)."""
        attention = self.attention()
        # The cosine's numerator and norm as matrix products, without a [blocks, B, components, D] tensor.
        products = queries @ (attention * F.normalize(self.keys(), dim=2)).mT
        norms = (queries.square() @ attention.square().mT).clamp(min=1e-24).sqrt()
        return (products / norms @ self.prompts()).unflatten(2, (2, self.spec.length, -1))

    def _embed_with_queries(self, images: Tensor, queries: Tensor) -> Tensor:
        prefixes = dict(zip(self.spec.blocks, self.compute_prefixes(queries), strict=True))
        return self.backbone.compute_tokens(images, Insertions(prefixes=prefixes))[:, 0]
