import pickle
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from cilx import catalog
from cilx.data.dataset import Dataset, DatasetStatistics, Download
from cilx.data.readers.directories import (
    TEST_NAMES,
    TRAIN_NAMES,
    ImagesByClass,
    RawData,
    find_split_directories,
    list_subdirectories,
    read_class_directories,
)
from cilx.data.readers.parquet import read_parquet
from cilx.errors import UserError
from cilx.specs import DataInfo

_SITE = "https://www.cs.toronto.edu/~kriz"
_IMAGE_BYTES = 3 * 32 * 32
_ARRAY_PARTS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and plain data only, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which CIFAR's files never do")
        return super().find_class(module, name)


class Cifar(Dataset):
    """The two sets differ only in the names of their files and keys."""

    files: ClassVar[tuple[list[str], list[str]]]
    """Of training and test, without the binary form's `.bin`."""
    name_files: ClassVar[tuple[str, str]]
    """In the Python form and in the binary form."""
    label: ClassVar[str]
    label_bytes: ClassVar[int]

    def read(self, root: Path) -> RawData:
        python_names, binary_names = (root / name for name in self.name_files)
        test_file = self.files[1][0]
        try:
            if (root / test_file).is_file():
                names = _unpickle(python_names)[f"{self.label}_names"]
                return RawData(*(_group_by_class(self._read_pickled(root, files), names) for files in self.files))
            if (root / f"{test_file}.bin").is_file():
                names = binary_names.read_text(encoding="utf-8-sig").split()
                return RawData(*(_group_by_class(self._read_binary(root, files), names) for files in self.files))
        except (OSError, EOFError, KeyError, ValueError, IndexError, pickle.UnpicklingError) as error:
            raise UserError(f"{root} is not a complete copy of {self.name}: {error}") from error
        return read_parquet(root, self.label, TEST_NAMES) or RawData(
            *(self._read_directories(find_split_directories(root, names)[0]) for names in (TRAIN_NAMES, TEST_NAMES))
        )

    def _read_pickled(self, root: Path, files: list[str]) -> np.ndarray:
        """Rows of a label and its pixels."""
        batches = (_unpickle(root / name) for name in files)
        return np.vstack([np.column_stack([np.uint8(batch[f"{self.label}s"]), batch["data"]]) for batch in batches])

    def _read_binary(self, root: Path, files: list[str]) -> np.ndarray:
        records = np.concatenate([np.fromfile(root / f"{name}.bin", np.uint8) for name in files])
        return records.reshape(-1, self.label_bytes + _IMAGE_BYTES)[:, self.label_bytes - 1 :]

    def _read_directories(self, split: Path) -> ImagesByClass:
        return read_class_directories(split)


@catalog.dataset("cifar10")
class Cifar10(Cifar):
    """CIFAR-10 (Krizhevsky, 2009): 10 classes of 32 pixels."""

    info = DataInfo("cifar10", 32, mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
    statistics = DatasetStatistics(classes=10, train=50_000, test=10_000)
    download = Download(f"{_SITE}/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a")
    default_file_names = (
        "cifar-10-batches-py",
        "cifar-10-batches-bin",
        "cifar-10-python.tar.gz",
        "cifar-10-binary.tar.gz",
    )
    files = ([f"data_batch_{number}" for number in range(1, 6)], ["test_batch"])
    name_files = ("batches.meta", "batches.meta.txt")
    label = "label"
    label_bytes = 1


@catalog.dataset("cifar100")
class Cifar100(Cifar):
    """CIFAR-100 (Krizhevsky, 2009): 100 classes of 32 pixels."""

    info = DataInfo("cifar100", 32, mean=(0.5071, 0.4866, 0.4409), std=(0.2675, 0.2565, 0.2761))
    statistics = DatasetStatistics(classes=100, train=50_000, test=10_000, digest="ed301dfbebf05da8b4a0")
    download = Download(f"{_SITE}/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85")
    default_file_names = ("cifar-100-python", "cifar-100-binary", "cifar-100-python.tar.gz", "cifar-100-binary.tar.gz")
    files = (["train"], ["test"])
    name_files = ("meta", "fine_label_names.txt")
    label = "fine_label"
    label_bytes = 2

    def _read_directories(self, split: Path) -> ImagesByClass:
        """Where each superclass directory holds several class directories, those are the classes."""
        groups = list_subdirectories(split)
        if groups and all(len(list_subdirectories(group)) > 1 for group in groups):
            return {name: files for group in groups for name, files in read_class_directories(group).items()}
        return read_class_directories(split)


def _unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()


def _group_by_class(rows: np.ndarray, names: list[str]) -> ImagesByClass:
    labels, pixels = rows[:, 0], rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return {names[label]: list(pixels[labels == label]) for label in np.unique(labels)}
