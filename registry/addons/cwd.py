from dataclasses import dataclass

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.engine.method import Addon, Method
from cilx.errors import UserError
from cilx.nn.network import Batch, Terms
from cilx.nn.objectives import BaseTerm
from cilx.specs import ComponentSpec, DataInfo, Settings


def decorrelation_loss(features: Tensor, labels: Tensor, pair_gradient: bool = True) -> Tensor:
    """CwD's loss as its authors coded it, on [B, D] features, without forming any D x D matrix.

    Per class: standardise the unit features, and take the mean squared off-diagonal entry of Z'Z.
    The sum over classes is divided by their samples. Classes of one sample and mixed images are skipped.
    """
    units, feature_dim = F.normalize(features), features.shape[1]
    same = (labels[:, None] == labels).to(units.dtype)
    sizes = same.sum(1, keepdim=True)
    kept = (sizes > 1) & (labels[:, None] >= 0)
    centred = units - same @ units / sizes
    variances = same @ centred.square() / (sizes - 1).clamp(min=1)
    z = kept * centred * (variances + 1e-8).rsqrt()
    if not pair_gradient:
        # Two samples standardise to ±1/√2 whatever they are. Their gradient is spikes from the 1e-8 alone.
        z = z.where(sizes > 2, z.detach())
    all_entries = ((z @ z.T).square() * same).sum()
    diagonal = ((same @ z.square()).square() / sizes).sum()
    return (all_entries - diagonal) / (feature_dim * (feature_dim - 1)) / kept.sum().clamp(min=1)


@dataclass(frozen=True)
class Decorrelation(BaseTerm):
    eta: float
    pair_gradient: bool

    def loss(self, batch: Batch) -> Terms:
        return {"cwd": self.eta * decorrelation_loss(batch.features, batch.labels, self.pair_gradient)}


@catalog.addon("cwd")
class Cwd(Addon):
    """CwD (Shi et al., 2022): decorrelate each class's features in the base task."""

    class Spec(ComponentSpec):
        eta: float = Field(0.5, ge=0, description="Weight of the loss; 0.75 on large images, 1.5 on ImageNet")
        pair_gradient: bool = Field(False, description="Keep the gradient of classes with two samples in a batch")

    spec: Spec

    @classmethod
    def defaults(cls, info: DataInfo, host: type[Method]) -> Settings:
        return {"cwd.eta": 1.5 if info.name == "imagenet" else 0.75} if info.is_large else {}

    def check(self, host: Method) -> None:
        if host.oracle or not host.recipe.base.epochs:
            raise UserError(f"cwd changes the training of the base task, and this {host.name} run has none.")

    def get_base_term(self) -> BaseTerm | None:
        return Decorrelation(self.spec.eta, self.spec.pair_gradient) if self.spec.eta else None
