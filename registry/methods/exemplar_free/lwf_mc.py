from cilx import catalog
from cilx.engine.method import Method
from cilx.nn.network import Batch, Terms
from cilx.nn.objectives import SigmoidObjective
from cilx.specs import DataInfo, Settings

from ...recipes import make_augmentation_settings, make_schedule_settings


@catalog.method("lwf-mc")
class LwfMc(Method):
    """LwF-MC (Rebuffi et al., 2017): iCaRL's binary loss, without exemplars."""

    distils = True

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        epochs, drops = (60, (20, 30, 40, 50)) if info.is_large else (70, (49, 63))
        # The paper's rate of 2.0 and decay of 1e-5, for a loss that is twenty times its own.
        steps = make_schedule_settings(
            "base", "later", epochs=epochs, drops=drops, gamma=0.2, lr=0.1, weight_decay=2e-4
        )
        return make_augmentation_settings(info) | steps

    def objective(self) -> SigmoidObjective:
        return SigmoidObjective()

    def loss(self, batch: Batch) -> Terms:
        return self.objective().loss(batch, batch.teacher.logits)
