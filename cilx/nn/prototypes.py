"""Per-class feature statistics, and the nearest-mean classifier."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Distance = Literal["cosine", "euclidean"]
_SUFFICIENT_IMAGE_COUNT = 100


def split_by_class(values: Tensor, labels: Tensor) -> list[Tensor]:
    """The rows of each class that occurs, in the order of the labels, as float64 on the host."""
    order = labels.argsort(stable=True)
    return list(values.cpu().double()[order].split(labels.unique(return_counts=True)[1].tolist()))


def compute_class_means(values: Tensor, labels: Tensor) -> Tensor:
    """[classes that occur, D], with the type and device of `values`."""
    return torch.stack([rows.mean(0) for rows in split_by_class(values, labels)]).to(values)


def compute_covariance(rows: Tensor) -> Tensor:
    """The unbiased [D, D] covariance of [N, D] rows; zero for a single row."""
    centred = rows - rows.mean(0)
    return centred.T @ centred / max(len(rows) - 1, 1)


def apply_signed_power(values: Tensor, power: float) -> Tensor:
    """Tukey's transform, extended to the negative features of backbones that do not end in a ReLU."""
    return values.sign() * values.abs() ** power


class Prototypes(nn.Module):
    """One mean feature per class; row c belongs to class c."""

    means: Tensor

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.empty(0, feature_dim))

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Append the classes of the next task."""
        self.means = torch.cat([self.means, compute_class_means(features, labels)])

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """The means and labels of `count` classes drawn with replacement."""
        labels = torch.randint(len(self.means), (count,), device=self.means.device)
        return self.means[labels], labels

    def scores(self, features: Tensor, distance: Distance = "cosine") -> Tensor:
        """[B, classes], highest for the nearest mean."""
        if distance == "cosine":
            return F.normalize(features) @ F.normalize(self.means).T
        return -torch.cdist(features, self.means)


class ClassSizeReference(nn.Module):
    """What corrects the statistics of a small class: a prior from the base task, and the size that needs none."""

    prior: Tensor
    image_count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("prior", torch.empty(0))
        self.register_buffer("image_count", torch.zeros((), dtype=torch.long))
        self.register_load_state_dict_pre_hook(_migrate_missing_reference)

    def fit(self, classes: list[Tensor], prior: Tensor) -> None:
        self.prior = prior.to(self.prior)
        self.image_count.fill_(min(max(map(len, classes)), _SUFFICIENT_IMAGE_COUNT))

    def get_excess_variance(self, image_count: int) -> float:
        """How much more a mean of `image_count` images varies than the reference's, in class variances."""
        return 1 / image_count - 1 / int(self.image_count) if image_count < self.image_count else 0.0


def _migrate_missing_reference(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A checkpoint from before 0.3 has no reference. The initial one corrects nothing, as that version did."""
    for name, buffer in module.named_buffers():
        state.setdefault(prefix + name, buffer)
