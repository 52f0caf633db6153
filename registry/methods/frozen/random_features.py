"""What ACIL and RanPAC share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cilx.engine.frozen import FrozenMethod
from cilx.errors import UserError

_CHUNK_ROW_COUNT = 4096
_BLOCK_COLUMN_COUNT = 1024


def add_to_gram(gram: Tensor, rows: Tensor) -> None:
    """`gram += rows.T @ rows` for a symmetric `gram`. The blocks above the diagonal are copied, not computed."""
    for start in range(0, len(gram), _BLOCK_COLUMN_COUNT):
        end = start + _BLOCK_COLUMN_COUNT
        gram[start:end, :end].addmm_(rows[:, start:end].T, rows[:, :end])
        gram[:start, start:end] = gram[start:end, :start].T


class RandomFeatureRidge(FrozenMethod):
    """Ridge regression on H = relu(features @ projection), from the sums H'H and H'Y over all tasks.

    With a projection to 0 features, H is the features themselves.
    """

    projection: Tensor
    gram: Tensor
    class_sums: Tensor
    weights: Tensor

    def register_projection(self, projection: Tensor) -> None:
        if self.backbone.mean.device.type == "mps":
            raise UserError(f"{self.name} needs float64, which MPS lacks. Use --device cpu.")
        self.register_buffer("projection", projection)
        size = projection.shape[1] or len(projection)
        # A scalar until the first task, so that planning a run does not allocate it.
        self.register_buffer("gram", torch.zeros((), dtype=torch.float64))
        self.register_buffer("class_sums", torch.empty(size, 0, dtype=torch.float64))
        self.register_buffer("weights", torch.empty(size, 0))

    def accumulate_sums(self, features: Tensor, labels: Tensor, initial_diagonal: float = 0) -> None:
        if self.task.index == 0:
            size = len(self.class_sums)
            self.gram = self.gram.new_zeros(size, size).fill_diagonal_(initial_diagonal)
        self.class_sums = F.pad(self.class_sums, (0, self.task.new_class_count))
        for rows, targets in zip(features.split(_CHUNK_ROW_COUNT), labels.split(_CHUNK_ROW_COUNT), strict=True):
            hidden = self._expand(rows).double()
            add_to_gram(self.gram, hidden)
            self.class_sums.addmm_(hidden.T, F.one_hot(targets, self.task.seen_class_count).to(hidden))

    def solve_weights(self, regularized_gram: Tensor) -> None:
        factor = torch.linalg.cholesky(regularized_gram)
        self.weights = torch.cholesky_solve(self.class_sums, factor).float().contiguous()

    def classify(self, features: Tensor) -> Tensor:
        return self._expand(features) @ self.weights

    def _expand(self, features: Tensor) -> Tensor:
        return F.relu(features @ self.projection) if self.projection.numel() else features
