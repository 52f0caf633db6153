"""What the methods that train prompts or adapters on a frozen transformer share."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cilx.data.tasks import Task
from cilx.engine.method import Method
from cilx.engine.stages import Compute, Fit, Stage
from cilx.engine.task_layout import TaskLayout
from cilx.errors import UserError
from cilx.specs import Settings

from ...recipes import make_schedule_settings


def make_tuning_settings(epochs: int, batch_size: int, **fields: Any) -> Settings:
    """The schedule of every task. The other fields of `recipe.base` are left to the reference model."""
    base = {"recipe.base.epochs": epochs, "recipe.base.batch_size": batch_size}
    return base | make_schedule_settings("later", epochs=epochs, batch_size=batch_size, **fields)


def select_rows(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]` as a matrix product, whose gradient is summed in a fixed order."""
    one_hot = indices[..., None] == torch.arange(len(table), device=indices.device)
    return torch.tensordot(one_hot.to(table.dtype), table, dims=1)


class TransformerMethod(Method):
    """Subclasses write `list_trainable`, `loss` and `embed`. `batch.features` is the unmodified class token."""

    default_recipe = "pretrained"
    recipe_settings: ClassVar[dict[str, Settings]] = {"slim": {"backbone.name": "vit-slim"}}

    def list_trainable(self) -> Sequence[nn.Module | nn.Parameter]:
        """What the current task trains."""
        raise NotImplementedError

    def check(self, layout: TaskLayout) -> None:
        if self.get_base_terms():
            raise UserError(f"The add-on trains the backbone, which method '{self.name}' freezes. Remove --with.")

    def plan(self, task: Task) -> Iterator[Stage]:
        schedule, base = self.recipe.later, self.recipe.base
        if task.index == 0 and self.backbone.is_pretrained(self.backbone.spec):
            schedule = schedule.model_copy(
                update={"epochs": base.epochs, "batch_size": base.batch_size, "min_steps": 0}
            )
        elif task.index == 0:
            # The base model stands in for pretraining. Its head would outscore those that later tasks train.
            yield self.make_training_stage(task)
            yield Compute("head", self._reset_head)
        schedule = schedule.model_copy(update={"epochs": schedule.count_epochs(len(task.data))})
        yield Fit(
            "later" if task.index else "first", task.data, schedule, self.loss, self.list_trainable(), is_main=True
        )

    def require_transformer(self, blocks: Sequence[int] = (), remedy: str = "") -> None:
        if not (block_count := self.backbone.block_count):
            raise UserError(
                f"Method '{self.name}' requires a plain ViT with a class token. "
                f"Use --backbone timm/vit_base_patch16_224.augreg_in21k or another timm ViT{remedy}."
            )
        if len(set(blocks)) < len(blocks) or not set(blocks) <= set(range(block_count)):
            raise UserError(
                f"Method '{self.name}' requires distinct block indices from 0 to {block_count - 1}, "
                f"but its settings have {list(blocks)}."
            )

    def _reset_head(self) -> None:
        self.head.new.load_state_dict(self.head.initialize_weights(self.task.new_class_count).state_dict())
