import re
from collections import defaultdict
from collections.abc import Collection
from io import BytesIO
from pathlib import Path

import numpy as np
from pydantic import Field

from cilx import catalog
from cilx.cache.keys import compute_digest
from cilx.data.dataset import Dataset, DatasetStatistics
from cilx.data.readers.archives import iterate_members
from cilx.data.readers.directories import (
    TRAIN_NAMES,
    VALIDATION_FIRST,
    ImagesByClass,
    RawData,
    find_split_directories,
    group_files,
    list_image_files,
    list_subdirectories,
    read_class_directories,
    read_lines,
    read_numbered_lines,
)
from cilx.errors import UserError, format_truncated_list
from cilx.specs import DataInfo

_WNID = re.compile(r"(?<![A-Za-z0-9])n\d{8}(?![A-Za-z0-9])")
_WNID_LIKE = re.compile(r"[A-Za-z0-9]*\d{5}[A-Za-z0-9]*")
_KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"
_DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")
_SEED_1993_DIGEST = "da9996031eb87f066b35"
_FIRST_100_BOUNDS = ("n01440764", "n01855672")


@catalog.dataset("imagenet")
class ImageNet(Dataset):
    """ImageNet-1k (Deng et al., 2009) at 224 pixels, from your own copy, scored on its validation split."""

    info = DataInfo("imagenet", 224)
    statistics: DatasetStatistics | None = DatasetStatistics(classes=1000, train=1_281_167, test=50_000)
    resizes = True
    list_sizes: tuple[str, ...] = ("_1000", "")

    def read(self, root: Path) -> RawData:
        images = root / _KAGGLE_IMAGES if (root / _KAGGLE_IMAGES).is_dir() else root
        if lists := self._list_files(root):
            listed = _read_lists(root, *lists)
            excluded_classes = listed.train.keys() - self._select_classes(sorted(listed.train))
            return RawData(
                _exclude_classes(listed.train, excluded_classes), _exclude_classes(listed.test, excluded_classes)
            )
        directories = {
            directory.name: directory
            for directory in list_subdirectories(find_split_directories(images, TRAIN_NAMES)[0])
        }
        if not directories:
            raise UserError(
                f"{images}/train has no class directories. Unpack each class's tar into a directory of its name."
            )
        chosen = self._select_classes(sorted(directories))
        test = _read_validation_images(root, find_split_directories(images, VALIDATION_FIRST)[0])
        return RawData(
            {name: list_image_files(directories[name]) for name in chosen},
            _exclude_classes(test, directories.keys() - chosen),
        )

    def list_external_files(self, source: Path) -> list[Path]:
        """List files may name images anywhere."""
        lists = self._list_files(source) or ()
        files = (source / path for file in lists for path, *_ in _list_entries(file))
        return [file for file in files if not file.is_relative_to(source) or ".." in file.parts]

    def _select_classes(self, present: list[str]) -> list[str]:
        return present

    def _list_files(self, root: Path) -> tuple[Path, Path] | None:
        pairs = (
            (directory / f"train{size}.txt", directory / f"{scored}{size}.txt")
            for size in self.list_sizes
            for directory in (root, root / "imagenet_split")
            for scored in ("val", "test")
        )
        return next((pair for pair in pairs if all(file.is_file() for file in pair)), None)


@catalog.dataset("imagenet100")
class ImageNet100(ImageNet):
    """100 classes of ImageNet-1k: LUCIR's seed-1993 subset, the first 100, or those of a list file."""

    class Spec(Dataset.Spec):
        subset: str = Field("seed-1993", description="seed-1993, first-100, or the path of a file of WordNet ids")

    spec: Spec
    info = DataInfo("imagenet100", 224)
    list_sizes = ("_1000", "_100", "")

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._list = None if spec.subset in ("seed-1993", "first-100") else Path(spec.subset).expanduser()
        self.statistics = DatasetStatistics(100, 128_856 if spec.subset == "seed-1993" else None, 5000)
        self.notes = (f"subset {self._list.name if self._list else spec.subset}",)

    def list_external_files(self, source: Path) -> list[Path]:
        return super().list_external_files(source) + ([self._list] if self._list else [])

    def _select_classes(self, present: list[str]) -> list[str]:
        if self._list:
            if not self._list.is_file():
                raise UserError(f"dataset.subset={self._list} is not seed-1993, first-100 or an existing file.")
            requested = sorted(_read_wordnet_ids(self._list))
            if missing := [name for name in requested if name not in present]:
                raise UserError(f"{self._list} names classes that the data lacks: {format_truncated_list(missing)}.")
            if not requested:
                raise UserError(f"{self._list} names no WordNet id, such as n01440764.")
            return requested
        if len(present) == 1000:
            drawn = np.random.RandomState(1993).permutation(1000) if self.spec.subset == "seed-1993" else range(1000)
            return sorted(present[position] for position in drawn[:100])
        found = _identify_subset(present)
        if found == self.spec.subset or len(present) < 100:
            return present
        remedy = f"dataset.subset={found}" if found else "dataset.subset=FILE, with a file that lists the classes"
        raise UserError(f"The data's {len(present)} classes are not the {self.spec.subset} subset. Use --set {remedy}.")


def _read_wordnet_ids(file: Path) -> set[str]:
    """Ids separated by commas or whitespace. Words after an id are its description, and `#` starts a comment."""
    ids = set()
    for number, line in read_numbered_lines(file):
        text = line.partition("#")[0]
        found = _WNID.findall(text)
        malformed = [word for word in _WNID_LIKE.findall(text) if word not in found]
        if malformed or (not found and re.search(r"\w", text)):
            raise UserError(
                f"{file}, line {number}: '{malformed[0] if malformed else text.strip()}' is not a WordNet id, "
                "which is 'n' and 8 digits. Correct it, or start the line with '#'."
            )
        ids.update(found)
    return ids


def _exclude_classes(split: ImagesByClass, names: Collection[str]) -> ImagesByClass:
    return {name: images for name, images in split.items() if name not in names}


def _identify_subset(names: list[str]) -> str | None:
    if compute_digest(names) == _SEED_1993_DIGEST:
        return "seed-1993"
    return "first-100" if len(names) == 100 and (names[0], names[-1]) == _FIRST_100_BOUNDS else None


def _read_validation_images(root: Path, directory: Path) -> ImagesByClass:
    if list_subdirectories(directory):
        return read_class_directories(directory)
    files = list_image_files(directory)
    if (solution := root / "LOC_val_solution.csv").is_file():
        rows = (line.partition(",") for line in read_lines(solution))
        labels = {stem.strip('"'): found[0] for stem, _, boxes in rows if (found := _WNID.search(boxes))}
    elif devkit := _read_devkit_files(root):
        labels = _parse_devkit_labels(*devkit)
    else:
        labels = {file.stem: found[0] for file in files if (found := _WNID.search(file.stem))}
    if not labels:
        raise UserError(
            f"{directory} is flat and has no labels. Put {_DEVKIT}.tar.gz or LOC_val_solution.csv in {root}."
        )
    return group_files(files, lambda file: labels.get(file.stem), f"The labels in {root}")


def _read_devkit_files(root: Path) -> list[bytes]:
    if all((root / _DEVKIT / name).is_file() for name in _DEVKIT_FILES):
        return [(root / _DEVKIT / name).read_bytes() for name in _DEVKIT_FILES]
    if not (archive := root / f"{_DEVKIT}.tar.gz").is_file():
        return []
    found = {
        Path(name).name: content.read() for name, content in iterate_members(archive) if name.endswith(_DEVKIT_FILES)
    }
    return [found.get(Path(name).name, b"") for name in _DEVKIT_FILES]


def _parse_devkit_labels(meta: bytes, truth: bytes) -> dict[str, str]:
    """Line n is the devkit's own id for image n, which is not a position among the sorted classes."""
    from scipy.io.matlab import MatReadError, loadmat

    try:
        synsets = loadmat(BytesIO(meta), squeeze_me=True)["synsets"]
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return {f"ILSVRC2012_val_{n:08d}": wnids[int(line)] for n, line in enumerate(truth.split(), 1)}
    except (MatReadError, OSError, KeyError, ValueError, IndexError) as error:
        raise UserError(f"{_DEVKIT} is damaged ({error!r}). Get a new copy.") from error


def _list_entries(file: Path) -> list[tuple[str, str, int]]:
    """The path, label and line number of each entry."""
    entries = []
    for number, line in read_numbered_lines(file):
        if line.startswith("#"):
            continue
        if not (entry := re.fullmatch(r"(.+?)\s+(\d+)", line)):
            raise UserError(f"{file}, line {number}: '{line}' is not a path and a label.")
        entries.append((entry[1], str(int(entry[2])), number))
    return entries


def _check_labels(lists: dict[Path, list[tuple[str, str, int]]]) -> None:
    """Refuse a path, or a WordNet id in the paths, that has two labels."""
    first_labels: dict[str, tuple[str, Path, int]] = {}
    for file, entries in lists.items():
        for path, label, number in entries:
            for key in (path, *_WNID.findall(path)):
                first_label, first_file, first_number = first_labels.setdefault(key, (label, file, number))
                if first_label != label:
                    raise UserError(
                        f"{file}, line {number}: {key} has the label {label}, but {first_label} in {first_file.name}, "
                        f"line {first_number}. Use lists that number the classes alike."
                    )


def _read_lists(root: Path, train_list: Path, test_list: Path) -> RawData:
    """Labels are named by the WordNet id in their training paths, so that lists and directories give the same tasks."""
    train, test = _list_entries(train_list), _list_entries(test_list)
    ids = defaultdict(set)
    for path, label, _ in train:
        ids[label].update(_WNID.findall(path))
    names = {label: min(found) for label, found in ids.items() if len(found) == 1}
    if len(set(names.values())) != len(ids):
        names = {}
    _check_labels({train_list: train, test_list: test})
    splits = []
    for entries in (train, test):
        labels = {root / path: names.get(label, label) for path, label, _ in entries}
        splits.append(group_files(list(labels), labels.get, str(train_list)))
    return RawData(*splits)
