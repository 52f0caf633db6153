"""The data of a run that adds a task to a finished one: stored exemplars, new images, and any old test images."""

import tempfile
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from cilx.cache.keys import compute_digest
from cilx.cache.paths import get_cache_directory, require_space
from cilx.data.packing import PackedDataset, Split

_CHUNK_IMAGE_COUNT = 256


class Exemplars(NamedTuple):
    indices: np.ndarray
    """Sorted. The model's memory refers to them, so they keep their values."""
    pixels: np.ndarray


def select_class(split: Split, label: int) -> Split:
    return split.select(split.labels == label)


def find_test_images(packed: PackedDataset, digests: dict[str, str]) -> dict[str, Split]:
    """By class name, the images of `packed` that are exactly the test images with the digest in `digests`."""
    candidates = [packed.test]
    if packed.test.pixels is packed.train.pixels:
        # A directory that holds only test images has no split, so cilx has generated one.
        parts = zip(*((split.order, split.labels, split.hashes) for split in (packed.train, packed.test)), strict=True)
        candidates.append(Split(packed.train.pixels, *map(np.concatenate, parts)))
    return {
        name: select_class(split, label)
        for label, name in enumerate(packed.class_names)
        for split in candidates
        if name in digests and split.hash_class(label) == digests[name]
    }


def build_extension_data(
    tasks: list[list[str]], exemplars: Exemplars, train: dict[str, Split], test: dict[str, Split], key: str
) -> PackedDataset:
    """Classes are numbered in learning order. `train` has the last task's, and `key` identifies all training images.

    A task's test images are included only if `test` has those of each of its classes.
    """
    names = [name for task in tasks for name in task]
    labels = {name: label for label, name in enumerate(names)}
    scored = [name for task in tasks if all(name in test and len(test[name].order) for name in task) for name in task]
    stored = Split(exemplars.pixels, np.arange(len(exemplars.indices)), exemplars.indices)
    pixels = _concatenate_pixels([stored, *(train[name] for name in tasks[-1]), *(test[name] for name in scored)])
    train_labels, test_labels = (
        np.array([labels[name] for name in selected for _ in by_class[name].order], np.int64)
        for selected, by_class in ((tasks[-1], train), (scored, test))
    )
    train_start, test_start = accumulate([len(exemplars.indices), len(train_labels)])
    # Old indices that are not exemplars point past the array, so reading one raises IndexError.
    old_order = np.full(exemplars.indices.max(initial=-1) + 1, len(pixels))
    old_order[exemplars.indices] = stored.order
    # The memory holds the exemplars' labels. Label 0 only keeps the old indices out of the new task.
    train_split = Split(
        pixels,
        np.concatenate([old_order, np.arange(train_start, test_start)]),
        np.concatenate([np.zeros_like(old_order), train_labels]),
    )
    test_split = Split(pixels, np.arange(test_start, len(pixels)), test_labels)
    return PackedDataset(names, train_split, test_split, compute_digest([key, scored]))


def _concatenate_pixels(splits: Sequence[Split]) -> np.ndarray:
    """Mapped from an unnamed file in the cache, since they may exceed the memory."""
    shape = (sum(len(split.order) for split in splits), *splits[-1].pixels.shape[1:])
    require_space(get_cache_directory(), int(np.prod(shape)), f"Joining {shape[0]:,} images")
    with tempfile.TemporaryFile(dir=get_cache_directory()) as file:
        for split in splits:
            for start in range(0, len(split.order), _CHUNK_IMAGE_COUNT):
                file.write(split.pixels[split.order[start : start + _CHUNK_IMAGE_COUNT]].tobytes())
        file.flush()
        return np.memmap(file, np.uint8, "r", shape=shape)
