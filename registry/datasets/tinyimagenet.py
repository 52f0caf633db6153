from collections import defaultdict
from pathlib import Path

import numpy as np

from cilx import catalog
from cilx.data.dataset import Dataset, DatasetStatistics, Download
from cilx.data.readers.directories import (
    TRAIN_NAMES,
    VALIDATION_FIRST,
    ImagesByClass,
    RawData,
    find_split_directories,
    group_files,
    list_image_files,
    read_class_directories,
    read_lines,
)
from cilx.data.readers.parquet import read_parquet
from cilx.errors import UserError
from cilx.specs import DataInfo


@catalog.dataset("tinyimagenet")
class TinyImageNet(Dataset):
    """TinyImageNet (Stanford CS231n): 200 classes of 64 pixels, scored on its validation split."""

    info = DataInfo("tinyimagenet", 64)
    statistics = DatasetStatistics(classes=200, train=100_000, test=10_000, digest="3c1cd949a0effe5698b5")
    download = Download("http://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de")
    default_file_names = ("tiny-imagenet-200", "tiny-imagenet-200.zip")

    def read(self, root: Path) -> RawData:
        for directory in (root, root / "processed"):
            if (directory / "x_train_01.npy").is_file():
                return RawData(_read_mammoth_arrays(directory, "train"), _read_mammoth_arrays(directory, "val"))
        if tables := read_parquet(root, "label", VALIDATION_FIRST):
            return tables
        train = read_class_directories(find_split_directories(root, TRAIN_NAMES)[0])
        # The official `test` has no labels, so it is used only where `val` has been renamed to it.
        scored = find_split_directories(root, VALIDATION_FIRST)[0]
        for parent in (scored, scored / "images"):
            if parent.is_dir() and any((parent / name).is_dir() for name in train):
                directories = read_class_directories(parent)
                return RawData(train, {name: files for name, files in directories.items() if files or name != "images"})
        return RawData(train, _read_annotated_images(scored))


def _read_annotated_images(directory: Path) -> ImagesByClass:
    annotations = directory / "val_annotations.txt"
    if not annotations.exists():
        raise UserError(f"{directory} has no labels: it needs class directories or val_annotations.txt.")
    labels = {fields[0]: fields[1] for fields in map(str.split, read_lines(annotations)) if len(fields) > 1}
    return group_files(list_image_files(directory), lambda file: labels.get(file.name), str(annotations))


def _read_mammoth_arrays(directory: Path, split: str) -> ImagesByClass:
    """Mammoth's shards of pixels in 0..1, which number the classes and do not name them."""
    by_class = defaultdict(list)
    for file in sorted(directory.glob(f"x_{split}_*.npy")):
        try:
            pixels, labels = np.load(file), np.load(file.with_name(f"y{file.name[1:]}"))
            pixels = pixels if pixels.dtype == np.uint8 else np.round(255 * pixels).astype(np.uint8)
            for image, label in zip(pixels, labels.flatten(), strict=True):
                by_class[str(int(label))].append(image)
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"Cannot read {file} with its labels: {error}") from error
    return by_class
