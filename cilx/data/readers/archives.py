"""Unpacking zip and tar archives within limits, and never outside the given directory."""

import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from cilx.cache.paths import format_size, require_space
from cilx.errors import UserError

_MAX_COMPRESSION_RATIO = 100
_ALWAYS_ALLOWED_BYTES = 2**30


def _open_zip(archive: Path) -> zipfile.ZipFile:
    """Names without the UTF-8 flag are cp437 by the standard, but macOS and Linux write UTF-8 there."""
    try:
        return zipfile.ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(archive)


@contextmanager
def _open_archive(archive: Path) -> Iterator[zipfile.ZipFile | tarfile.TarFile]:
    try:
        with _open_zip(archive) if zipfile.is_zipfile(archive) else tarfile.open(archive) as file:
            yield file
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot unpack {archive} as a zip or tar archive: {error}") from error


def extract_archive(archive: Path, directory: Path) -> Path:
    limit, total = max(_ALWAYS_ALLOWED_BYTES, _MAX_COMPRESSION_RATIO * archive.stat().st_size), 0
    directory.mkdir()
    with _open_archive(archive) as file:
        sizes = (m.file_size for m in file.infolist()) if isinstance(file, zipfile.ZipFile) else (m.size for m in file)
        for size in sizes:
            if (total := total + size) > limit:
                raise UserError(
                    f"{archive} unpacks to more than {format_size(limit)}. Unpack it, and give the directory."
                )
        require_space(directory, total, f"Unpacking {archive}")
        if isinstance(file, zipfile.ZipFile):
            file.extractall(directory)
        else:
            file.extractall(directory, filter="data")
    return directory


def iterate_members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Each file's name and content, in the archive's order."""
    with _open_archive(archive) as file:
        if isinstance(file, zipfile.ZipFile):
            for name in file.namelist():
                with file.open(name) as content:
                    yield name, content
        else:
            yield from (
                (member.name, data) for member in file if member.isfile() and (data := file.extractfile(member))
            )
