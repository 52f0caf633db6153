"""Parsing files that list images with their labels: lists of `path label`, and CSV as spreadsheets save it."""

import csv
import io
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from cilx.data.readers.directories import IMAGE_SUFFIXES, TEST_NAMES, TRAIN_NAMES
from cilx.errors import UserError, format_truncated_list

_PATH_COLUMNS = ("filepath", "imagepath", "path", "filename", "file", "imagename", "image", "img", "imageid", "id")
_LABEL_COLUMNS = ("label", "classname", "class", "category", "labelname", "target", "classid")
_SPLIT_COLUMNS = ("split", "subset", "set", "partition", "dataset", "usage", "phase")
_DELIMITERS = ",;\t|"
_LIST_LINE = re.compile(
    rf"""["']?(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))["']?(?:\s*[\s,;]\s*["']?(.*?)["']?)?""", re.IGNORECASE
)


class LabelRow(NamedTuple):
    line_number: int
    path: str
    label: str | None
    """None if the file has no labels, and empty if only this row has none."""
    split: str | None = None


def read_label_rows(file: Path, label_column: str | None = None) -> list[LabelRow]:
    """Empty if `file` lists no images."""
    try:
        text = unicodedata.normalize("NFC", file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it with that encoding; in Excel, as 'CSV UTF-8'.") from error
    if file.suffix.lower() == ".txt":
        return _parse_list(file, text)
    try:
        tables = [_split_cells(text, delimiter) for delimiter in _DELIMITERS]
    except csv.Error as error:
        raise UserError(f"Cannot read {file} as CSV: {error}. Check its quotation marks.") from error
    # The right delimiter gives the earliest row in which a cell is a column's name or an image's path.
    starts = [(start, rows) for rows in tables if (start := _find_first_row(rows)) is not None]
    if not starts:
        return []
    start, rows = min(starts, key=lambda pair: (pair[1][pair[0]][0], -len(pair[1][pair[0]][1])))
    return _parse_table(file, rows[start:], rows[start - 1][1] if start else [], label_column)


def _parse_list(file: Path, text: str) -> list[LabelRow]:
    rows: list[LabelRow] = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if match := _LIST_LINE.fullmatch(line):
            rows.append(LabelRow(number, match[1], _normalize_label(match[2] or "")))
        elif rows or not _find_column(re.split(r"[\s,;]+", line), (*_PATH_COLUMNS, *_LABEL_COLUMNS)):
            # Food-101 and others list `class/name` without the extension.
            path, *label = line.rsplit(maxsplit=1)
            rows.append(LabelRow(number, path, _normalize_label("".join(label))))
    return rows if any(row.label for row in rows) else [row._replace(label=None) for row in rows]


def _split_cells(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are neither empty nor comments, with their line numbers."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [
        (number, cells)
        for number, cells in rows
        if any(cells) and not (cells[0].startswith(("# ", "sep=")) and not any(map(_is_image_path, cells)))
    ]


def _is_image_path(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _find_first_row(rows: list[tuple[int, list[str]]]) -> int | None:
    """The index of the first row of data: the one after a known header, or the first with an image's path."""
    for index, (_, cells) in enumerate(rows):
        if any(map(_is_image_path, cells)):
            return index
        if _find_column(cells, _PATH_COLUMNS) and _find_column(cells, _LABEL_COLUMNS) and index + 1 < len(rows):
            return index + 1
    return None


def _find_column(header: list[str], names: tuple[str, ...]) -> list[int]:
    """The indices of the columns with the first of `names` that occurs, whatever its case, punctuation and plural."""
    keys = [re.sub(r"[\W_]", "", cell.casefold()) for cell in header]
    matches = ([index for index, key in enumerate(keys) if key in (name, f"{name}s")] for name in names)
    return next(filter(None, matches), [])


def _parse_table(
    file: Path, rows: list[tuple[int, list[str]]], header: list[str], label_column: str | None
) -> list[LabelRow]:
    # A title, unlike a header, has one cell.
    header = header if sum(map(bool, header)) >= min(2, sum(map(bool, rows[0][1]))) else []
    for number, cells in rows:
        if any(cells[len(header or rows[0][1]) :]):
            raise UserError(f"{file}, line {number}: the row has more cells than the first. Quote its values.")
    rows = [(number, cells) for number, cells in rows if cells != header]
    width = len(header or rows[0][1])
    columns = [[cells[index] if index < len(cells) else "" for _, cells in rows] for index in range(width)]
    path_indices = [index for index, column in enumerate(columns) if _is_image_path(column[0])]
    named_indices = _find_column([cell * (index in path_indices) for index, cell in enumerate(header)], _PATH_COLUMNS)
    path_index = (named_indices or path_indices or _find_column(header, _PATH_COLUMNS))[0]
    split_indices = [
        index
        for index, column in enumerate(columns)
        if index not in _find_column(header, _LABEL_COLUMNS)
        and {value.lower() for value in column} <= {*TRAIN_NAMES, *TEST_NAMES}
    ] or _find_column(header, _SPLIT_COLUMNS)
    if len(split_indices) > 1:
        raise UserError(f"{file} has {len(split_indices)} columns that could be the split. Keep one.")
    filled = [index for index in range(width) if any(columns[index]) or index in _find_column(header, _LABEL_COLUMNS)]
    others = [index for index in filled if index not in (path_index, *split_indices)]
    label_index = _select_label_column(file, header, others, label_column)
    return [
        LabelRow(
            number,
            columns[path_index][index],
            None if label_index is None else _normalize_label(columns[label_index][index]),
            columns[split_indices[0]][index].lower() if split_indices else None,
        )
        for index, (number, _) in enumerate(rows)
    ]


def _select_label_column(file: Path, header: list[str], candidates: list[int], name: str | None) -> int | None:
    if not candidates:
        return None
    if name:
        found = [index for index, cell in enumerate(header) if cell.casefold() == name.casefold()]
    else:
        found = [index for index in _find_column(header, _LABEL_COLUMNS) if index in candidates]
        # Without a header, nothing else could name the column.
        found = found or ([] if header else candidates)
    if len(found) != 1:
        columns = format_truncated_list(header, 12) or "its unnamed columns"
        raise UserError(
            f"{file} has no single column of labels among {columns}. "
            "Name one 'label', or choose it with --set dataset.label_column=NAME."
        )
    return found[0]


def _normalize_label(label: str) -> str:
    """Spreadsheets and data frames write the label 3 as 3.0, and pasted text has no-break spaces."""
    label = " ".join(label.split())
    return match[1] if (match := re.fullmatch(r"(\d+)[.,]0+", label)) else label
