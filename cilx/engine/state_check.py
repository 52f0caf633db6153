"""Finding state that a plug-in keeps outside its parameters and persistent buffers, which checkpoints lose."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cilx.data.images import Images
from cilx.engine.checkpoint import Checkpoint
from cilx.engine.method import Method
from cilx.errors import UserError, format_truncated_list

_IGNORED_ATTRIBUTES = {*vars(nn.Module()), "task", "_pending_metrics"}
_MAX_DEPTH = 4
_SAMPLE_COUNT = 16


@torch.no_grad()
def check_saved_state(model: Method, rebuilt: Method, images: Images) -> None:
    """`rebuilt` has grown for the same tasks as `model`, and learned nothing."""
    state = model.state_dict()
    names = sorted(state.keys() ^ rebuilt.state_dict().keys())
    if not names:
        Checkpoint(state, {}).restore(rebuilt)
        expected, actual = dict(_list_values(model)), dict(_list_values(rebuilt))
        differing = [name for name, value in expected.items() if not _is_equal(value, actual.get(name))]
        names = [name for name in differing if isinstance(expected[name], Tensor | np.ndarray)]
        # A counter or a flag is harmless unless a prediction depends on it.
        if differing and not names and not _has_equal_scores(model, rebuilt, images[:_SAMPLE_COUNT]):
            names = differing
    if names:
        raise UserError(
            f"Method '{model.name}' keeps state that a checkpoint would lose: {format_truncated_list(names)}. "
            "Register each in "
            "build() or grow(), as a module, as a parameter or with register_buffer(name, tensor)."
        )


def _list_values(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            if name not in _IGNORED_ATTRIBUTES and not isinstance(getattr(type(module), name, None), cached_property):
                yield from _flatten_value(f"{prefix}.{name}".lstrip("."), value, _MAX_DEPTH)


def _flatten_value(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    children: Any = {}
    match value:
        case Tensor() | np.ndarray() | np.generic() | int() | float() | str():
            yield name, value
        case Images():
            yield name, value.indices
        case dict():
            children = value
        case list() | tuple():
            children = dict(enumerate(value))
        case nn.Module():
            children = value.state_dict()
        case _ if not callable(value):
            children = getattr(value, "__dict__", {})
    for key, child in children.items() if depth else ():
        yield from _flatten_value(f"{name}.{key}", child, depth - 1)


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return isinstance(second, Tensor) and torch.equal(first.cpu().nan_to_num(), second.cpu().nan_to_num())
    return not isinstance(second, Tensor) and np.array_equal(first, second)


def _has_equal_scores(model: Method, rebuilt: Method, images: Images) -> bool:
    try:
        scores = images.map(rebuilt.eval().scores)
    except Exception:
        # It reads an attribute that was never set.
        return False
    return torch.allclose(scores, images.map(model.eval().scores), rtol=1e-4, atol=1e-6)
