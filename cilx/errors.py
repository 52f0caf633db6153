"""The errors that end a command with a message in place of a traceback."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import NoReturn
from urllib.parse import unquote

_URI_PASSWORD = re.compile(r"(://[^\s:/@]*:)(\S*)@")
_STORAGE_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some disk space"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Correct the permissions or use another directory"),
    **dict.fromkeys((errno.ENOTDIR, errno.EISDIR, errno.EEXIST), "Correct the path"),
}


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the remedy."""


class LossConflictError(UserError):
    """An add-on's loss cannot be added to its host's."""


class DivergedError(Exception):
    """Training produced a value that is not finite, or constant features."""


class Terminated(BaseException):
    """SIGTERM arrived. Distinct from SystemExit, which a plug-in may raise to report an error."""


def raise_terminated(signal_number: int, frame: object) -> NoReturn:
    raise Terminated


class TimeLimitReached(BaseException):
    """Training stopped at a checkpoint because its deadline passed. Like KeyboardInterrupt, it is not a failure."""


def make_unknown_name_error(what: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a misspelt name, suggesting the nearest known one."""
    choices = sorted(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5):
        return UserError(f"Unknown {what} '{name}'. Did you mean '{by_lower_case[nearest[0]]}'?")
    return UserError(f"Unknown {what} '{name}'. Choose from: {format_truncated_list(choices, 30)}.")


def format_truncated_list(items: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    names = [str(item) for item in items]
    rest = [f"and {len(names) - limit} more"] if len(names) > limit else []
    return separator.join(names[:limit] + rest)


@contextmanager
def add_path_to_errors(path: object) -> Iterator[None]:
    """A failed write raises an `OSError` that names no file."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def describe_expected_error(error: BaseException) -> str | None:
    """The message for an error whose cause a traceback would not help to find. None for any other."""
    if isinstance(error, UserError | DivergedError):
        return redact_credentials(str(error))
    if isinstance(error, SystemExit):
        return redact_credentials(f"A plug-in or library called sys.exit({error.code!r}).")
    if isinstance(error, OSError) and error.errno in _STORAGE_REMEDIES:
        path = error.filename2 or error.filename
        return (
            f"{error.strerror}{f': {path}' if path else ''}. {_STORAGE_REMEDIES[error.errno]}, and repeat the command."
        )
    return None


def redact_credentials(text: str) -> str:
    """Replace the passwords in URIs, and MLflow's credentials wherever they occur, by asterisks."""
    uri = _URI_PASSWORD.search(os.environ.get("MLFLOW_TRACKING_URI", ""))
    secrets = [os.environ.get(f"MLFLOW_TRACKING_{name}", "") for name in ("PASSWORD", "TOKEN")]
    secrets += [uri[2], unquote(uri[2])] if uri else []
    for secret in filter(None, secrets):
        # Within a word, a short password would be a coincidence, and replacing it would reveal it.
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return _URI_PASSWORD.sub(r"\1***@", text)
