from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import IO

import numpy as np
from PIL import Image
from pydantic import Field

from cilx import catalog
from cilx.data.dataset import Dataset
from cilx.data.decode import DECODE_ERRORS
from cilx.data.readers.archives import iterate_members
from cilx.data.readers.directories import TEST_NAMES, RawData, is_image, list_image_paths
from cilx.data.readers.label_files import LABEL_SUFFIXES, find_label_files, read_label_files
from cilx.data.readers.layouts import DirectoryTree, is_class_directory, read_directory_tree
from cilx.errors import UserError
from cilx.specs import DataInfo, Settings

_SAMPLED_FILES = 200


@catalog.dataset("folder")
class ImageDirectory(Dataset):
    """Your own images: give a directory or archive, with class directories or label files, as DATASET."""

    class Spec(Dataset.Spec):
        # The data digest says which images these are, wherever they lie.
        path: Path = Field(exclude=True, description="The directory, archive or label file")
        image_size: int | None = Field(
            None, ge=8, le=1024, description="By default 32, 64 or 224, whichever is nearest the images' shorter side"
        )
        test_share: float = Field(0.2, ge=0, lt=1, description="Share of each class to score on, if there is no split")
        split_seed: int = Field(0, ge=0, lt=2**32, description="Seed of that split")
        label_column: str | None = Field(None, description="The CSV column of the labels, if its name is unusual")
        nested_images: bool = Field(
            False, description="Take each directory for a class, whatever its name and its subdirectories"
        )

    spec: Spec
    resizes = True

    def __init__(self, spec: Spec) -> None:
        self._path = spec.path.expanduser().resolve()
        if not self._path.exists():
            raise UserError(
                f"{self._path} does not exist. Give a data set's name, or the path of a directory or archive."
            )
        self.spec = spec
        self._is_label_file = self._path.is_file() and self._path.suffix.lower() in LABEL_SUFFIXES
        size = spec.image_size or _infer_image_size(self._path, self._sample_images())
        super().__init__(spec.model_copy(update={"image_size": size}))
        name = self._path.name if self._path.is_dir() else self._path.stem.removesuffix(".tar")
        self.info = DataInfo(name, size)
        # Never mistaken for the registered set that the directory may be named after.
        self.notes = ("own images",)

    @classmethod
    def match_name(cls, name: str) -> Settings | None:
        return {"path": name} if len(Path(name).parts) > 1 or name.startswith(".") or Path(name).exists() else None

    def locate(self, data_path: Path | None) -> Path:
        if data_path is not None:
            raise UserError(f"The data set is {self._path} already. Remove --data.")
        return self._path.parent if self._is_label_file else self._path

    def find_root(self, directory: Path) -> Path:
        if self._is_label_file or find_label_files(directory):
            return directory
        root = super().find_root(directory)
        # The single directory into which that descends may be the only class.
        return root.parent if root != directory and is_class_directory(root) else root

    def list_external_files(self, source: Path) -> list[Path]:
        """A label file may list images outside its directory, and a directory may have several label files."""
        if not source.is_dir():
            return []
        outside = [path for path in self._list_labelled_images() if not path.resolve().is_relative_to(source)]
        return [self._path] * self._is_label_file + outside

    def read(self, root: Path) -> RawData:
        tree = self._read_label_files(root) or read_directory_tree(root, self.spec.nested_images, self.is_partial)
        train, test, source = tree
        if test is not None:
            return RawData(train, test, split_source=source)
        classes = f"each class in {source}" if source else "each class"
        source = (
            f"a random {100 * self.spec.test_share:g}% of {classes}, with dataset.split_seed={self.spec.split_seed}"
        )
        return RawData(train, {}, split_source=source, select_test=self._select_test)

    def _read_label_files(self, root: Path) -> DirectoryTree | None:
        files = find_label_files(root)
        if self._is_label_file and (not files.get(self._path) or (self.is_partial and files[self._path] in TEST_NAMES)):
            # The file of one split stands for those of all, except that a test split can be scored alone.
            files = {self._path: files.get(self._path)}
        return read_label_files(root, files, self.spec.label_column) if files else None

    def _list_labelled_images(self) -> list[Path]:
        tree = self._read_label_files(self.find_root(self.locate(None)))
        splits = (tree.train, tree.test or {}) if tree else ()
        return sorted(path for split in splits for paths in split.values() for path in paths if isinstance(path, Path))

    def _sample_images(self) -> Iterator[Path | IO[bytes]]:
        """The same files of a directory as of its archive, so that both get the same size."""
        if (source := self.locate(None)).is_dir():
            paths = list(map(str, self._list_labelled_images())) or list_image_paths(source)
            yield from map(Path, _sample_evenly(sorted(paths)))
        else:
            chosen = set(_sample_evenly(sorted(name for name, _ in iterate_members(source) if is_image(name))))
            yield from (content for name, content in iterate_members(source) if name in chosen)

    def _select_test(self, image_count: int) -> list[int]:
        """A class too small to split is left without test images, and reported with all other problems."""
        share = self.spec.test_share
        test_count = min(max(int(share > 0), round(share * image_count)), max(0, image_count - 1))
        return np.random.RandomState(self.spec.split_seed).permutation(image_count)[:test_count].tolist()


def _infer_image_size(path: Path, images: Iterator[Path | IO[bytes]]) -> int:
    sides = []
    for content in images:
        with suppress(*DECODE_ERRORS), Image.open(content) as image:
            sides.append(min(image.size))
    if not sides:
        raise UserError(f"{path} holds no readable image. It should hold one directory of images per class.")
    return 32 if median(sides) < 48 else 64 if median(sides) < 144 else 224


def _sample_evenly[Item](items: list[Item]) -> list[Item]:
    return items[:: max(1, len(items) // _SAMPLED_FILES)]
