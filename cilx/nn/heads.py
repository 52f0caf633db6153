"""Classification heads that grow by a block of classes per task."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ClassWeights(nn.Module):
    """The weights [classes, outputs_per_class, feature_dim] and biases [classes, outputs_per_class] of some classes."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach())
        self.bias = nn.Parameter(bias.detach())


class Head(nn.Module):
    """Keeps old and new classes apart, so that a stage can train either, at a cost that tasks do not raise.

    A class has `outputs_per_class` outputs: one per rotation, or one per proxy.
    """

    def __init__(self, feature_dim: int, outputs_per_class: int = 1) -> None:
        super().__init__()
        self.feature_dim = feature_dim
        self.outputs_per_class = outputs_per_class
        self.old = self.initialize_weights(0)
        self.new = self.initialize_weights(0)

    @property
    def weight(self) -> Tensor:
        return torch.cat([self.old.weight, self.new.weight])

    @property
    def bias(self) -> Tensor:
        return torch.cat([self.old.bias, self.new.bias])

    def grow(self, classes: int) -> None:
        self.old = ClassWeights(self.weight, self.bias)
        self.new = self.initialize_weights(classes).to(self.old.weight.device)

    def widen(self, extra_dim: int) -> None:
        """Append `extra_dim` input features with zero weights, which leaves a linear head's outputs unchanged."""
        self.feature_dim += extra_dim
        for part in (self.old, self.new):
            part.weight = nn.Parameter(F.pad(part.weight.detach(), (0, extra_dim)))

    @torch.no_grad()
    def reset(self, kept_class_count: int = 0, kept_dim: int = 0) -> None:
        """Reinitialise in place, except the first `kept_class_count` classes' biases and first `kept_dim` weights."""
        sizes = [len(self.old.weight), len(self.new.weight)]
        initial = self.initialize_weights(sum(sizes)).to(self.new.weight.device)
        initial.weight[:kept_class_count, :, :kept_dim] = self.weight[:kept_class_count, :, :kept_dim]
        initial.bias[:kept_class_count] = self.bias[:kept_class_count]
        for part, weight, bias in zip(
            (self.old, self.new), initial.weight.split(sizes), initial.bias.split(sizes), strict=True
        ):
            part.weight.copy_(weight)
            part.bias.copy_(bias)

    def reorder(self, order: Tensor) -> None:
        """Make the new class `order[i]` the new class `i`."""
        self.new = ClassWeights(self.new.weight[order], self.new.bias[order])

    def compute_class_scores(self, features: Tensor) -> Tensor:
        """[B, classes], for prediction."""
        return self(features)

    def initialize_weights(self, classes: int) -> ClassWeights:
        bound = self.feature_dim**-0.5
        weight = torch.empty(classes, self.outputs_per_class, self.feature_dim).uniform_(-bound, bound)
        return ClassWeights(weight, torch.zeros(classes, self.outputs_per_class))


class LinearHead(Head):
    def forward(self, features: Tensor) -> Tensor:
        """[B, classes * outputs_per_class]; output k of class y is column `outputs_per_class * y + k`."""
        return F.linear(features, self.weight.flatten(0, 1), self.bias.flatten())

    def compute_class_scores(self, features: Tensor) -> Tensor:
        return self(features)[:, :: self.outputs_per_class]


class BiasFreeHead(LinearHead):
    """The biases are not used."""

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight.flatten(0, 1))


class CosineHead(Head):
    """Cosines times one learned scale. The biases are not used."""

    def __init__(self, feature_dim: int, outputs_per_class: int = 1) -> None:
        super().__init__(feature_dim, outputs_per_class)
        self.scale = nn.Parameter(torch.ones(()))

    def cosines(self, features: Tensor) -> Tensor:
        """[B, classes * outputs_per_class]"""
        return F.linear(F.normalize(features), F.normalize(self.weight.flatten(0, 1)))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * self.cosines(features)

    @torch.no_grad()
    def imprint(self, directions: Tensor) -> None:
        """Set the new weights to `directions`, of their shape, scaled to the old weights' mean norm."""
        self.new.weight.copy_(F.normalize(directions, dim=2).to(self.scale) * self.old.weight.norm(dim=2).mean())
