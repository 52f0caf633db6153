"""Labels and splits in files, as Excel and Windows save them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cilx import catalog
from cilx.data.packing import open_packed
from cilx.errors import UserError

_ROWS = [
    (f"my photos/{index} é.png", ["tabby cat", "dog"][index % 2], "train" if index < 6 else "test")
    for index in range(10)
]
_HEADER = ("path", "label", "split")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "my photos").mkdir()
    for index, (path, _, _) in enumerate(_ROWS):
        Image.fromarray(np.full((8, 8, 3), index, np.uint8)).save(tmp_path / path)
    return tmp_path


def format_rows(rows, delimiter=",", newline="\n"):
    return "".join(delimiter.join(row) + newline for row in rows)


def select_split(split):
    return [row[:2] for row in _ROWS if row[2] == split]


def open_directory(path, **fields):
    component, implied = catalog.dataset.find(str(path))
    return open_packed(component(component.Spec(**implied, **fields)), None)


def list_packed_rows(packed):
    """Each image is identified by its grey level."""
    return sorted(
        (_ROWS[split.pixels[row, 0, 0, 0]][0], packed.class_names[label], name)
        for name, split in (("train", packed.train), ("test", packed.test))
        for row, label in zip(split.order, split.labels, strict=True)
    )


_LAYOUTS = {
    "lists": {f"{split}.txt": format_rows(select_split(split), " ") for split in ("train", "test")},
    "windows lists": {
        f"{name}.TXT": "\ufeff" + format_rows(select_split(split), "\t", "\r\n").replace("/", "\\")
        for name, split in (("Train", "train"), ("Val", "test"))
    },
    "split column": {"metadata.csv": format_rows([("file_name", "label", "split"), *_ROWS])},
    "excel": {
        "pets.csv": "\ufeffsep=;\r\nMy pets;;\r\n;;\r\n"
        + format_rows(
            [("Split", "File Path", " LABEL"), *((s.title(), p, c) for p, c, s in _ROWS)], ";", "\r\n"
        ).replace("/", "\\")
        + ";;\r\n"
    },
    "file per split": {f"{s}.csv": format_rows([_HEADER[:2], *select_split(s)]) for s in ("train", "test")},
    "no header": {"labels.csv": format_rows(_ROWS)},
    "index and quotes": {
        "labels.csv": format_rows([("", *_HEADER), *((str(i), *(f'"{c}"' for c in r)) for i, r in enumerate(_ROWS))])
    },
    "another machine": {"labels.csv": format_rows([_HEADER, *((f"C:\\data\\{p.upper()}", c, s) for p, c, s in _ROWS)])},
    "ids": {"labels.csv": format_rows([("id", "class", "set"), *((Path(p).stem, c, s) for p, c, s in _ROWS)])},
}


@pytest.mark.parametrize("layout", _LAYOUTS)
def test_every_layout_gives_the_listed_labels_and_split(root, layout):
    for name, text in _LAYOUTS[layout].items():
        (root / name).write_bytes(text.encode())
    for path in (root, root / name):
        packed = open_directory(path)
        assert list_packed_rows(packed) == _ROWS
        assert packed.generated_test_files is None


def test_metadata_in_each_split_directory(root):
    for split in ("train", "test"):
        (root / split).mkdir()
        rows = [((root / path).rename(root / split / Path(path).name).name, name) for path, name in select_split(split)]
        (root / split / "metadata.csv").write_text(format_rows([("file_name", "label"), *rows]), encoding="utf-8")
    assert list_packed_rows(open_directory(root)) == _ROWS


def test_split_is_generated_only_without_labelled_test_images(root):
    (root / "train.csv").write_text(format_rows([("image", "breed"), *select_split("train")]), encoding="utf-8")
    (root / "test.csv").write_text(format_rows([["image"], *([row[0]] for row in select_split("test"))]), "utf-8")
    with pytest.raises(UserError, match=r"dataset\.label_column"):
        open_directory(root)
    packed = open_directory(root, label_column="Breed")
    assert (len(packed.train.labels), len(packed.generated_test_files)) == (4, 2)


def test_table_of_predictions_does_not_replace_class_directories(root):
    for path, name, _ in _ROWS:
        (root / name).mkdir(exist_ok=True)
        (root / path).rename(root / name / Path(path).name)
    (root / "my photos").rmdir()
    (root / "results.csv").write_text("image,label\ndog/1 é.png,wolf\n", encoding="utf-8")
    assert open_directory(root).class_names == ["dog", "tabby cat"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("gone.png,dog,train", "line 12: 'gone.png' does not exist"),
        (f"{_ROWS[0][0]},dog,train", "has the labels 'tabby cat' and 'dog'"),
        (f"{_ROWS[6][0]},,train", "line 12: .* has no label"),
        (f"{_ROWS[6][0]},Dog,train", "'Dog' and 'dog' differ only in case"),
        (f"{_ROWS[6][0]},dog,tran", "the split 'tran'"),
        (f"{_ROWS[6][0]},dog, large,train", "line 12: the row has more cells"),
    ],
)
def test_bad_row_is_reported(root, row, message):
    (root / "labels.csv").write_text(format_rows([_HEADER, *_ROWS, [row]]), encoding="utf-8")
    with pytest.raises(UserError, match=message):
        open_directory(root)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encoding_is_refused(root, encoding):
    (root / "labels.csv").write_text(format_rows([_HEADER, *_ROWS]), encoding=encoding)
    with pytest.raises(UserError, match="CSV UTF-8"):
        open_directory(root)
