"""Data whose labels and splits are in files: finding those files, and the images that they list."""

import os
import unicodedata
from collections import defaultdict
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath

from cilx.data.readers.directories import (
    IMAGE_SUFFIXES,
    TEST_NAMES,
    TRAIN_NAMES,
    get_class_name,
    list_entries,
    list_image_paths,
    list_subdirectories,
)
from cilx.data.readers.label_tables import LabelRow, read_label_rows
from cilx.data.readers.layouts import DirectoryTree, get_split_word
from cilx.errors import UserError, format_truncated_list

LABEL_SUFFIXES = (".csv", ".tsv", ".txt")
_TABLE_STEMS = ("metadata", "labels", "annotations")
_SPLIT_NAMES = (*TRAIN_NAMES, *TEST_NAMES)

LabelFiles = dict[Path, str | None]
"""Each file's split, where its name or directory gives one."""


def find_label_files(root: Path) -> LabelFiles:
    """One file per split, or else one table. Other files beside class directories are not labels."""
    files = [Path(entry) for entry in list_entries(root) if entry.name.lower().endswith(LABEL_SUFFIXES)]
    by_split = {file: word for file in files if (word := get_split_word(Path(file.stem))) in _SPLIT_NAMES}
    if exact := {file: word for file, word in by_split.items() if file.stem.lower() == word}:
        return dict(exact)
    directories = {path: get_split_word(path) for path in list_subdirectories(root)}
    nested = {path / "metadata.csv": word for path, word in directories.items() if word in _SPLIT_NAMES}
    if nested := {file: word for file, word in nested.items() if file.is_file()}:
        return dict(nested)
    tables = [file for file in files if file.suffix.lower() != ".txt"]
    if any(word in TRAIN_NAMES and list_subdirectories(path) for path, word in directories.items()):
        return {}
    named = [file for file in tables if file.stem.lower() in _TABLE_STEMS]
    listing = [file for file in sorted({*by_split, *tables}) if _search_start(file, IMAGE_SUFFIXES)]
    if sum(word is None for word in directories.values()) > 1:
        # Beside what may be class directories, a table may hold captions or predictions.
        named = [file for file in named if _search_start(file, ("label", "class", "categor", "train"), 1)]
        listing = [file for file in listing if file in by_split or _search_start(file, TRAIN_NAMES)]
    return {file: by_split.get(file) for file in named or listing}


def _search_start(file: Path, words: tuple[str, ...], line_count: int = 1000) -> bool:
    """In bytes, because a file that holds no labels may have any encoding."""
    with file.open("rb") as opened:
        start = b"".join(islice(opened, line_count)).lower().replace(b"\0", b"")
    return any(word.encode() in start for word in words)


def read_label_files(root: Path, files: LabelFiles, label_column: str | None) -> DirectoryTree:
    """The test split is None only if no file gives one."""
    if len(files) > 1 and (None in files.values() or len(set(files.values())) < len(files)):
        raise UserError(
            f"{root} has several label files: {format_truncated_list(file.name for file in files)}. Give the path of "
            "one that has a split column, or keep one file per split."
        )
    finder = _ImageFinder(root)
    splits: dict[str, dict[Path, str]] = defaultdict(dict)
    problems = []
    for file, file_split in files.items():
        rows = read_label_rows(file, label_column)
        if not rows:
            raise UserError(f"{file} lists no images. It needs a column of image paths, and one of labels.")
        is_test = file_split in TEST_NAMES
        has_labels = any(row.label for row in rows) or _has_class_directories(rows)
        if is_test and not has_labels:
            # A competition's test images.
            continue
        for row in rows:
            try:
                path = finder.find(row.path, file.parent, row.split or file_split)
                split = _get_split(row, file_split, path, root)
                label = get_class_name(path.parent) if row.label is None and has_labels else row.label
                if not label and split not in TEST_NAMES:
                    raise UserError(f"'{row.path}' has no label")
                if splits[split].setdefault(path, label or "") != (label or ""):
                    raise UserError(f"'{row.path}' has the labels '{splits[split][path]}' and '{label}'")
            except UserError as error:
                problems.append(f"{file.name}, line {row.line_number}: {error}")
    splits = {name: labels for name, labels in splits.items() if any(labels.values())}
    problems += [f"{path} has no label" for labels in splits.values() for path, label in labels.items() if not label]
    problems += _list_case_conflicts({label for labels in splits.values() for label in labels.values()})
    if problems:
        raise UserError("\n  ".join([f"Fix the labels in {root}:", format_truncated_list(problems, 20, "\n  ")]))
    train_name, test_name = (next(filter(splits.get, names), None) for names in (TRAIN_NAMES, TEST_NAMES))
    file_names = format_truncated_list(file.relative_to(root).as_posix() for file in files)
    train = _group_by_label(splits.get(train_name or "", {}))
    if not test_name:
        return DirectoryTree(train, None, file_names)
    source = f"'{test_name}' in {file_names}"
    return DirectoryTree(train, _group_by_label(splits[test_name]), f"'{train_name}' and {source}" if train else source)


def _has_class_directories(rows: list[LabelRow]) -> bool:
    return len({_split_path(row.path)[:-1] for row in rows}) > 1


def _get_split(row: LabelRow, file_split: str | None, path: Path, root: Path) -> str:
    if row.split is not None and row.split not in _SPLIT_NAMES:
        raise UserError(f"the split '{row.split}' is not train, val or test")
    top_directory = Path(os.path.relpath(path, root)).parts[0].lower()
    # `train/` beside other class directories may be a class, which its label then shows.
    is_split_directory = top_directory in _SPLIT_NAMES and top_directory != (row.label or path.parent.name).lower()
    return row.split or file_split or (top_directory if is_split_directory else TRAIN_NAMES[0])


def _list_case_conflicts(labels: set[str]) -> list[str]:
    spellings = defaultdict(list)
    for label in sorted(labels):
        spellings[label.casefold()].append(f"'{label}'")
    return [f"the labels {' and '.join(names)} differ only in case" for names in spellings.values() if len(names) > 1]


def _group_by_label(labels: dict[Path, str]) -> dict[str, list[Path]]:
    """By path within a class, so that a generated split does not depend on the order of the rows."""
    by_class = defaultdict(list)
    for path in sorted(labels):
        by_class[labels[path]].append(path)
    return dict(by_class)


def _split_path(text: str) -> tuple[str, ...]:
    """The parts of a path as Windows and macOS compare them, without an image extension."""
    path = PurePosixPath(unicodedata.normalize("NFC", text).replace("\\", "/").casefold())
    return (path.with_suffix("") if path.suffix in IMAGE_SUFFIXES else path).parts


class _ImageFinder:
    def __init__(self, root: Path) -> None:
        self._root = root

    @cached_property
    def _by_stem(self) -> dict[str, list[tuple[tuple[str, ...], str]]]:
        index = defaultdict(list)
        for path in list_image_paths(self._root):
            parts = _split_path(os.path.relpath(path, self._root))
            index[parts[-1]].append((parts, path))
        return index

    def find(self, text: str, directory: Path, split: str | None) -> Path:
        """`text` relative to `directory`; or else the one image whose path ends with it, or with which it ends.

        That covers a path from inside `images/`, a path of another machine, and a name without its extension.
        """
        if not (listed := _split_path(text)):
            raise UserError("the path is empty")
        if os.path.isfile(path := directory / text.replace("\\", "/")):  # noqa: PTH113 (false for too long a name)
            return path
        matches = [
            (parts, path)
            for parts, path in self._by_stem.get(listed[-1], ())
            if parts[-len(listed) :] == listed or listed[-len(parts) :] == parts
        ]
        if len(matches) > 1:
            matches = [(parts, path) for parts, path in matches if split in parts[:-1]] or matches
        if len(matches) != 1:
            raise UserError(f"'{text}' matches {len(matches)} images" if matches else f"'{text}' does not exist")
        return Path(matches[0][1])
