from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.engine.frozen import FrozenMethod
from cilx.engine.task_layout import TaskLayout
from cilx.nn.objectives import CosineObjective, Objective
from cilx.nn.prototypes import ClassSizeReference, Prototypes, apply_signed_power, compute_covariance, split_by_class
from cilx.specs import ComponentSpec

_MAX_RATIO_CLASS_COUNT = 20


def compute_shrunk_correlation(matrix: Tensor, diagonal: float, off_diagonal: float, rounds: int) -> Tensor:
    """Add multiples of the mean diagonal and mean non-zero off-diagonal entry, then scale to a unit diagonal."""
    identity = torch.eye(len(matrix), dtype=matrix.dtype)
    for _ in range(rounds):
        others = matrix * (1 - identity)
        typical = others.sum() / others.count_nonzero().clamp(min=1)
        matrix = matrix + diagonal * matrix.diag().mean() * identity + off_diagonal * typical * (1 - identity)
    # The floor serves a class whose images are all the same.
    matrix = matrix + 1e-30 * identity
    deviations = matrix.diag().sqrt()
    return matrix / deviations / deviations[:, None]


@catalog.method("fecam")
class Fecam(FrozenMethod):
    """FeCAM (Goswami et al., 2023): a Mahalanobis distance per class on the frozen base model."""

    class Spec(ComponentSpec):
        power: float = Field(0.5, gt=0, le=1, description="Exponent of Tukey's transform")
        diagonal_shrinkage: float = Field(1, gt=0, description="Alpha 1, on the diagonal")
        off_diagonal_shrinkage: float = Field(1, ge=0, description="Alpha 2, off the diagonal")
        shrink_rounds: int = Field(2, ge=1, le=10, description="The authors' code shrinks twice, their paper once")
        base: Literal["cosine", "linear", "rotation"] = Field(
            "cosine", description="The base model: the paper's cosine head, feat-star's, or that of rad and strata"
        )

    spec: Spec
    precisions: Tensor
    distance_ratio: Tensor
    """Of held-out base images' distances to their class: under its own covariance, over under the pooled one."""

    def objective(self) -> Objective:
        if self.spec.base == "cosine":
            return CosineObjective(signed_features=False)
        return Objective(rotation=self.spec.base == "rotation")

    def build(self) -> None:
        self.prototypes = Prototypes(self.backbone.feature_dim)
        self.reference = ClassSizeReference()
        self.register_buffer("precisions", torch.empty(0, self.backbone.feature_dim, self.backbone.feature_dim))
        self.register_buffer("distance_ratio", torch.ones(()))
        self.register_load_state_dict_pre_hook(_migrate_missing_ratio)

    def check(self, layout: TaskLayout) -> None:
        layout.require("fecam", images=2)

    def fit_classifier(self, features: Tensor, labels: Tensor) -> None:
        spec = self.spec
        self.prototypes.add(features, labels)
        classes = split_by_class(apply_signed_power(features, spec.power), labels)
        if self.task.index == 0:
            self.reference.fit(classes, _compute_pooled_covariance(classes))
            self.distance_ratio.fill_(self._measure_distance_ratio(classes))
        correlations = torch.stack([self._estimate_correlation(rows) for rows in classes])
        self.precisions = torch.cat([self.precisions, torch.linalg.pinv(correlations, hermitian=True).to(features)])

    def classify(self, features: Tensor) -> Tensor:
        points, centres = (
            F.normalize(apply_signed_power(x, self.spec.power)) for x in (features, self.prototypes.means)
        )
        distances = [
            ((offsets := points - centre) @ precision * offsets).sum(1)
            for centre, precision in zip(centres, self.precisions, strict=True)
        ]
        return -torch.stack(distances, dim=1)

    def _estimate_correlation(self, rows: Tensor) -> Tensor:
        """A small class borrows the base task's covariance, and is widened for the error of its mean."""
        matrix = compute_covariance(rows)
        if not (excess := self.reference.get_excess_variance(len(rows))):
            return self._shrink(matrix)
        own_weight = (len(rows) - 1) / (int(self.reference.image_count) - 1)
        matrix = self.reference.prior.cpu().double().lerp(matrix, own_weight)
        # The pooled covariance fits unseen images better than a base class's own, and would draw them from that class.
        return self._shrink(matrix) * (1 + excess) / float(self.distance_ratio) ** (1 - own_weight)

    def _shrink(self, matrix: Tensor) -> Tensor:
        spec = self.spec
        return compute_shrunk_correlation(
            matrix, spec.diagonal_shrinkage, spec.off_diagonal_shrinkage, spec.shrink_rounds
        )

    def _measure_distance_ratio(self, classes: list[Tensor]) -> float:
        masks = [torch.arange(len(rows)) % 5 == 2 for rows in classes]
        splits = [(rows[~mask], rows[mask]) for rows, mask in zip(classes, masks, strict=True)]
        pooled = self._shrink(_compute_pooled_covariance([kept for kept, _ in splits]))
        totals = torch.zeros(2, dtype=torch.float64)
        for kept, held_out in splits[:_MAX_RATIO_CLASS_COUNT]:
            offsets = (F.normalize(held_out) - F.normalize(kept.mean(0), dim=0)).T
            solutions, _ = torch.linalg.solve_ex(
                torch.stack([self._shrink(compute_covariance(kept)), pooled]), offsets.expand(2, -1, -1)
            )
            totals += (solutions * offsets).sum((1, 2))
        # Classes of two images hold none out, and identical images have no covariance.
        return float((totals[0] / totals[1]).nan_to_num(1, 1, 1).clamp(min=1))


def _compute_pooled_covariance(classes: list[Tensor]) -> Tensor:
    return compute_covariance(torch.cat([rows - rows.mean(0) for rows in classes]))


def _migrate_missing_ratio(module: Fecam, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A checkpoint from before 0.4 has no ratio. The initial one corrects nothing, as that version did."""
    state.setdefault(f"{prefix}distance_ratio", module.distance_ratio)
