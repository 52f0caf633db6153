"""One run on several devices.

Every process runs the whole method on the same global batch with the same random draws. Only the backbone passes
of a training step are split, and their outputs are gathered, so a loss that couples a batch needs no special case.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cilx.engine.runtime import seed_generators
from cilx.nn.backbone import Backbone, BackboneOutput


class ProcessGroup:
    """The processes of one run, as a single process sees them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.rank = dist.get_rank() if size > 1 else 0

    def call_on_leader[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` in the process of rank 0, and return its result in every process."""
        results = [function() if self.rank == 0 else None]
        if self.size > 1:
            dist.broadcast_object_list(results)
        return cast("Result", results[0])

    @contextmanager
    def average_gradients(self, module: nn.Module) -> Iterator[None]:
        """A gathered output's gradient is summed over the processes, so the mean is right for split passes too."""
        with ExitStack() as stack:
            if self.size > 1:
                for parameter in module.parameters():
                    if parameter.requires_grad:
                        stack.enter_context(parameter.register_hook(lambda grad: _AllReduce.apply(grad) / self.size))
            yield


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _AllReduce.apply(*gradients)


def _gather_rows(rows: Tensor, sizes: Sequence[int], rank: int) -> Tensor:
    """Concatenate every process's `rows`. Unlike `all_gather`, a sum of padded copies allows unequal `sizes`."""
    padding = (0, 0) * (rows.ndim - 1) + (sum(sizes[:rank]), sum(sizes[rank + 1 :]))
    return _AllReduce.apply(F.pad(rows, padding))


class _LazyMaps(Sequence[Tensor]):
    """Maps are large, so each is gathered only if a loss reads it."""

    def __init__(self, maps: Iterable[Tensor], gather: Callable[[Tensor], Tensor]) -> None:
        self._getters = [cache(partial(gather, stage)) for stage in maps]

    def __len__(self) -> int:
        return len(self._getters)

    def __getitem__(self, index: Any) -> Any:
        return tuple(get() for get in self._getters[index]) if isinstance(index, slice) else self._getters[index]()


class _GlobalBatchNorm(TorchFunctionMode):
    """Gives BatchNorm the global batch's statistics. torch's SyncBatchNorm has no CPU kernel and changes the module."""

    def __init__(self, sizes: Sequence[int], rank: int) -> None:
        super().__init__()
        self._sizes, self._rank = sizes, rank

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.batch_norm and kwargs["training"]:
            return self._normalize(*args, **kwargs)
        return function(*args, **(kwargs or {}))

    def _normalize(
        self, inputs: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **options: Any
    ) -> Tensor:
        values = inputs.float().movedim(1, -1)
        share = self._sizes[self._rank] / sum(self._sizes)
        local_variance, local_mean = torch.var_mean(values, tuple(range(values.ndim - 1)), correction=0)
        mean = _AllReduce.apply(share * local_mean)
        variance = _AllReduce.apply(share * (local_variance + (local_mean - mean).square()))
        if running_mean is not None and running_var is not None:
            count = values[0].numel() // len(mean) * sum(self._sizes)
            running_mean.lerp_(mean.detach(), options["momentum"])
            running_var.lerp_(variance.detach() * count / (count - 1), options["momentum"])
        scale = (variance + options["eps"]).rsqrt() * (1 if options["weight"] is None else options["weight"])
        shift = (0 if options["bias"] is None else options["bias"]) - mean * scale
        return shift.addcmul(values, scale).movedim(-1, 1).to(inputs.dtype)


class ShardedForward:
    """A backbone pass in which each process computes its part of the batch. Create one per epoch."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._call_count = 0

    def __call__(self, backbone: Backbone, images: Tensor) -> BackboneOutput:
        if len(images) < self._group.size:
            return backbone(images)
        parts, rank = images.tensor_split(self._group.size), self._group.rank
        sizes = [len(part) for part in parts]
        self._call_count += 1
        # Dropout needs other draws in each process, and must leave the shared stream in step.
        with torch.random.fork_rng([images.device] if images.is_cuda else []), _GlobalBatchNorm(sizes, rank):
            seed_generators(torch.initial_seed(), self._call_count, rank)
            features, maps = backbone(parts[rank])
        gather = partial(_gather_rows, sizes=sizes, rank=rank)
        return BackboneOutput(gather(features), cast("tuple[Tensor, ...]", _LazyMaps(maps, gather)))
