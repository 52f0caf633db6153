"""One-against-the-rest linear SVMs, with the objective of scikit-learn's `LinearSVC`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilx.errors import DivergedError

_GRADIENT_TOLERANCE = 1e-4
_MAX_NEWTON_STEPS = 200
_BLOCK_ENTRIES = 2**22


def fit_svm(features: Tensor, labels: Tensor, classes: Tensor, c: float, start: Tensor | None = None) -> Tensor:
    """[classes, D + 1] weights, the bias last, minimising (|w|² + b²) / 2 + c * sum(max(0, 1 - y (w.x + b))²).

    Newton's method is exact for this piecewise quadratic, and each step needs only the rows inside the margin.
    `start` holds earlier weights of the first classes. The optimum is unique, so they only save steps.
    """
    device = "cpu" if features.device.type == "mps" else features.device  # MPS has no float64.
    x = F.pad(features.to(device).double(), (0, 1), value=1)
    penalty = 1 / (2 * c)
    gram_factor = _factorize_gram(x, penalty)
    weights = []
    for block in torch.arange(len(classes)).split(max(1, _BLOCK_ENTRIES // len(x))):
        signs = 2 * (classes[block, None] == labels).to(x) - 1
        # From w = 0 every row is inside the margin, so the first step is one least-squares fit for all classes.
        first = torch.cholesky_solve((signs @ x).T, gram_factor).T.contiguous()
        if start is not None:
            known = start[int(block[0]) :][: len(block)]
            first[: len(known)] = known.to(device)
        weights.append(_solve_by_newton(x, signs, first, penalty))
    return torch.cat(weights).to(features.dtype).to(features.device)


def _factorize_gram(rows: Tensor, penalty: float) -> Tensor:
    gram = rows.T @ rows
    gram.diagonal().add_(penalty)
    return torch.linalg.cholesky(gram)


def _solve_ridge_system(rows: Tensor, penalty: float, right: Tensor) -> Tensor:
    """(rows' rows + penalty I)^-1 `right`; by Woodbury's identity where there are fewer rows than columns."""
    if len(rows) >= rows.shape[1]:
        return torch.cholesky_solve(right, _factorize_gram(rows, penalty))
    return (right - rows.T @ torch.cholesky_solve(rows @ right, _factorize_gram(rows.T, penalty))) / penalty


def _solve_by_newton(x: Tensor, signs: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """The objective is divided by 2c here, which leaves `penalty` as its only constant."""
    unsolved = torch.arange(len(weights), device=x.device)
    for _ in range(_MAX_NEWTON_STEPS):
        w, y = weights[unsolved], signs[unsolved]
        shortfall = 1 - y * (w @ x.T)
        gradients = penalty * w - (shortfall.clamp(min=0) * y) @ x
        is_unsolved = gradients.norm(dim=1) > _GRADIENT_TOLERANCE * penalty
        if not is_unsolved.any():
            return weights
        unsolved, w, y, shortfall, gradients = (part[is_unsolved] for part in (unsolved, w, y, shortfall, gradients))
        systems = zip(shortfall > 0, gradients[..., None], strict=True)
        steps = -torch.stack([_solve_ridge_system(x[mask], penalty, gradient)[:, 0] for mask, gradient in systems])
        weights[unsolved] = w + _search_step_lengths(w, steps, shortfall, y * (steps @ x.T), penalty) * steps
    raise DivergedError(f"The SVM did not converge in {_MAX_NEWTON_STEPS} steps. Lower its C.")


def _search_step_lengths(w: Tensor, steps: Tensor, shortfall: Tensor, gains: Tensor, penalty: float) -> Tensor:
    """Halve each class's step until its objective does not rise."""

    def objective(lengths: Tensor) -> Tensor:
        slack = torch.addcmul(shortfall, lengths, gains, value=-1).clamp_(min=0)
        return penalty * (w + lengths * steps).square().sum(1) + slack.square_().sum(1)

    lengths = w.new_ones(len(w), 1)
    before = objective(0 * lengths) * (1 + 1e-12)
    while (is_too_long := objective(lengths) > before).any():
        lengths[is_too_long] /= 2
    return lengths


class LinearSvm(nn.Module):
    """On features scaled to unit length; row c belongs to class c."""

    weights: Tensor

    def __init__(self, feature_dim: int, c: float) -> None:
        super().__init__()
        self.c = c
        self.register_buffer("weights", torch.empty(0, feature_dim + 1))

    def fit(self, features: Tensor, labels: Tensor) -> None:
        """Fit the classes in `labels` against each other. Those before the first keep their weights."""
        classes = labels.unique()
        fitted = fit_svm(F.normalize(features), labels, classes, self.c, self.weights[classes[0] :])
        self.weights = torch.cat([self.weights[: classes[0]], fitted])

    def scores(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features), self.weights[:, :-1], self.weights[:, -1])
