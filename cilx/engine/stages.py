"""The three kinds of stage that a method can plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from cilx.data.images import Images
from cilx.engine.optimizer import ParameterGroup
from cilx.nn.network import Batch, Network, Terms, merge_terms
from cilx.nn.objectives import BaseTerm, Objective
from cilx.specs import Schedule

MIN_BATCH_SIZE = 4
"""On fewer images, BatchNorm's gradient over small maps can be large enough to ruin a network in one step."""


def make_shuffled_batches(labels: Tensor, batch_size: int, smallest: int = MIN_BATCH_SIZE) -> list[Tensor]:
    """Every image once. A short last batch of fewer than `smallest` joins the one before."""
    batches = list(torch.randperm(len(labels)).split(batch_size))
    if len(batches[-1]) < min(smallest, batch_size):
        batches[-2:] = [torch.cat(batches[-2:])]
    return batches


@dataclass(frozen=True, eq=False)
class Features:
    """The data of a `Fit` that skips the backbone: `batch.features` are rows of `values`."""

    values: Tensor
    """[N, ...] on the device."""
    labels: Tensor
    """[N] on the host."""
    forward_count: int = 0
    """For the time estimate: images that the stage's sampler passes through a backbone in each epoch."""

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Fit:
    """Minimise the sum of `loss`'s terms over `data`.

    A step may be replayed as a CUDA graph, so `expand` and `loss` keep their shapes fixed, read nothing
    from the device and change no Python state.
    """

    name: str
    data: Images | Features
    schedule: Schedule
    loss: Callable[[Batch], Terms]
    trainable: Sequence[nn.Module | nn.Parameter]
    """Everything else is frozen, in evaluation mode."""
    freeze_norm: bool = False
    """Keep BatchNorm's running statistics fixed even in trained modules."""
    update_norm: bool = False
    """Update BatchNorm's running statistics even in a backbone that is not trained."""
    expand: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    """Turns a batch of images and labels into the one that `loss` sees."""
    sampler: Callable[[Tensor, int], list[Tensor]] = make_shuffled_batches
    """From labels and batch size to one epoch's batches of positions in `data`, which become `batch.indices`.

    A batch may be [B, 1 + K]: the positions, then K columns for the method's own use.
    """
    clip: Callable[[list[nn.Parameter]], object] | None = None
    """Limits the trained parameters' gradients before each update."""
    is_main: bool = False
    """Whether the trainer adds the add-ons' terms to `loss`."""
    after_step: Callable[[], object] | None = None
    """Called without gradients after each update, as part of the step."""
    groups: Sequence[ParameterGroup] = ()
    """Trained parameters with their own factor on the learning rate, or their own weight decay."""


@dataclass(frozen=True)
class Compute:
    """Call `run` once, in evaluation mode and without gradients."""

    name: str
    run: Callable[[], None]
    forward_count: int = field(default=0, kw_only=True)
    """For the time estimate: passes of one image through a backbone in `run`. A backward pass counts as one."""


@dataclass(frozen=True)
class Scratch:
    """Fill `into` with a network trained from scratch on `data`, or with its copy from the cache."""

    name: str
    data: Images
    objective: Objective
    into: Network
    terms: tuple[BaseTerm, ...] = ()

    def loss(self, batch: Batch) -> Terms:
        return merge_terms(self.objective.loss(batch), *(term.loss(batch) for term in self.terms))


Stage = Fit | Compute | Scratch
