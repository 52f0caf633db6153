from torch import Tensor

from cilx import catalog
from cilx.engine.frozen import FrozenMethod
from cilx.nn.prototypes import Prototypes


@catalog.method("simplecil")
class SimpleCil(FrozenMethod):
    """SimpleCIL (Zhou et al., 2024): the nearest class mean by cosine, on frozen pretrained features."""

    default_recipe = "pretrained"

    def build(self) -> None:
        self.prototypes = Prototypes(self.backbone.feature_dim)

    def fit_classifier(self, features: Tensor, labels: Tensor) -> None:
        self.prototypes.add(features, labels)

    def classify(self, features: Tensor) -> Tensor:
        return self.prototypes.scores(features, "cosine")
