"""Fused optimisers whose whole state exists before the first step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cilx.engine.runtime import Runtime
from cilx.specs import Schedule


@dataclass(frozen=True)
class ParameterGroup:
    """Trained parameters whose learning rate or weight decay differs from the schedule's."""

    parts: Sequence[nn.Module | nn.Parameter]
    lr_scale: float = 1.0
    """Multiplies the schedule's learning rate at every step."""
    weight_decay: float | None = None
    """Replaces the schedule's."""


def list_parameters(parts: Sequence[nn.Module | nn.Parameter]) -> list[nn.Parameter]:
    return [parameter for part in parts for parameter in (part.parameters() if isinstance(part, nn.Module) else [part])]


class Optimizer:
    """State that exists from the start can be captured in a graph, and restored in its parameter's layout."""

    def __init__(
        self,
        parameters: list[nn.Parameter],
        schedule: Schedule,
        runtime: Runtime,
        groups: Sequence[ParameterGroup] = (),
    ) -> None:
        self._parameters = parameters
        on_cuda = runtime.device.type == "cuda"
        torch_groups = _split_into_groups(parameters, groups, schedule)
        for group in torch_groups:
            # A graph reads the rate from the device.
            group["lr"] = torch.tensor(group["lr"], device=runtime.device) if on_cuda else group["lr"]
        self._inner: torch.optim.Optimizer
        if schedule.optimizer == "sgd":
            self._inner = torch.optim.SGD(torch_groups, momentum=schedule.momentum, fused=True)
            slots = ["momentum_buffer"]
        else:
            adam = torch.optim.AdamW if schedule.optimizer == "adamw" else torch.optim.Adam
            self._inner = adam(torch_groups, betas=(schedule.momentum, 0.999), fused=True, capturable=on_cuda)
            slots = ["exp_avg", "exp_avg_sq"]
        for parameter in parameters:
            self._inner.state[parameter] = {slot: torch.zeros_like(parameter) for slot in slots}
            if schedule.optimizer != "sgd":
                self._inner.state[parameter]["step"] = torch.zeros((), device=runtime.device)
        self._scaler = torch.amp.GradScaler(enabled=runtime.precision == "fp16")

    def set_learning_rate(self, rate: float) -> None:
        for group in self._inner.param_groups:
            scaled = rate * group["lr_scale"]
            group["lr"] = group["lr"].fill_(scaled) if isinstance(group["lr"], Tensor) else scaled

    def backward_and_step(self, loss: Tensor, clip: Callable[[list[nn.Parameter]], object] | None) -> None:
        self._scaler.scale(loss).backward()
        if clip:
            self._scaler.unscale_(self._inner)
            clip(self._parameters)
        self._scaler.step(self._inner)
        self._scaler.update()
        self._inner.zero_grad()

    def get_state(self) -> dict[str, Tensor]:
        scaler = {f"scaler.{key}": torch.tensor(value) for key, value in self._scaler.state_dict().items()}
        return self._get_state_tensors() | scaler

    def restore(self, state: dict[str, Tensor]) -> None:
        for key, tensor in self._get_state_tensors().items():
            tensor.copy_(state[key])
        self._scaler.load_state_dict({key: state[f"scaler.{key}"].item() for key in self._scaler.state_dict()})

    def _get_state_tensors(self) -> dict[str, Tensor]:
        states = (self._inner.state[parameter] for parameter in self._parameters)
        return {f"{index}.{slot}": tensor for index, state in enumerate(states) for slot, tensor in state.items()}


def _split_into_groups(
    parameters: list[nn.Parameter], groups: Sequence[ParameterGroup], schedule: Schedule
) -> list[dict[str, Any]]:
    """A parameter belongs to the first of `groups` that lists it, or else takes the schedule's values."""
    remaining, torch_groups = {id(parameter): parameter for parameter in parameters}, []
    for group in (*groups, ParameterGroup(parameters)):
        if members := [remaining.pop(id(p)) for p in list_parameters(group.parts) if id(p) in remaining]:
            decay = schedule.weight_decay if group.weight_decay is None else group.weight_decay
            scale = group.lr_scale
            torch_groups.append(
                {"params": members, "lr": schedule.lr * scale, "lr_scale": scale, "weight_decay": decay}
            )
    return torch_groups
