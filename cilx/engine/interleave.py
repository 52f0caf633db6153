"""Several runs in the threads of one process, each on its own CUDA stream, so that their kernels overlap.

Separate processes would only share the GPU in time slices. One thread runs at a time, with its own random
state, and another takes over only at a blocking call. So each run has the same numbers as it has alone.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cilx.blocking import allow_other_runs, blocking_handler, is_interleaved

_STEPS_PER_EVENT = 16


class Interleaver:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._stop_error: BaseException | None = None
        self._thread_state = threading.local()

    def call[Result](self, function: Callable[[], Result]) -> Result:
        """Run `function` in the current thread, interleaved with other threads' calls."""
        with self._lock:
            self._raise_if_stopped()
            if self._device.type == "cuda":
                self._activate_stream()
            token = blocking_handler.set(self._release_lock)
            try:
                return function()
            finally:
                blocking_handler.reset(token)

    def stop(self, error: BaseException) -> None:
        """Raise `error` in every thread after its next blocking call."""
        self._stop_error = error

    def _raise_if_stopped(self) -> None:
        if self._stop_error:
            raise self._stop_error

    def _activate_stream(self) -> None:
        state = self._thread_state
        if not hasattr(state, "stream"):
            state.stream = torch.cuda.Stream(self._device)
            # A graph reads its seed from tensors of the generator state, so concurrent graphs cannot share one.
            state.generator = self._get_cuda_generator().clone_state()
        torch.cuda.set_stream(state.stream)
        self._get_cuda_generator().graphsafe_set_state(state.generator)

    def _get_cuda_generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self._device.index]

    @contextmanager
    def _release_lock(self) -> Iterator[None]:
        random_state = torch.get_rng_state()
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()
            torch.set_rng_state(random_state)
            if self._device.type == "cuda":
                self._activate_stream()
        self._raise_if_stopped()


class QueueLimiter:
    """Waits for the device explicitly. A launch into a full queue would block without letting other runs proceed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._step_count = 0
        self._previous_event: torch.Event | None = None

    def count_step(self) -> None:
        self._step_count += 1
        if self._step_count % _STEPS_PER_EVENT == 0:
            event, self._previous_event = self._previous_event, self._record_event()
            _wait_for_event(event)

    def wait_until_idle(self) -> None:
        _wait_for_event(self._record_event())

    def _record_event(self) -> torch.Event | None:
        if self._device.type != "cuda" or not is_interleaved():
            return None
        return torch.cuda.current_stream(self._device).record_event()


def _wait_for_event(event: torch.Event | None) -> None:
    with allow_other_runs():
        if event is not None:
            event.synchronize()
