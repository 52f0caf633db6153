"""Listing and deleting cache entries. Only cilx's own name patterns match, since `CILX_CACHE` may hold other files."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from cilx.cache.paths import get_cache_directory

_KINDS = (
    ("download", "downloads", r".*(?<!\.lock)"),
    ("packed images", "data", r"[a-z0-9_-]+-[0-9a-f]{20}(\.draft)?"),
    ("model", "models", r"[0-9a-f]{20}\.safetensors"),
    ("unfinished model", "models", r"[0-9a-f]{20}\.partial"),
    ("features", "features", r"[0-9a-f]{20}"),
    ("unfinished run", "runs", r"[0-9a-f]{32}"),
)


@dataclass(frozen=True)
class CacheItem:
    kind: str
    path: Path
    size: int


def list_cache_items() -> list[CacheItem]:
    return [
        CacheItem(kind, path, sum(file.lstat().st_size for file in (path.rglob("*") if path.is_dir() else [path])))
        for kind, directory, pattern in _KINDS
        for path in sorted(get_cache_directory(directory).iterdir())
        if re.fullmatch(pattern, path.name) and not path.is_symlink()
    ]


def remove_cache_item(item: CacheItem) -> bool:
    """Delete `item.path`. Return False if another process holds its lock."""
    try:
        with FileLock(f"{str(item.path).removesuffix('.draft')}.lock", timeout=0):
            shutil.rmtree(item.path) if item.path.is_dir() else item.path.unlink(missing_ok=True)
    except Timeout:
        return False
    return True
