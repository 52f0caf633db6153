"""Inferring splits and classes from a user's directory tree. An ambiguous tree is refused."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cilx.data.readers.directories import (
    TEST_NAMES,
    TRAIN_NAMES,
    ImagesByClass,
    get_class_name,
    is_image,
    list_entries,
    list_image_files,
    list_image_paths,
    list_subdirectories,
    read_class_directories,
)
from cilx.errors import UserError, format_truncated_list

_TEST_WORDS = (*TEST_NAMES, "dev", "holdout")
_UNLABELLED_WORDS = ("pred", "predict", "prediction", "predictions", "inference", "unlabeled", "unlabelled")
_SPLIT_WORDS = (*TRAIN_NAMES, *_TEST_WORDS, *_UNLABELLED_WORDS)
_CONTAINER_NAMES = ("images", "imgs", "masks", "annotations", "labels")
_OVERRIDE = "If these are the classes, add --set dataset.nested_images=true."


class DirectoryTree(NamedTuple):
    train: ImagesByClass
    test: ImagesByClass | None = None
    split_source: str = ""


def read_directory_tree(root: Path, nested_images: bool, allow_test_only: bool = False) -> DirectoryTree:
    """`<split>/<class>/`, `<class>/<split>/` or `<class>/`. With `nested_images`, classes are taken without checks."""
    directories = list_subdirectories(root)
    # A flat directory named `train` is the class of railway trains, not a split.
    splits = [path for path in directories if get_split_word(path) and list_subdirectories(_unwrap_split(path))]
    if any(get_split_word(path) in TRAIN_NAMES for path in splits):
        return _read_splits(root, splits, nested_images)
    if directories and all(_find_splits(list_subdirectories(path), TRAIN_NAMES) for path in directories):
        return _read_splits_within_classes(directories)
    if allow_test_only and (tests := _find_splits(splits, _TEST_WORDS)):
        test = _select_split(tests)
        return DirectoryTree({}, _read_classes(_unwrap_split(test), nested_images), f"{test.name}/")
    if not nested_images:
        _reject_non_classes(root, directories, splits)
    return DirectoryTree(_read_classes(root, nested_images))


def is_class_directory(directory: Path) -> bool:
    """Whether it holds images and no class directories, by itself or in `train/`."""
    children = list_subdirectories(directory)
    return any(
        _list_loose_images(path) and not list_subdirectories(path)
        for path in [directory, *_find_splits(children, TRAIN_NAMES)]
    )


def get_split_word(directory: Path) -> str | None:
    """The word that marks a split in names such as `seg_train`, `TestSet`, `valset` or `val2017`."""
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", directory.name))
    stems = (re.sub(r"(set|data|images)$", "", word) for word in words)
    return next((stem for stem in stems if stem in _SPLIT_WORDS), None)


def _unwrap_split(split: Path) -> Path:
    """Archives repeat a split's directory, as in `seg_train/seg_train/<class>/`, or add one, as in `train/images/`."""
    while len(children := list_subdirectories(split)) == 1 and (
        get_split_word(children[0]) or children[0].name.lower() in _CONTAINER_NAMES
    ):
        split = children[0]
    return split


def _find_splits(directories: list[Path], words: Sequence[str]) -> list[Path]:
    """Those named by one of `words`, in the order of `words`. A name that is only the word comes before others."""
    found = [path for path in directories if get_split_word(path) in words]
    return sorted(found, key=lambda path: (path.name.lower() not in words, words.index(str(get_split_word(path)))))


def _select_split(candidates: list[Path]) -> Path:
    first = candidates[0]
    duplicates = [path for path in candidates if get_split_word(path) == get_split_word(first)]
    if len(duplicates) > 1 and first.name.lower() not in _SPLIT_WORDS:
        names = format_truncated_list(path.name for path in duplicates)
        raise UserError(f"{first.parent} has several directories for one split: {names}. Move all but one away.")
    return first


def _read_splits(root: Path, splits: list[Path], nested_images: bool) -> DirectoryTree:
    train_directory = _select_split(_find_splits(splits, TRAIN_NAMES))
    train = _read_classes(_unwrap_split(train_directory), nested_images)
    others = [path for path in list_subdirectories(root) if path != train_directory]
    # A `test` without class directories has no labels, and gives way to a `val` that has.
    candidates = _find_splits(others, _TEST_WORDS)
    labelled = [
        path for path in candidates if train.keys() & map(get_class_name, list_subdirectories(_unwrap_split(path)))
    ]
    if candidates:
        test_directory = _select_split(labelled or candidates)
        test = _read_classes(_unwrap_split(test_directory), nested_images)
        return DirectoryTree(train, test, f"{train_directory.name}/ and {test_directory.name}/")
    if unexplained := [path.name for path in others if not get_split_word(path) and list_image_paths(path)]:
        raise UserError(
            f"{root} has the split {train_directory.name}/ beside {format_truncated_list(unexplained)}, which "
            "may be splits or "
            f"classes. Name the test split 'test', or give the path of {train_directory.name}/ alone."
        )
    return DirectoryTree(train)


def _read_splits_within_classes(directories: list[Path]) -> DirectoryTree:
    def read_split(words: Sequence[str]) -> ImagesByClass:
        candidates = {get_class_name(path): _find_splits(list_subdirectories(path), words) for path in directories}
        return {name: list_image_files(_select_split(found)) for name, found in candidates.items() if found}

    return DirectoryTree(read_split(TRAIN_NAMES), read_split(_TEST_WORDS) or None, "the directories in each class")


def _reject_non_classes(root: Path, directories: list[Path], splits: list[Path]) -> None:
    """Single names such as `test_tube` are classes; `test`, or a majority of such names, are not."""
    reserved = (set(_SPLIT_WORDS) | set(_CONTAINER_NAMES)) - {"train"}
    named = [path for path in directories if get_split_word(path)]
    if splits:
        raise UserError(
            f"{root} has the split {splits[0].name}/, but no training split with class directories. {_OVERRIDE}"
        )
    if 2 * len(named) > len(directories):
        raise UserError(
            f"The splits in {root} have no class directories. Put each class's images in a directory. {_OVERRIDE}"
        )
    if names := [path.name for path in directories if path.name.lower() in reserved]:
        raise UserError(
            f"{root} has {format_truncated_list(names)}, which does not name a class. Give the directory "
            "whose subdirectories are "
            f"the classes, with unlabelled images moved away. {_OVERRIDE}"
        )
    for directory in directories:
        if len(groups := _list_image_groups(directory)) > 1:
            raise UserError(
                f"{directory} has no images of its own, only the directories {format_truncated_list(groups)}, "
                "so either level may "
                f"be the classes. Give the directory whose subdirectories are the classes. {_OVERRIDE}"
            )


def _list_image_groups(directory: Path) -> list[str]:
    """The subdirectories with images, at the first level that branches. None if `directory` holds images itself."""
    if _list_loose_images(directory):
        return []
    children = [path for path in list_subdirectories(directory) if list_image_paths(path)]
    return _list_image_groups(children[0]) if len(children) == 1 else [path.name for path in children]


def _list_loose_images(directory: Path) -> list[str]:
    return [entry.name for entry in list_entries(directory) if entry.is_file() and is_image(entry.name)]


def _read_classes(split: Path, nested_images: bool) -> ImagesByClass:
    if loose := _list_loose_images(split):
        raise UserError(
            f"{split} has images outside any class directory: {format_truncated_list(loose)}. Move or remove them."
        )
    if not nested_images:
        groups = Counter(name for directory in list_subdirectories(split) for name in _list_image_groups(directory))
        if repeated := [name for name, count in groups.items() if count > 1]:
            raise UserError(
                f"The directories in {split} all divide into {format_truncated_list(repeated)}, so either "
                "level may be the classes. "
                f"Arrange the images as train/<class>/ and test/<class>/. {_OVERRIDE}"
            )
    return read_class_directories(split)
