"""Losses that several methods share: tensors in, a scalar out, with no read from the device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def local_cross_entropy(logits: Tensor, labels: Tensor, first: int) -> Tensor:
    """Cross-entropy over the outputs from `first` on, which leaves the earlier ones without gradient."""
    return F.cross_entropy(logits[:, first:], labels - first)


def softmax_distillation(logits: Tensor, teacher_logits: Tensor, temperature: float = 2) -> Tensor:
    """Cross-entropy to the teacher's softened [B, old] distribution, over those classes alone, with no T² factor."""
    targets = F.softmax(teacher_logits / temperature, dim=1)
    return F.cross_entropy(logits[:, : teacher_logits.shape[1]] / temperature, targets)


def sigmoid_loss(logits: Tensor, labels: Tensor, teacher_logits: Tensor | None = None) -> Tensor:
    """iCaRL's: mean binary cross-entropy to one-hot targets, or to the teacher's sigmoids for its classes."""
    targets = (labels[:, None] == torch.arange(logits.shape[1], device=labels.device)).to(logits.dtype)
    if teacher_logits is not None:
        targets = torch.cat([teacher_logits.sigmoid(), targets[:, teacher_logits.shape[1] :]], dim=1)
    return F.binary_cross_entropy_with_logits(logits, targets)


def cosine_distillation(features: Tensor, teacher_features: Tensor) -> Tensor:
    """The mean of 1 - cos between the rows of two [B, D] matrices."""
    return 1 - (F.normalize(features) * F.normalize(teacher_features)).sum(1).mean()


def frobenius_distillation(features: Tensor, teacher_features: Tensor) -> Tensor:
    """The norm of the whole [B, D] difference: not squared and not averaged. Its gradient at 0 is 0."""
    return torch.linalg.vector_norm(features - teacher_features)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values[mask]` along the last axis, or 0 where there are none, in fixed shapes."""
    return (values * mask).sum(-1) / mask.sum(-1).clamp(min=1)
