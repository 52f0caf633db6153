"""Finding splits, classes and images in a directory tree."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cilx.data.decode import ImageSource
from cilx.errors import UserError, format_truncated_list

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".ppm",
    ".bmp",
    ".pgm",
    ".tif",
    ".tiff",
    ".webp",
    ".gif",
    ".jfif",
    ".avif",
    ".heic",
)
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "eval", "evaluation")
VALIDATION_FIRST = tuple(sorted(TEST_NAMES, key=lambda name: not name.startswith("val")))
"""For sets whose official `test` has no labels."""

ImagesByClass = Mapping[str, Sequence[ImageSource]]
"""Images by class name."""


@dataclass(frozen=True)
class RawData:
    train: ImagesByClass
    test: ImagesByClass
    split_source: str = field(default="the data set's own", kw_only=True)
    """Where the test images come from, for the plan."""
    select_test: Callable[[int], Sequence[int]] | None = field(default=None, kw_only=True)
    """In place of `test`: from a class's number of distinct images, the indices of those to test on."""


def _is_ignored_name(name: str) -> bool:
    # MLflow's directories hold plots, which a run started among the class directories would take for a class.
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__", "mlruns", "mlartifacts")


def is_image(relative_path: str) -> bool:
    return relative_path.lower().endswith(IMAGE_SUFFIXES) and not any(map(_is_ignored_name, Path(relative_path).parts))


def list_entries(directory: Path | str) -> list[os.DirEntry[str]]:
    """List a directory's entries by name, without hidden files and those of operating systems and editors."""
    with os.scandir(directory) as found:
        kept = [entry for entry in found if not _is_ignored_name(entry.name)]
    return sorted(kept, key=lambda entry: entry.name)


def list_subdirectories(directory: Path) -> list[Path]:
    return [Path(entry) for entry in list_entries(directory) if entry.is_dir()]


def walk_files(directory: Path | str, above: frozenset[str] = frozenset()) -> Iterator[os.DirEntry[str]]:
    """Every file below `directory`. Links are followed, except back into a directory being walked."""
    real = os.path.realpath(directory)
    if real in above:
        return
    for entry in list_entries(directory):
        if entry.is_dir():
            yield from walk_files(entry.path, above | {real})
        else:
            yield entry


def list_image_paths(directory: Path) -> list[str]:
    """Return strings, because constructing a `Path` takes longer than listing its file."""
    return [entry.path for entry in walk_files(directory) if entry.name.lower().endswith(IMAGE_SUFFIXES)]


def list_image_files(directory: Path) -> list[Path]:
    return list(map(Path, list_image_paths(directory)))


def get_class_name(directory: Path) -> str:
    """Return the NFC form of the name. macOS uses NFD, which would change the class order."""
    return unicodedata.normalize("NFC", directory.name)


def sort_names(names: list[str]) -> list[str]:
    """As numbers if every name is one, so that directories 0..99 keep their labels; else as text."""
    return sorted(sorted(names), key=int) if all(name.isdecimal() for name in names) else sorted(names)


def read_numbered_lines(file: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their line numbers."""
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise UserError(f"{file} is UTF-16 or binary, not UTF-8 text. Save it with the UTF-8 encoding.")
    return [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]


def read_lines(file: Path) -> list[str]:
    return [line for _, line in read_numbered_lines(file)]


def group_files(files: list[Path], label_lookup: Callable[[Path], str | None], labels_from: str) -> ImagesByClass:
    by_class = defaultdict(list)
    for file in files:
        by_class[label_lookup(file) or ""].append(file)
    if unlabelled := by_class.get(""):
        raise UserError(
            f"{labels_from}: there is no class for {format_truncated_list(file.name for file in unlabelled)}."
        )
    return by_class


def read_class_directories(split: Path) -> dict[str, list[Path]]:
    """The images of `split/<class>/`, at any depth."""
    return {get_class_name(directory): list_image_files(directory) for directory in list_subdirectories(split)}


def find_split_directories(root: Path, names: Sequence[str]) -> list[Path]:
    """The directories of `root` that have one of `names` in any letter case, in the order of `names`."""
    by_name = {directory.name.lower(): directory for directory in list_subdirectories(root)}
    found = [by_name[name] for name in names if name in by_name]
    if not found:
        raise UserError(f"{root} has no '{names[0]}' directory. Point --data at the directory that holds the splits.")
    return found


def find_dataset_root(root: Path) -> Path:
    """Descend into the single top-level directory that archives usually have, unless data files are beside it."""
    while len(inside := list_subdirectories(root)) == 1 and inside[0].name.lower() not in TRAIN_NAMES + TEST_NAMES:
        if any(
            entry.name.endswith((".csv", ".parquet")) or entry.name.startswith("train") for entry in list_entries(root)
        ):
            break
        root = inside[0]
    return root
