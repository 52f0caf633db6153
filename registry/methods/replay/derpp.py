from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.data.images import Images
from cilx.data.memory import Memory
from cilx.data.tasks import Task
from cilx.engine.stages import Fit, Stage, make_shuffled_batches
from cilx.engine.task_layout import TaskLayout
from cilx.errors import UserError
from cilx.nn.heads import ClassWeights
from cilx.nn.network import Batch, Terms
from cilx.specs import ComponentSpec, DataInfo, Settings

from ...recipes import make_schedule_settings
from .replay import Replay

NO_SLOT = -1
"""As an index it names the scratch row at the end of `Derpp.stored_logits`."""


def draw_slots(offer_count: int, size: int, capacity: int, count: int) -> list[int]:
    """The slots of the next `count` offers to a reservoir of `size` images, or `NO_SLOT` for those not stored."""
    offers = torch.arange(offer_count, offer_count + count)
    slots = (torch.rand(count, dtype=torch.float64) * (offers + 1)).long()
    slots[slots >= capacity] = NO_SLOT
    free_count = min(count, capacity - size)
    slots[:free_count] = torch.arange(size, size + free_count)
    return slots.tolist()


class ReservoirSampler:
    """Simulates an epoch's reservoir on the host, which is possible as its draws do not depend on the network.

    A batch's rows are the current images, then two replay draws of `batch_size` each. Its columns are the position
    in `data`, and the slot that the row writes (current images) or reads (replay).
    """

    def __init__(self, task: Task, memory: Memory, offer_count: Tensor, capacity: int) -> None:
        self.data: Images = task.data + memory.images(task)
        self._memory, self._offer_count, self._capacity = memory, offer_count, capacity
        self._new_image_count = len(task.data)
        self._positions = list(range(len(task.data), len(self.data)))

    def __call__(self, labels: Tensor, batch_size: int) -> list[Tensor]:
        batches, offer_count = [], int(self._offer_count)
        for current in make_shuffled_batches(labels[: self._new_image_count], batch_size):
            replay_rows = [*self._draw_replay(current, batch_size), *self._draw_replay(current, batch_size)]
            batches.append(torch.tensor(self._offer(current.tolist(), offer_count) + replay_rows))
            offer_count += len(current)
        self._offer_count.fill_(offer_count)
        self._memory.store(self.data[torch.tensor(self._positions)])
        return batches

    def _draw_replay(self, current: Tensor, count: int) -> list[tuple[int, int]]:
        """Always `count` rows, for fixed shapes: a smaller reservoir is repeated, and an empty one is masked."""
        if not self._positions:
            return [(int(current[index % len(current)]), NO_SLOT) for index in range(count)]
        slots = torch.randperm(len(self._positions))[torch.arange(count) % len(self._positions)]
        return [(self._positions[slot], slot) for slot in slots.tolist()]

    def _offer(self, positions: list[int], offer_count: int) -> list[tuple[int, int]]:
        slots = draw_slots(offer_count, len(self._positions), self._capacity, len(positions))
        # Of several offers to one slot only the last is stored, so that the device's writes do not race.
        stored = {slot: position for slot, position in zip(slots, positions, strict=True) if slot != NO_SLOT}
        for slot, position in stored.items():
            self._positions[slot : slot + 1] = [position]
        pairs = zip(positions, slots, strict=True)
        return [(position, slot if stored.get(slot) == position else NO_SLOT) for position, slot in pairs]


def _resize_to_stored_shape(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """The number of future classes in a checkpoint differs from the replayed one once a run is extended."""
    for name, parameter in module.named_parameters():
        parameter.data = parameter.new_empty(state[prefix + name].shape)


@catalog.method("derpp")
class Derpp(Replay):
    """DER++ (Buzzega et al., 2020): replay of labels and of stored logits from a reservoir, from the first task on."""

    class Spec(ComponentSpec):
        alpha: float = Field(0.3, ge=0, description="Weight of the squared error to the stored logits")
        beta: float = Field(0.5, ge=0, description="Weight of the replayed cross-entropy; 0 is plain DER")

    spec: Spec
    stored_logits: Tensor
    offer_count: Tensor

    @classmethod
    def defaults(cls, info: DataInfo) -> Settings:
        optimizer: Settings = {"lr": 0.03, "momentum": 0, "weight_decay": 0, "batch_size": 32, "gamma": 0.2}
        return {"memory.total": 500} | make_schedule_settings("base", "later", epochs=50, drops=(35, 45), **optimizer)

    def build(self) -> None:
        self.future = self.head.initialize_weights(0)
        self.register_buffer("stored_logits", torch.zeros(1, 1))
        self.register_buffer("offer_count", torch.zeros((), dtype=torch.long))

    def check(self, layout: TaskLayout) -> None:
        for name in self.addons:
            raise UserError(
                f"Add-on '{name}' needs one forward pass over new images and class-balanced exemplars, but method "
                f"'derpp' replays a reservoir in separate passes. Remove --with {name}, or choose another method."
            )

    def grow(self, task: Task) -> None:
        """The new classes take over their rows of `future`, which all earlier tasks have trained."""
        super().grow(task)
        missing_count = task.total_class_count - task.old_class_count - len(self.future.weight)
        missing = self.head.initialize_weights(missing_count).to(self.offer_count.device)
        weight, bias = torch.cat([self.future.weight, missing.weight]), torch.cat([self.future.bias, missing.bias])
        count = task.new_class_count
        self.head.new = ClassWeights(weight[:count].clone(), bias[:count].clone())
        self.future = ClassWeights(weight[count:].clone(), bias[count:].clone())
        self.future.register_load_state_dict_pre_hook(_resize_to_stored_shape)
        logits = F.pad(self.stored_logits, (0, 0, 0, self._get_capacity(task) + 1 - len(self.stored_logits)))
        # A class that was unknown when a slot was written gets that slot's lowest logit.
        lowest = logits.amin(1, keepdim=True).expand(-1, task.total_class_count - logits.shape[1])
        self.stored_logits = torch.cat([logits, lowest], dim=1)

    def plan(self, task: Task) -> Iterator[Stage]:
        name, schedule = ("later", self.recipe.later) if task.index else ("base", self.recipe.base)
        schedule = schedule.model_copy(update={"epochs": schedule.count_epochs(len(task.data))})
        sampler = ReservoirSampler(task, self.memory, self.offer_count, self._get_capacity(task))
        trainable = [self.backbone, self.head, self.future]
        yield Fit(name, sampler.data, schedule, self.loss, trainable, sampler=sampler, is_main=True)

    def loss(self, batch: Batch) -> Terms:
        replay_count = (self.recipe.later if self.task.index else self.recipe.base).batch_size
        sizes = [len(batch.labels) - 2 * replay_count, replay_count, replay_count]
        (current, dark, replayed), (labels, _, replayed_labels) = batch.images.split(sizes), batch.labels.split(sizes)
        write_slots, read_slots, _ = batch.indices[:, 1].split(sizes)
        logits, has_replay = self._compute_logits(batch, current), read_slots[0] != NO_SLOT
        terms = {"ce": F.cross_entropy(logits, labels)}
        if self.spec.alpha:
            error = F.mse_loss(self._compute_logits(batch, dark), self.stored_logits[read_slots])
            terms["mse"] = self.spec.alpha * has_replay * error
        if self.spec.beta:
            error = F.cross_entropy(self._compute_logits(batch, replayed), replayed_labels)
            terms["replay_ce"] = self.spec.beta * has_replay * error
        self.stored_logits[write_slots] = logits.detach()
        self.stored_logits[NO_SLOT].zero_()
        return terms

    def _compute_logits(self, batch: Batch, images: Tensor) -> Tensor:
        """[B, all classes], from a forward pass with its own BatchNorm statistics."""
        features = batch.extract(self.backbone, images).features
        future_logits = F.linear(features, self.future.weight.flatten(0, 1), self.future.bias.flatten())
        return torch.cat([self.head(features), future_logits], dim=1)

    def _get_capacity(self, task: Task) -> int:
        return self.memory.spec.total or self.memory.spec.per_class * task.seen_class_count
