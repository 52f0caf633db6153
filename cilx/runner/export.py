"""The loader that exported models name in their MLmodel file. Its module path is part of the stored format."""

from pathlib import Path

from cilx.inference.export import ExportedModel


def _load_pyfunc(path: str) -> ExportedModel:
    return ExportedModel(Path(path))
