from pydantic import Field
from torch import Tensor

from cilx import catalog
from cilx.engine.frozen import FrozenMethod
from cilx.engine.task_layout import TaskLayout
from cilx.nn.svm import LinearSvm
from cilx.specs import ComponentSpec


@catalog.method("deesil")
class Deesil(FrozenMethod):
    """DeeSIL (Belouadah and Popescu, 2018): an SVM per class on frozen features, never fitted again."""

    class Spec(ComponentSpec):
        c: float = Field(1, ge=1e-5, le=1e4, description="The SVM's C")

    spec: Spec

    def build(self) -> None:
        self.svm = LinearSvm(self.backbone.feature_dim, self.spec.c)

    def check(self, layout: TaskLayout) -> None:
        # A class's only negatives are the other classes of its task.
        layout.require("deesil", classes=2)

    def fit_classifier(self, features: Tensor, labels: Tensor) -> None:
        self.svm.fit(features, labels)

    def classify(self, features: Tensor) -> Tensor:
        return self.svm.scores(features)
