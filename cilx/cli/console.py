"""What all commands share: the two output streams, and how errors end a command."""

import atexit
import gc
import json
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from functools import wraps
from typing import Annotated, Any

import typer
from rich.console import Console

from cilx.errors import Terminated, UserError, describe_expected_error, raise_terminated, redact_credentials

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document on standard output.")]


def create_console(stderr: bool = False) -> Console:
    """Markup is off, so that users' text stays text."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def reserve_stdout_for_json(as_json: bool) -> AbstractContextManager[Any]:
    """Redirect other output to stderr if `as_json`, so that stdout holds only the JSON document."""
    return redirect_stdout(sys.stderr if as_json else sys.stdout)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


@atexit.register
def _unfreeze_for_triton() -> None:
    """Triton's bindings report every type that the last garbage collection did not free as a leak."""
    if "triton" in sys.modules:
        gc.unfreeze()


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """For code that allocates many long-lived objects and little garbage, such as importing torch or MLflow."""
    gc.disable()
    try:
        yield
    finally:
        # Later collections, and those at exit, then pass over these objects too.
        gc.freeze()
        gc.enable()


@contextmanager
def handle_stop_signals(messages: Console) -> Iterator[None]:
    """Ctrl-C and SIGTERM end the command, with the run marked as stopped."""
    previous_handler = signal.signal(signal.SIGTERM, raise_terminated)
    try:
        yield
    except (KeyboardInterrupt, Terminated) as stop:
        messages.print("Stopped. The same command resumes from here.")
        raise typer.Exit(128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)) from stop
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def report_errors(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def wrapper(**options: Any) -> None:
        try:
            command(**options)
        except (typer.Exit, typer.Abort, BrokenPipeError):
            raise
        except (Exception, SystemExit) as error:
            message = describe_expected_error(error)
            text = f"Error: {message}" if message else redact_credentials(traceback.format_exc())
            # Not wrapped, so that paths and addresses can be copied.
            create_console(stderr=True).print(text, style="red", soft_wrap=True)
            raise typer.Exit(2 if message and isinstance(error, UserError | OSError) else 1) from error

    return wrapper
