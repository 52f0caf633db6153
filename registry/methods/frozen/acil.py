import torch
from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.specs import ComponentSpec, DataInfo, Settings

from .random_features import RandomFeatureRidge


@catalog.method("acil")
class Acil(RandomFeatureRidge):
    """ACIL (Zhuang et al., 2022): ridge regression on random features, equal to fitting all tasks at once."""

    class Spec(ComponentSpec):
        expansion: int = Field(8192, ge=1, le=32_768, description="Random features; the state grows as their square")
        ridge: float = Field(0.1, ge=1e-6, description="Gamma, the ridge penalty")

    spec: Spec

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        return {"method.expansion": 16_384} if info.is_large else {}

    def build(self) -> None:
        bound = self.backbone.feature_dim**-0.5
        self.register_projection(torch.empty(self.backbone.feature_dim, self.spec.expansion).uniform_(-bound, bound))

    def fit_classifier(self, features: Tensor, labels: Tensor) -> None:
        """Summing H'H and H'Y, and solving once a task, gives the weights of the paper's recursion."""
        self.accumulate_sums(features, labels, self.spec.ridge)
        if self.is_scored:
            self.solve_weights(self.gram)
