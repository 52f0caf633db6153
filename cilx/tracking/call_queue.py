"""Calls to the tracking store, made in order and off the training thread."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

_POLL_SECONDS = 1


class CallQueue:
    """Its thread is a daemon, unlike an executor's, so that a call which is retrying does not delay the exit."""

    def __init__(self, require_reachable: Callable[[], None]) -> None:
        self._require_reachable = require_reachable
        self._calls: deque[Callable[[], Any]] = deque()
        self._condition = threading.Condition()
        self._is_running = False
        self._error: Exception | None = None

    def submit(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Raises an earlier call's error, which stops the run while it can still be resumed."""
        with self._condition:
            self._raise_error()
            self._calls.append(partial(function, *arguments))
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run_calls, name="cilx-tracking", daemon=True).start()

    def flush(self) -> None:
        """Wait for every call, for as long as the store is reachable."""
        with self._condition:
            try:
                while not self._condition.wait_for(lambda: not self._is_running, _POLL_SECONDS):
                    self._require_reachable()
            finally:
                self._calls.clear()
            self._raise_error()

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def _run_calls(self) -> None:
        while call := self._pop_call():
            try:
                call()
            except Exception as error:
                # Later calls depend on this one: a record must not be stored ahead of its checkpoint.
                with self._condition:
                    self._error = error
                    self._calls.clear()

    def _pop_call(self) -> Callable[[], Any] | None:
        with self._condition:
            self._is_running = bool(self._calls)
            self._condition.notify_all()
            return self._calls.popleft() if self._calls else None
