from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.engine.frozen import FrozenMethod
from cilx.nn.objectives import Objective
from cilx.nn.prototypes import Distance, Prototypes
from cilx.specs import ComponentSpec


@catalog.method("feat-star")
class FeatStar(FrozenMethod):
    """Feat* (Chen and Chang, 2023): nearest class mean on the frozen base model."""

    class Spec(ComponentSpec):
        distance: Distance = Field("cosine", description="Distance from a feature to the class means")
        rotation: bool = Field(False, description="Use RAD's base model, trained with rotation labels")

    spec: Spec

    def objective(self) -> Objective:
        return Objective(rotation=self.spec.rotation)

    def build(self) -> None:
        self.prototypes = Prototypes(self.backbone.feature_dim)

    def fit_classifier(self, features: Tensor, labels: Tensor) -> None:
        self.prototypes.add(features, labels)

    def classify(self, features: Tensor) -> Tensor:
        return self.prototypes.scores(features, self.spec.distance)
