from collections.abc import Iterator
from typing import ClassVar

import torch.nn.functional as F
from pydantic import Field
from torch import nn

from cilx import catalog
from cilx.data.tasks import Task
from cilx.engine.stages import Compute, Stage
from cilx.nn.network import Batch, Terms
from cilx.specs import Schedule, Settings

from .cold_start import discard_parameters
from .cosine_lwf import CosineLwf


@catalog.method("ldc")
class Ldc(CosineLwf):
    """Learnable Drift Compensation (Gomez-Villa et al., 2024): LwF whose old means follow a fitted linear map."""

    class Spec(CosineLwf.Spec):
        projector_epochs: int = Field(20, ge=1, le=100_000, description="Epochs that fit the projector")
        projector_lr: float = Field(1e-3, gt=0, le=1e30, description="Adam's rate for the projector")
        projector_min_steps: int = Field(400, ge=0, le=10**7, description="A small task repeats passes to reach this")

    spec: Spec
    recipe_settings: ClassVar[dict[str, Settings]] = {"slim": {"method.augment": False}}

    def grow(self, task: Task) -> None:
        super().grow(task)
        if task.index:
            self.projector = nn.Linear(self.backbone.feature_dim, self.backbone.feature_dim, bias=False)

    def make_drift_stages(self) -> Iterator[Stage]:
        spec = self.spec
        schedule = Schedule(
            epochs=spec.projector_epochs,
            min_steps=spec.projector_min_steps,
            lr=spec.projector_lr,
            optimizer="adam",
            weight_decay=0,
            decay="steps",
        )
        yield self.make_pair_stage("projector", schedule, loss=self._compute_projector_loss, trainable=[self.projector])
        yield Compute("drift", self._move_means)

    def _compute_projector_loss(self, batch: Batch) -> Terms:
        old_features, new_features = batch.features.unbind(1)
        return {"mse": F.mse_loss(self.projector(old_features), new_features)}

    def _move_means(self) -> None:
        self.prototypes.means = self.projector(self.prototypes.means)
        discard_parameters(self.projector)
