from collections.abc import Iterator

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.images import Images
from cilx.data.memory import Memory
from cilx.data.tasks import Task
from cilx.engine.stages import Compute, Stage
from cilx.engine.task_layout import TaskLayout
from cilx.errors import UserError
from cilx.nn.losses import softmax_distillation
from cilx.nn.network import Batch, Terms
from cilx.specs import ComponentSpec, MemorySpec

from .replay import Replay


class Correction(nn.Module):
    """`alpha * z + beta` on the logits, with one pair per task. Only the newest pair is trained."""

    old: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("old", torch.empty(2, 0))
        self.pair = nn.Parameter(torch.tensor([1.0, 0.0]))

    def start_task(self, old_classes: int) -> None:
        self.old = self._get_pairs(old_classes).detach()
        self.pair = nn.Parameter(self.pair.new_tensor([1.0, 0.0]))

    def forward(self, logits: Tensor) -> Tensor:
        alpha, beta = self._get_pairs(logits.shape[1])
        return alpha * logits + beta

    def _get_pairs(self, classes: int) -> Tensor:
        return torch.cat([self.old, self.pair[:, None].expand(2, classes - self.old.shape[1])], dim=1)


def fit_correction(logits: Tensor, labels: Tensor, old: int, beta_penalty: float, max_iterations: int) -> Tensor:
    """The (alpha, beta) on the columns of [N, classes] `logits` from `old` on that minimise the cross-entropy."""
    pair = logits.new_tensor([1.0, 0.0]).requires_grad_()
    optimizer = torch.optim.LBFGS([pair], max_iter=max_iterations, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        alpha, beta = pair
        loss = F.cross_entropy(torch.cat([logits[:, :old], alpha * logits[:, old:] + beta], dim=1), labels)
        # Where the held-out images are separable, the small last term keeps alpha finite.
        loss = loss + beta_penalty * beta**2 + 1e-4 * (alpha - 1) ** 2
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return pair.detach()


@catalog.method("bic")
class Bic(Replay):
    """BiC (Wu et al., 2019): replay and distillation, then a bias correction fitted on held-out exemplars."""

    class Spec(ComponentSpec):
        held_out: float = Field(0.1, gt=0, le=0.5, description="Share of the memory held out; at least 1 a class")
        temperature: float = Field(2, gt=0, description="Temperature of the distillation")
        bias_epochs: int = Field(200, ge=0, description="Most full-batch L-BFGS iterations of the bias correction")
        beta_penalty: float = Field(0.05, ge=0, description="Weight of beta squared in its loss")

    spec: Spec
    distils = True

    def build(self) -> None:
        self.correction = Correction()
        self.held_out = Memory(MemorySpec(selection="random"))

    def check(self, layout: TaskLayout) -> None:
        quota = self.memory.spec.get_quota
        if (smallest := quota(sum(layout.sizes))) < 2:
            raise UserError(f"Method 'bic' requires at least 2 exemplars per class, but has {smallest}.")
        layout.require("bic", images=self._count_held_out(quota(layout.sizes[0])) + 2)

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.correction.start_task(task.old_class_count)

    def plan(self, task: Task) -> Iterator[Stage]:
        quota = self.memory.spec.get_quota(task.seen_class_count)
        held = self._count_held_out(quota)
        yield Compute("split", lambda: self.held_out.add(task.data, held, self.embed))
        data = task.data[~torch.isin(task.data.indices, self.held_out.images(task).indices)]
        yield self.make_training_stage(task, data=data)
        if task.index:
            yield Compute("bias", lambda: self._fit_correction(self.held_out.images(task)))
        yield Compute("exemplars", lambda: self.memory.add(data, quota - held, self.embed))

    def loss(self, batch: Batch) -> Terms:
        share = self.task.old_class_count / self.task.seen_class_count
        logits, teacher_logits = self.correction(batch.logits), self.correction(batch.teacher.logits)
        return {
            "ce": (1 - share) * F.cross_entropy(logits, batch.labels),
            "distillation": share * softmax_distillation(logits, teacher_logits, self.spec.temperature),
        }

    def classify(self, features: Tensor) -> Tensor:
        return self.correction(self.head(features))

    def _fit_correction(self, images: Images) -> None:
        logits, spec = images.map(self.scores).cpu().double(), self.spec
        pair = fit_correction(logits, images.labels, self.task.old_class_count, spec.beta_penalty, spec.bias_epochs)
        self.correction.pair.copy_(pair)

    def _count_held_out(self, quota: int) -> int:
        return max(1, round(quota * self.spec.held_out))
