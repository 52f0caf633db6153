import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.engine.frozen import FrozenMethod
from cilx.nn.prototypes import Distance, Prototypes
from cilx.nn.svm import LinearSvm
from cilx.specs import ComponentSpec


def translate_features(
    features: Tensor, labels: Tensor, means: Tensor, old: int, distance: Distance
) -> tuple[Tensor, Tensor]:
    """Pseudo-features with labels for the `old` classes: the nearest new class's, moved to the old class's mean."""
    points = F.normalize(means) if distance == "cosine" else means
    donors = (old + torch.cdist(points[:old], points[old:]).argmin(1)).cpu()
    targets, rows = (donors[:, None] == labels).nonzero().T
    return features[rows] + (means[:old] - means[donors])[targets], targets


@catalog.method("fetril")
class Fetril(FrozenMethod):
    """FeTrIL (Petit et al., 2023): SVMs on frozen features, with new classes translated to stand in for old ones."""

    class Spec(ComponentSpec):
        c: float = Field(1, ge=1e-5, le=1e4, description="The SVM's C")
        distance: Distance = Field("euclidean", description="How each old class's nearest new class is found")

    spec: Spec

    def build(self) -> None:
        self.prototypes = Prototypes(self.backbone.feature_dim)
        self.svm = LinearSvm(self.backbone.feature_dim, self.spec.c)

    def fit_classifier(self, features: Tensor, labels: Tensor) -> None:
        self.prototypes.add(features, labels)
        if not self.is_scored:
            return
        pseudo, pseudo_labels = translate_features(
            features, labels, self.prototypes.means, self.task.old_class_count, self.spec.distance
        )
        self.svm.fit(torch.cat([pseudo, features]), torch.cat([pseudo_labels, labels]))

    def classify(self, features: Tensor) -> Tensor:
        return self.svm.scores(features)
