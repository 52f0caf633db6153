"""The classes and image counts of a data set, without decoding any image."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cilx.cache.paths import get_cache_directory
from cilx.data.dataset import Dataset
from cilx.data.readers.archives import extract_archive
from cilx.data.readers.directories import RawData, sort_names


class Listing(NamedTuple):
    class_names: list[str] | None
    """None where the counts are those of the official set, and no file was read."""
    train_counts: list[int]
    test_count: int
    split_source: str = "the data set's own"
    has_generated_split: bool = False


def list_official_images(dataset: Dataset) -> Listing | None:
    if not (statistics := dataset.statistics) or not statistics.train:
        return None
    count, remainder = divmod(statistics.train, statistics.classes)
    return Listing(None, [count + (label < remainder) for label in range(statistics.classes)], statistics.test)


@contextmanager
def read_raw_data(dataset: Dataset, source: Path) -> Iterator[RawData]:
    """The files of an archive exist only within the context."""
    with tempfile.TemporaryDirectory(dir=get_cache_directory()) as directory:
        root = source if source.is_dir() else extract_archive(source, Path(directory, source.name))
        yield dataset.read(dataset.find_root(root))


def list_images(dataset: Dataset, source: Path) -> Listing:
    with read_raw_data(dataset, source) as raw:
        names = sort_names(list(raw.train))
    counts = [len(raw.train[name]) for name in names]
    test_counts = [len(raw.select_test(count)) if raw.select_test else 0 for count in counts]
    train_counts = [count - test_count for count, test_count in zip(counts, test_counts, strict=True)]
    test_count = sum(test_counts) + sum(map(len, raw.test.values()))
    return Listing(names, train_counts, test_count, raw.split_source, raw.select_test is not None)
