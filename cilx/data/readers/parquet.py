"""Data sets in Hugging Face's parquet layout."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cilx.data.readers.directories import ImagesByClass, RawData
from cilx.errors import UserError


def read_parquet(root: Path, label_column: str, scored: Sequence[str]) -> RawData | None:
    """None if `root` holds no parquet file. The first of the splits `scored` that exists is the test set."""
    directories = [root, *(root / name for name in ("data", "cifar100", "plain_text") if (root / name).is_dir())]
    files = [file for directory in directories for file in sorted(directory.glob("[!.]*.parquet"))]
    if not files:
        return None

    def split(names: Sequence[str]) -> ImagesByClass:
        for name in names:
            if shards := [file for file in files if name in re.split(r"[^a-z]+", file.stem.lower())]:
                return _read_shards(shards, label_column)
        raise UserError(f"{root} has no parquet file with '{names[0]}' in its name.")

    return RawData(split(["train"]), split(scored))


def _read_shards(files: list[Path], label_column: str) -> ImagesByClass:
    import pyarrow
    from pyarrow import parquet

    by_class = defaultdict(list)
    for file in files:
        try:
            table = parquet.read_table(file)
            images = table["img" if "img" in table.column_names else "image"].to_pylist()
            features = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            names = features.get("features", {}).get(label_column, {}).get("names")
            for image, label in zip(images, table[label_column].to_pylist(), strict=True):
                if label < 0:
                    raise ValueError("it has rows without a label")
                by_class[names[label] if names else str(label)].append(image["bytes"] or b"")
        except (pyarrow.ArrowException, KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(f"{file} is not a table of images with a '{label_column}' column: {error}") from error
    return by_class
