import torch
from torch import Tensor

from cilx import catalog
from cilx.nn.objectives import Objective
from cilx.nn.prototypes import compute_covariance, split_by_class

from .prototype_replay import PrototypeReplay


@catalog.method("pass")
class Pass(PrototypeReplay):
    """PASS (Zhu et al., 2021): rotation labels, noisy prototypes and feature distillation."""

    radius: Tensor

    def objective(self) -> Objective:
        return Objective(rotation=True, temperature=self.temperature)

    def build(self) -> None:
        super().build()
        self.register_buffer("radius", torch.zeros(()))

    def fit_classifier(self, features: Tensor, labels: Tensor) -> None:
        super().fit_classifier(features, labels)
        if self.task.index == 0:
            variances = [compute_covariance(rows).diag().mean() for rows in split_by_class(features, labels)]
            self.radius.fill_(float(torch.stack(variances).mean().sqrt()))

    def compute_prototype_logits(self, means: Tensor, labels: Tensor) -> Tensor:
        return self.head(means + self.radius * torch.randn_like(means))
