"""CUDA optimisations that cilx does not use, because their gain is unmeasured. Each patches the current process."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilx.engine import compiler
from cilx.engine.runtime import Runtime
from cilx.nn.network import run_backbone


def enable_autotuning() -> None:
    """cuDNN then chooses kernels by timing, so a resumed run may round differently."""
    activate = Runtime.activate

    def activate_with_autotuning(runtime: Runtime) -> None:
        activate(runtime)
        torch.backends.cudnn.benchmark = True

    patch.object(Runtime, "activate", activate_with_autotuning).start()


def pad_stem_channels() -> None:
    """Tensor cores need a multiple of 8 input channels."""
    forward = nn.Conv2d.forward

    def forward_padded(conv: Any, images: Tensor) -> Tensor:
        if conv.in_channels != 3:
            return forward(conv, images)
        images, weight = (
            F.pad(tensor, (0, 0, 0, 0, 0, 5)).contiguous(memory_format=torch.channels_last)
            for tensor in (images, conv.weight)
        )
        return F.conv2d(images, weight, conv.bias, conv.stride, conv.padding)

    patch.object(nn.Conv2d, "forward", forward_padded).start()


class _OverlappedConvolution(torch.autograd.Function):
    """Its weight gradient runs on a side stream, since no other gradient depends on it."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, conv: nn.Conv2d) -> Tensor:
        device_type = images.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else weight.dtype
        images, weight = images.to(dtype), weight.to(dtype)
        context.save_for_backward(images, weight)
        context.conv = conv
        return F.conv2d(images, weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        conv, inputs = context.conv, (gradient, *context.saved_tensors)
        geometry = (None, conv.stride, conv.padding, conv.dilation, False, (0, 0), conv.groups)
        compute_gradients = partial(torch.ops.aten.convolution_backward, *inputs, *geometry)
        main = torch.cuda.current_stream()
        side = _get_gradient_stream(main)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            weight_gradient = compute_gradients((False, True, False))[1].float()
            conv.weight.grad = weight_gradient if conv.weight.grad is None else conv.weight.grad + weight_gradient
        torch.autograd.Variable._execution_engine.queue_callback(partial(_join_stream, main, side, inputs))
        return compute_gradients((True, False, False))[0] if context.needs_input_grad[0] else None, None, None


def _join_stream(main: torch.cuda.Stream, side: torch.cuda.Stream, inputs: tuple[Tensor, ...]) -> None:
    """The reference to `inputs` keeps `main` from reusing their memory before it has waited."""
    main.wait_stream(side)


@cache
def _get_gradient_stream(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream.device)


def overlap_weight_gradients() -> None:
    """At batch 128 the chain of input gradients leaves part of a large GPU idle."""
    forward = nn.Conv2d.forward

    def forward_overlapped(conv: Any, images: Tensor) -> Tensor:
        if conv.bias is not None or not (conv.weight.requires_grad and images.is_cuda):
            return forward(conv, images)
        return _OverlappedConvolution.apply(images, conv.weight, conv)

    patch.object(nn.Conv2d, "forward", forward_overlapped).start()


def enable_compiler_option(name: str) -> None:
    forward = torch.compile(run_backbone, dynamic=False, options={name: True})
    patch.object(compiler, "_compile_forward", lambda: forward).start()


def call_patched[Result](apply_patch: Callable[[], None], function: Callable[..., Result], *arguments: Any) -> Result:
    apply_patch()
    return function(*arguments)
