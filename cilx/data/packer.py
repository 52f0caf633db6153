"""Decoding a data set into arrays of uint8 pixels on disk."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from cilx.cache.keys import compute_digest
from cilx.cache.paths import require_space
from cilx.data.dataset import Dataset
from cilx.data.decode import DECODE_ERRORS, ImageSource, decode_image
from cilx.data.readers.directories import ImagesByClass, sort_names
from cilx.errors import UserError, format_truncated_list

_IMAGES_PER_JOB = 64


class _Row(NamedTuple):
    """One packed image. Rows sort by class and then by content."""

    label: int
    pixel_hash: str
    array_index: int
    path: Path | None


def pack_dataset(dataset: Dataset, root: Path, directory: Path) -> None:
    """Write `train.npy`, `test.npy`, their indices and `meta.json` into `directory`."""
    raw = dataset.read(root)
    names = sort_names(list({*raw.train, *raw.test}))
    count = sum(len(images) for split in (raw.train, raw.test) for images in split.values())
    require_space(directory, count * 3 * dataset.info.stored_size**2, f"Packing {count:,} images")
    problems = []
    if len(names) < (minimum := 1 if dataset.is_partial else 2):
        problems.append(f"found {len(names)} class directories, and at least {minimum} are needed")
    train = _pack_split(dataset, raw.train, names, directory / "train.npy", problems)
    notes, generated_test_files = [f"Split: {raw.split_source}."], None
    if raw.select_test:
        distinct = _drop_duplicates(train)
        if duplicate_count := len(train) - len(distinct):
            notes.append(f"Left out {duplicate_count:,} duplicate images before splitting.")
        train, test = _generate_split(distinct, raw.select_test)
        generated_test_files = sorted(Path(os.path.relpath(row.path, root)).as_posix() for row in test if row.path)
    else:
        test = _pack_split(dataset, raw.test, names, directory / "test.npy", problems)
    train_hashes = {row.pixel_hash for row in train}
    if copies := [row for row in test if row.pixel_hash in train_hashes]:
        # A benchmark keeps its official split, so that its numbers compare with published ones.
        verb = "Kept" if dataset.statistics else "Left out"
        notes.append(f"{verb} {len(copies):,} test images that duplicate training images.")
        test = test if dataset.statistics else [row for row in test if row.pixel_hash not in train_hashes]
    if not dataset.is_partial:
        problems += _list_missing_classes(names, train, test, copies)
    if problems:
        raise UserError(
            "\n  ".join([f"Fix these before training on {root}:", format_truncated_list(problems, 50, "\n  ")])
        )
    # Class names stay out of the digest, so that numbered directories are the same data as named ones.
    hashes = [
        _write_index(rows, directory / f"{split}-index.npy") for split, rows in (("train", train), ("test", test))
    ]
    meta = {
        "class_names": names,
        "digest": compute_digest(hashes),
        "generated_test_files": generated_test_files,
        "notes": notes,
    }
    (directory / "meta.json").write_text(json.dumps(meta))


def _drop_duplicates(rows: list[_Row]) -> list[_Row]:
    """Of equal images in a class, keep the one with the shortest path, as `x.png` is beside `x (1).png`."""
    originals: dict[tuple[int, str], _Row] = {}
    for row in sorted(rows, key=lambda row: (len(str(row.path)), row.array_index)):
        originals.setdefault(row[:2], row)
    return list(originals.values())


def _generate_split(rows: list[_Row], select_test: Callable[[int], Sequence[int]]) -> tuple[list[_Row], list[_Row]]:
    test = []
    for _, group in groupby(sorted(rows, key=lambda row: row.array_index), key=lambda row: row.label):
        members = list(group)
        test += [members[index] for index in select_test(len(members))]
    return list(set(rows) - set(test)), test


def _list_missing_classes(names: list[str], train: list[_Row], test: list[_Row], copies: list[_Row]) -> list[str]:
    in_train, in_test, in_copies = ({row.label for row in rows} for rows in (train, test, copies))
    return [
        f"class '{name}' has no {split} images{' but duplicates of training images' * (label in duplicated)}"
        for split, present, duplicated in (("training", in_train, set()), ("test", in_test, in_copies))
        for label, name in enumerate(names)
        if label not in present
    ]


def _write_index(rows: list[_Row], path: Path) -> str:
    """Write each image's array index, label and hash, and return a digest of the split's content."""
    rows = sorted(rows)
    index = np.array([(row.array_index, row.label, int(row.pixel_hash[:15], 16)) for row in rows], np.int64)
    np.save(path, index.reshape(-1, 3).T.copy())
    return compute_digest([row[:2] for row in rows])


def _pack_split(
    dataset: Dataset, by_class: ImagesByClass, names: list[str], path: Path, problems: list[str]
) -> list[_Row]:
    """Write one split's pixels, and add its unreadable images to `problems`."""
    images = [(label, image) for label, name in enumerate(names) for image in by_class.get(name, ())]
    size = dataset.info.stored_size
    pixels = np.lib.format.open_memmap(path, "w+", np.uint8, (len(images), size, size, 3))
    rows: list[_Row] = []
    unreadable: dict[int, str] = {}

    def pack_rows(start: int) -> int:
        batch = images[start : start + _IMAGES_PER_JOB]
        for index, (label, image) in enumerate(batch, start):
            file = image if isinstance(image, Path) else None
            try:
                pixels[index] = decoded = _decode_for_dataset(image, dataset)
                rows.append(_Row(label, hashlib.sha256(decoded.tobytes()).hexdigest(), index, file))
            except DECODE_ERRORS as error:
                unreadable[index] = f"{file or f'an image of {names[label]}'}: {error}"
        return len(batch)

    # Pillow decodes outside the interpreter's lock, but with small images threads only queue for that lock.
    workers = torch.get_num_threads() if dataset.resizes else 1
    progress = tqdm(desc=f"Packing {path.stem}", total=len(images), unit=" images", delay=1, disable=None)
    with ThreadPoolExecutor(workers) as pool, progress:
        for done in pool.map(pack_rows, range(0, len(images), _IMAGES_PER_JOB)):
            progress.update(done)
    pixels.flush()
    problems += [problem for _, problem in sorted(unreadable.items())]
    return rows


def _decode_for_dataset(image: ImageSource, dataset: Dataset) -> np.ndarray:
    size = dataset.info.stored_size
    pixels = decode_image(image, size if dataset.resizes else None, dataset.info.interpolation)
    if pixels.shape != (size, size, 3):
        raise ValueError(f"{pixels.shape[1]} x {pixels.shape[0]} pixels, not {size} x {size}")
    return pixels
