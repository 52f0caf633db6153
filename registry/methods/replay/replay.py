from typing import ClassVar

import torch.nn.functional as F

from cilx import catalog
from cilx.engine.method import Exemplars, Method
from cilx.nn.network import Batch, Terms
from cilx.specs import DataInfo, Settings

from ...recipes import require_sgd


@catalog.method("replay")
class Replay(Method):
    """Naive replay: cross-entropy on one shuffle of the new images and the exemplars."""

    default_recipe = "clad"
    exemplars: ClassVar[Exemplars] = "required"

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        return {"memory.per_class": 20} | require_sgd(0.1)

    def loss(self, batch: Batch) -> Terms:
        return {"ce": F.cross_entropy(batch.logits, batch.labels)}
