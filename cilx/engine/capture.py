"""Replaying a whole training step as one CUDA graph, which removes the cost of launching its kernels."""

from collections import Counter
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from cilx.blocking import is_interleaved

Step = Callable[..., Tensor]
_WARM_UP_STEPS = 2


@cache
def _get_side_stream(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace per stream. So stages reuse one, and graphs that run concurrently do not."""
    return torch.cuda.Stream(stream.device)


class CapturedStep:
    """Calls `step` for the first batches of each size, as real steps, and replays a graph of it after that."""

    def __init__(self) -> None:
        self._calls: Counter[int] = Counter()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, step: Step, *inputs: Tensor) -> Tensor:
        size = len(inputs[0])
        self._calls[size] += 1
        if self._calls[size] <= _WARM_UP_STEPS:
            return self._warm_up(step, *inputs)
        if size not in self._graphs:
            graph, graph_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
            side = _get_side_stream(torch.cuda.current_stream())
            # Other threads may be waiting for their own streams.
            mode = "thread_local" if is_interleaved() else "global"
            with torch.cuda.graph(graph, stream=side, capture_error_mode=mode):
                self._graphs[size] = (graph, graph_inputs, step(*graph_inputs))
        graph, graph_inputs, terms = self._graphs[size]
        for graph_input, tensor in zip(graph_inputs, inputs, strict=True):
            graph_input.copy_(tensor)
        graph.replay()
        return terms

    def _warm_up(self, step: Step, *inputs: Tensor) -> Tensor:
        """Libraries set themselves up on a stream's first use, which must not happen during capture."""
        main = torch.cuda.current_stream()
        side = _get_side_stream(main)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            terms = step(*inputs)
        main.wait_stream(side)
        return terms
