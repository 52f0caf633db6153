"""strata's classifiers. Class c is N(mean_c, mixing * S_c + (1 - mixing) * S), with S_c cut to `rank` directions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilx.nn.prototypes import ClassSizeReference, compute_covariance, split_by_class

_IMAGES_PER_DIRECTION = 4
_SUFFICIENT_IMAGE_COUNT = 100
_MIN_MEAN_WEIGHT = 0.1
_MIN_RIDGE, _MAX_RIDGE = 1e-3, 2.0
_CHUNK_ROW_COUNT = 1024


def _compute_default_ridge(dimension: int, image_count: int) -> float:
    """Larger for fewer images: near `dimension` images, a covariance's smallest eigenvalues are sampling noise."""
    return min(max(0.1 * (dimension / image_count) ** 2, _MIN_RIDGE), _MAX_RIDGE)


def _compute_whitener(covariance: Tensor, ridge: float | None, image_count: int) -> Tensor:
    """W such that WW' inverts `covariance` plus `ridge` times its mean variance."""
    ridge = ridge or _compute_default_ridge(len(covariance), image_count)
    identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
    factor = torch.linalg.cholesky(covariance + (ridge * covariance.diag().mean() + 1e-12) * identity)
    return torch.linalg.solve_triangular(factor, identity, upper=False).T.contiguous()


def _centre_rows(rows: Tensor) -> Tensor:
    """X such that X'X is the unbiased covariance of `rows`."""
    return (rows - rows.mean(0)) / math.sqrt(max(len(rows) - 1, 1))


def _find_leading_combinations(centred: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues of the rows' Gram matrix, and their eigenvectors as columns."""
    # With as many directions as images, a class's state would span the images' own features.
    start = len(centred) - min(rank, len(centred) // _IMAGES_PER_DIRECTION)
    variances, combinations = torch.linalg.eigh(centred @ centred.T)
    return variances[start:].clamp(min=0), combinations[:, start:]


def _pad_rows(rows: Tensor, row_count: int) -> Tensor:
    return F.pad(rows, (0, 0, 0, row_count - rows.shape[-2]))


def _to_float64(values: Tensor) -> Tensor:
    """On the same device, except on MPS, which lacks float64."""
    return (values.cpu() if values.is_mps else values).double()


class PooledGaussians(nn.Module):
    """S is the within-class covariance of all classes seen, so no statistic depends on the task that a class is in."""

    scatter: Tensor
    image_counts: Tensor
    means: Tensor
    factors: Tensor
    """[classes, rank, D]; S_c = factors[c].T @ factors[c]"""
    whitener: Tensor
    centres: Tensor
    """[classes, D] shrunk means, whitened, relative to means[0]"""
    offsets: Tensor
    corrections: Tensor
    log_determinants: Tensor

    def __init__(self, rank: int, mixing: float, ridge: float | None) -> None:
        super().__init__()
        self.rank, self.mixing, self.ridge = rank, mixing, ridge
        self.register_buffer("scatter", torch.zeros(()))
        self.register_buffer("image_counts", torch.empty(0, dtype=torch.long))
        for name in ("means", "factors", "whitener", "centres", "offsets", "corrections", "log_determinants"):
            self.register_buffer(name, torch.empty(0))

    def add(self, features: Tensor, labels: Tensor) -> None:
        self.accumulate(features, labels)
        self._update_densities()

    def accumulate(self, features: Tensor, labels: Tensor) -> None:
        """`scores` is invalid until the next `add`."""
        means, factors = [], []
        classes, image_counts = labels.unique(return_counts=True)
        for label in classes:
            rows = _to_float64(features[labels == label])
            centred = _centre_rows(rows)
            # Rounding after each class makes the sum independent of the task boundaries.
            self.scatter = self.scatter + ((len(rows) - 1) * centred.T @ centred).to(features)
            means.append(rows.mean(0))
            factors.append(_pad_rows(_find_leading_combinations(centred, self.rank)[1].T @ centred, self.rank))
        self.image_counts = torch.cat([self.image_counts, image_counts.to(self.image_counts)])
        self.means = torch.cat([self.means, torch.stack(means).to(features)])
        self.factors = torch.cat([self.factors, torch.stack(factors).to(features)])

    def scores(self, features: Tensor) -> Tensor:
        """[B, classes] log-densities, up to a term that all classes share."""
        scores = []
        # Centring keeps the squares small, where float32 would lose their differences.
        for points in ((features - self.means[0]) @ self.whitener).split(_CHUNK_ROW_COUNT):
            along = self.factors @ (self.whitener @ points.T) - self.offsets
            explained = (self.corrections @ along).square().sum(1).T
            distances = self.centres.square().sum(1) - 2 * points @ self.centres.T - explained
            scores.append(-(distances / (1 - self.mixing) + self.log_determinants) / 2)
        return torch.cat(scores)

    def _count_directions(self) -> int:
        """The rows of `factors` beyond this count are zero in every class."""
        return min(self.rank, int(self.image_counts.max()) // _IMAGES_PER_DIRECTION)

    def _update_densities(self) -> None:
        """Woodbury's identity: with whitened factors G and r = mixing / (1 - mixing), only I + rGG' is inverted."""
        degrees_of_freedom = max(int((self.image_counts - 1).sum()), 1)
        shared = _to_float64(self.scatter) / degrees_of_freedom
        whitener = _compute_whitener(shared, self.ridge, int(self.image_counts.sum()))
        means = _to_float64(self.means)
        # Unseen images vary more than those that `whitener` was fitted to; this is the leave-one-out estimate.
        fitted_variance = (shared @ whitener * whitener).sum()
        total_variance = fitted_variance / (1 - fitted_variance / degrees_of_freedom).clamp(min=1e-6)
        centres = self._shrink_means((means - means[0]) @ whitener, total_variance)
        factors = _pad_rows(_to_float64(self.factors[:, : self._count_directions()]) @ whitener, self.rank)
        ratio, identity = self.mixing / (1 - self.mixing), torch.eye(self.rank).to(factors)
        cholesky = torch.linalg.cholesky(identity + ratio * factors @ factors.mT)
        corrections = math.sqrt(ratio) * torch.linalg.solve_triangular(cholesky, identity, upper=False)
        self.whitener, self.centres = whitener.to(self.means), centres.to(self.means)
        self.offsets = (factors @ centres[:, :, None]).to(self.means)
        self.corrections = corrections.to(self.means).contiguous()
        self.log_determinants = 2 * cholesky.diagonal(dim1=1, dim2=2).log().sum(1).to(self.means)

    def _shrink_means(self, means: Tensor, total_variance: Tensor) -> Tensor:
        """James-Stein, towards the mean of all images, for classes that are smaller than the largest."""
        counts = self.image_counts.to(means)[:, None]
        centre = (counts * means).sum(0) / counts.sum()
        excess = (1 / counts - 1 / counts.max().clamp(max=_SUFFICIENT_IMAGE_COUNT)).clamp(min=0)
        distances = (means - centre).square().sum(1, keepdim=True).clamp(min=1e-30)
        return centre.lerp(means, (1 - excess * total_variance / distances).clamp(min=_MIN_MEAN_WEIGHT))


class BaseTaskGaussians(nn.Module):
    """S is the within-class covariance of the first task alone. Everything is stored whitened by it."""

    whitener: Tensor
    means: Tensor
    directions: Tensor
    log_determinants: Tensor

    def __init__(self, rank: int, mixing: float, ridge: float | None) -> None:
        super().__init__()
        self.rank, self.mixing, self.ridge = rank, mixing, ridge
        self.reference = ClassSizeReference()
        for name in ("whitener", "means", "directions", "log_determinants"):
            self.register_buffer(name, torch.empty(0))

    def add(self, features: Tensor, labels: Tensor) -> None:
        classes = split_by_class(features, labels)
        if not len(self.means):
            shared = compute_covariance(torch.cat([rows - rows.mean(0) for rows in classes]))
            self.whitener = _compute_whitener(shared, self.ridge, len(features)).to(features)
            self.reference.fit(classes, features.mean(0) @ self.whitener)
        whitener = self.whitener.cpu().double()
        fitted = zip(*(self._fit(rows, whitener) for rows in classes), strict=True)
        means, directions, log_determinants = (torch.stack(part).to(features) for part in fitted)
        self.means = torch.cat([self.means, means])
        self.directions = torch.cat([self.directions, directions])
        self.log_determinants = torch.cat([self.log_determinants, log_determinants])

    accumulate = add
    """Old classes' densities never change, so there is no work to defer."""

    def scores(self, features: Tensor) -> Tensor:
        """[B, classes] log-densities, up to a term that all classes share."""
        # Centring keeps the squares small, where float32 would lose their differences.
        origin = self.means[0]
        means = self.means - origin
        offsets = (self.directions @ means[:, :, None])[..., 0]
        scores = []
        for points in (features @ self.whitener - origin).split(_CHUNK_ROW_COUNT):
            along = (points @ self.directions.flatten(0, 1).T).unflatten(1, offsets.shape) - offsets
            distances = means.square().sum(1) - 2 * points @ means.T - along.square().sum(2)
            scores.append(-(distances / (1 - self.mixing) + self.log_determinants) / 2)
        return torch.cat(scores)

    def _shrink_mean(self, mean: Tensor, centred: Tensor) -> Tensor:
        """James-Stein, towards the base task's mean: in many dimensions a few images' mean is far from every image."""
        if not (excess := self.reference.get_excess_variance(len(centred))):
            return mean
        centre = self.reference.prior.cpu().double()
        # One image shows no spread, so its class is given the shared covariance's.
        variance = centred.square().sum() if len(centred) > 1 else len(mean)
        return centre.lerp(mean, (1 - excess * variance / (mean - centre).square().sum()).clamp(min=_MIN_MEAN_WEIGHT))

    def _fit(self, rows: Tensor, whitener: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """By Woodbury's identity, each direction is scaled so that its square comes off the squared distance."""
        points = rows @ whitener
        mean = points.mean(0)
        centred = _centre_rows(points)
        variances, combinations = _find_leading_combinations(centred, self.rank)
        gains = 1 + variances * self.mixing / (1 - self.mixing)
        directions = F.normalize(combinations.T @ centred) * (1 - 1 / gains).sqrt()[:, None]
        return self._shrink_mean(mean, centred), _pad_rows(directions, self.rank), gains.log().sum()
