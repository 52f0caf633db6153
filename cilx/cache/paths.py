"""Cache directories, atomic writes, file locks and disk space checks."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from cilx.blocking import allow_other_runs
from cilx.errors import UserError, add_path_to_errors


def get_cache_directory(*parts: str) -> Path:
    """Return a directory of the cache, creating it if it is missing."""
    root = Path(os.environ.get("CILX_CACHE") or user_cache_path("cilx")).expanduser().absolute()
    directory = root.joinpath(*parts)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is written. The caller holds a lock on `path`."""
    temporary_path = path.with_name(f"{path.name}.draft")
    temporary_path.unlink(missing_ok=True)
    try:
        with add_path_to_errors(path):
            yield temporary_path
            with temporary_path.open("rb+") as written:
                os.fsync(written.fileno())
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def acquire_lock(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold an exclusive lock on `path`. The operating system releases it if this process is killed."""
    lock = FileLock(f"{path}.lock")
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        on_wait()
        with allow_other_runs():
            held = lock.acquire()
    with held:
        yield


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def require_space(directory: Path, size: int, purpose: str) -> None:
    if size > (free := shutil.disk_usage(directory).free):
        raise UserError(
            f"{purpose} needs {format_size(size)} in {get_cache_directory()}, which has {format_size(free)} free. "
            "Run `cilx cache --prune`, or set CILX_CACHE to a directory on a larger disk."
        )
