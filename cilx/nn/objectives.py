"""How a network is trained from scratch. Methods with equal objectives share one base model."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from cilx.nn.backbone import Backbone
from cilx.nn.heads import CosineHead, Head, LinearHead
from cilx.nn.losses import sigmoid_loss
from cilx.nn.network import Batch, Terms
from cilx.nn.rotation import ROTATION_COUNT, add_rotations
from cilx.specs import reject_renamed_hooks


@dataclass(frozen=True)
class Objective:
    """Cross-entropy on a linear head.

    The cache key holds a subclass's fields and source, so it must depend on nothing else.
    """

    rotation: bool = False
    temperature: float = 1.0

    def __init_subclass__(cls) -> None:
        reject_renamed_hooks(cls, {"equip": "build_head"})

    @property
    def views_per_image(self) -> int:
        """Images through the backbone per training image."""
        return ROTATION_COUNT if self.rotation else 1

    def build_head(self, backbone: Backbone) -> Head:
        """Configure `backbone`, and return its head with no classes."""
        return LinearHead(backbone.feature_dim, self.views_per_image)

    def expand(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return add_rotations(images, labels) if self.rotation else (images, labels)

    def loss(self, batch: Batch) -> Terms:
        return {"ce": F.cross_entropy(batch.logits / self.temperature, batch.labels)}


@dataclass(frozen=True)
class CosineObjective(Objective):
    """Cross-entropy on a cosine head."""

    signed_features: bool = True

    def build_head(self, backbone: Backbone) -> Head:
        backbone.last_relu = not self.signed_features
        return CosineHead(backbone.feature_dim, self.views_per_image)


@dataclass(frozen=True)
class SigmoidObjective(Objective):
    """iCaRL's binary cross-entropy on a linear head."""

    def loss(self, batch: Batch, teacher_logits: Tensor | None = None) -> Terms:
        # iCaRL takes the mean over classes at a rate of 2.0. Twenty times that loss takes the same steps at
        # 0.1, and so suits every recipe. With few classes the factor stops at their sum, to stay stable.
        scale = min(20, batch.logits.shape[1])
        return {"bce": scale * sigmoid_loss(batch.logits, batch.labels, teacher_logits)}


@dataclass(frozen=True)
class BaseTerm:
    """What an add-on adds to the base task's loss. It joins the cache key as an `Objective` does."""

    def loss(self, batch: Batch) -> Terms:
        raise NotImplementedError
