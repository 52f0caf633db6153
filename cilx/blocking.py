"""Marking blocking calls, during which other runs that are interleaved in this process may proceed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

blocking_handler: ContextVar[Callable[[], AbstractContextManager[None]]] = ContextVar("handler", default=nullcontext)


def allow_other_runs() -> AbstractContextManager[None]:
    """The body must draw no random number and queue no work on a device."""
    return blocking_handler.get()()


def is_interleaved() -> bool:
    return blocking_handler.get() is not nullcontext
