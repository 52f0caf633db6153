"""Data sets as arrays of uint8 pixels, kept in the cache and mapped into memory."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cilx.cache.keys import compute_digest, hash_plugin_modules
from cilx.cache.paths import acquire_lock, get_cache_directory
from cilx.data.dataset import Dataset, DatasetStatistics
from cilx.data.listing import Listing, list_images
from cilx.data.packer import pack_dataset
from cilx.data.readers.archives import extract_archive
from cilx.data.readers.directories import walk_files
from cilx.errors import UserError
from cilx.specs import DataInfo

PACKED_FORMAT_VERSION = 2
"""Increment it when a built-in reader, the decoder or the packer would write other arrays for the same files."""
_MAX_DRY_RUN_BYTES = 2**28


@dataclass(frozen=True)
class Split:
    """Images ordered by class and then by content, so that file names and layouts do not matter."""

    pixels: np.ndarray
    """[stored, H, W, 3] uint8, in the order in which they were read."""
    order: np.ndarray
    """The index in `pixels` of each of the split's images."""
    labels: np.ndarray
    hashes: np.ndarray | None = None
    """60 bits of the digest of each image's pixels."""

    def select(self, mask: np.ndarray) -> "Split":
        hashes = None if self.hashes is None else self.hashes[mask]
        return Split(self.pixels, self.order[mask], self.labels[mask], hashes)

    def compute_rank_in_class(self) -> np.ndarray:
        """For each image, how many images of its class precede it."""
        return np.arange(len(self.labels)) - np.searchsorted(self.labels, self.labels)

    def hash_class(self, label: int) -> str:
        """A digest of the pixels of one class, whatever the data set and the order of its images."""
        assert self.hashes is not None
        return compute_digest(sorted(self.hashes[self.labels == label].tolist()))[:12]

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.labels)


@dataclass(frozen=True)
class PackedDataset:
    class_names: list[str]
    train: Split
    test: Split
    digest: str
    generated_test_files: list[str] | None = None
    """The test files, if cilx chose them."""
    notes: Sequence[str] = ()
    """For the plan: where the split comes from, and the duplicates that were found."""

    @property
    def statistics(self) -> DatasetStatistics:
        counts = len(self.class_names), len(self.train.labels), len(self.test.labels)
        return DatasetStatistics(*counts, self.digest, self.generated_test_files is not None)

    def compute_normalized_digest(self, info: DataInfo) -> str:
        """A digest of the images as a network gets them."""
        return compute_digest([self.digest, info.mean, info.std])

    def split_validation(self, fraction: float) -> "PackedDataset":
        """Replace the test split by `fraction` of each class's training images, whatever the seed."""
        if not fraction:
            return self
        counts, labels = self.train.counts, self.train.labels
        if counts.min() < 2:
            name = self.class_names[counts.argmin()]
            raise UserError(f"Class '{name}' has 1 training image, and validation needs at least 2.")
        held = np.clip(np.round(counts * fraction), 1, counts - 1)
        # Within a class the order is that of a hash, which is as good as a shuffle.
        is_held = self.train.compute_rank_in_class() < held[labels]
        train, test = self.train.select(~is_held), self.train.select(is_held)
        notes, key = [f"Scored on {100 * fraction:g}% of each class's training images."], [self.digest, fraction]
        if (
            test.hashes is not None
            and train.hashes is not None
            and (copies := np.isin(test.hashes, train.hashes)).any()
        ):
            test = test.select(~copies)
            if missing := set(train.labels) - set(test.labels):
                name = self.class_names[min(missing)]
                raise UserError(f"Every validation image of class '{name}' duplicates a training image. Remove them.")
            notes.append(f"Left out {copies.sum():,} of those, which duplicate training images.")
            key.append(int(copies.sum()))
        return PackedDataset(self.class_names, train, test, compute_digest(key), self.generated_test_files, notes)


def open_packed(dataset: Dataset, data_path: Path | None) -> PackedDataset:
    """The data set's pixels, packed first if the cache's copy is missing, outdated or corrupt."""
    source = dataset.locate(data_path)
    directory, stamp = _get_cache_entry(dataset, source)
    with acquire_lock(directory):
        if not (packed := _open_if_current(dataset, directory, stamp)):
            _pack_atomically(dataset, source, directory, stamp)
        return packed or _open_arrays(directory)


def open_for_dry_run(dataset: Dataset, data_path: Path | None) -> PackedDataset | Listing:
    """As `open_packed`, but where that would write more than `_MAX_DRY_RUN_BYTES`, only list the files."""
    source = dataset.locate(data_path)
    if packed := _open_if_current(dataset, *_get_cache_entry(dataset, source)):
        return packed
    listing = list_images(dataset, source)
    image_count = sum(listing.train_counts) + listing.test_count
    return (
        listing
        if image_count * 3 * dataset.info.stored_size**2 > _MAX_DRY_RUN_BYTES
        else open_packed(dataset, data_path)
    )


def _get_cache_entry(dataset: Dataset, source: Path) -> tuple[Path, str]:
    """The directory of the packed arrays, and the stamp that they have while they are current."""
    fields = dataset.spec.model_dump(mode="json", exclude={"holdout"})
    resizing = dataset.resizes and [dataset.info.stored_size, dataset.info.interpolation]
    files = [_hash_file_metadata(path) for path in (source, *dataset.list_external_files(source))]
    # A plug-in's reader has no format version, so its source stands in for one.
    stamp = compute_digest([PACKED_FORMAT_VERSION, files, hash_plugin_modules(type(dataset))])
    return get_cache_directory("data") / f"{dataset.name}-{compute_digest([fields, resizing, str(source)])}", stamp


def _open_if_current(dataset: Dataset, directory: Path, stamp: str) -> PackedDataset | None:
    # NumPy and json raise these for a missing or truncated file.
    with suppress(FileNotFoundError, ValueError, EOFError):
        if (directory / "stamp").read_text() == stamp:
            packed = _open_arrays(directory)
            # If `extend` packed data that a run cannot use, packing it again reports the problems.
            class_counts = {np.count_nonzero(split.counts) for split in (packed.train, packed.test)}
            if dataset.is_partial or class_counts == {max(2, len(packed.class_names))}:
                return packed
    return None


def _open_arrays(directory: Path) -> PackedDataset:
    meta = json.loads((directory / "meta.json").read_text())
    train_pixels = np.load(directory / "train.npy", mmap_mode="r")
    is_generated = meta["generated_test_files"] is not None
    test_pixels = train_pixels if is_generated else np.load(directory / "test.npy", mmap_mode="r")
    train, test = (np.load(directory / f"{split}-index.npy") for split in ("train", "test"))
    return PackedDataset(train=Split(train_pixels, *train), test=Split(test_pixels, *test), **meta)


def _hash_file_metadata(source: Path) -> str:
    """Changes when any file of `source` is added, removed, renamed or written."""
    stamp = hashlib.sha256()
    files: Iterable[os.DirEntry[str] | Path] = walk_files(source) if source.is_dir() else [source]
    for file in files:
        status = file.stat() if file.is_file() else None
        state = status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        stamp.update(repr((os.fspath(file), state)).encode())
    return stamp.hexdigest()


def _pack_atomically(dataset: Dataset, source: Path, directory: Path, stamp: str) -> None:
    temporary_path = directory.with_name(f"{directory.name}.draft")
    for outdated in (temporary_path, directory):
        shutil.rmtree(outdated, ignore_errors=True)
    temporary_path.mkdir()
    extracted = temporary_path / "extracted"
    try:
        pack_dataset(
            dataset,
            dataset.find_root(source if source.is_dir() else extract_archive(source, extracted)),
            temporary_path,
        )
        shutil.rmtree(extracted, ignore_errors=True)
        (temporary_path / "stamp").write_text(stamp)
        temporary_path.rename(directory)
    except UserError as error:
        raise UserError(str(error).replace(str(extracted), str(source))) from error
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
