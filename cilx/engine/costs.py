"""Measuring a trained model's size and inference cost from the operators that it runs, whatever its structure."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from cilx.engine.method import Method
from cilx.nn.backbone import Backbone


class _OperatorTrace(TorchDispatchMode):
    """Unlike `FlopCounterMode`, it installs no global module hooks, which runs in other threads would trigger."""

    def __init__(self) -> None:
        super().__init__()
        self.flop_count = 0
        self.parameter_sizes: dict[int, int] = {}

    def __torch_dispatch__(self, operator: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        inputs = tree_leaves((args, kwargs))
        self.parameter_sizes |= {id(value): value.numel() for value in inputs if isinstance(value, nn.Parameter)}
        if count_flops := flop_registry.get(getattr(operator, "overloadpacket", None)):
            self.flop_count += count_flops(*args, **kwargs, out_val=result)
        return result


@torch.no_grad()
def measure_costs(model: Method, plain_backbone: Backbone) -> dict[str, float]:
    """`plain_backbone` is a new instance of the run's backbone: the unit of passes, and exempt from the state."""
    size = plain_backbone.info.image_size
    images = torch.full((2, 3, size, size), 0.5, device=plain_backbone.mean.device)
    model.eval()
    plain_backbone.eval()
    with _OperatorTrace() as plain_trace:
        plain_backbone(images)
    with _OperatorTrace() as trace:
        features = model.embed(images)
        embed_flop_count = trace.flop_count
        model.classify(features)
    costs: dict[str, float] = {
        "parameter_count": sum(trace.parameter_sizes.values()),
        "state_bytes": _count_state_bytes(model, plain_backbone),
    }
    if plain_trace.flop_count:
        costs["backbone_passes"] = embed_flop_count / plain_trace.flop_count
    return costs


def _count_state_bytes(model: Method, plain_backbone: Backbone) -> int:
    """All that the next task needs beyond one backbone and the head, with exemplars as uint8 pixels."""
    exempt: list[nn.Module] = [model.head, model.memory]
    if model.distils and model.teacher is not None:
        # Such a teacher is copied from the network when a task starts, so it need not be stored.
        exempt.append(model.teacher)
    tensors = _index_tensors(model)
    stored_bytes = sum(tensors[key].nbytes for key in tensors.keys() - _index_tensors(*exempt).keys())
    backbone_bytes = sum(tensor.nbytes for tensor in _index_tensors(plain_backbone).values())
    exemplar_bytes = len(model.memory.labels) * 3 * plain_backbone.info.stored_size**2
    return max(stored_bytes - backbone_bytes, 0) + exemplar_bytes


def _index_tensors(*modules: nn.Module) -> dict[int, Tensor]:
    return {id(tensor): tensor for module in modules for tensor in chain(module.parameters(), module.buffers())}
