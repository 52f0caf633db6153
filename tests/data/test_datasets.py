import hashlib
import io
import json
import os
import pickle
import shutil
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from unittest.mock import ANY, Mock

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image
from support import load_digit_subset, write_images

from cilx.cache.paths import get_cache_directory
from cilx.data.dataset import DatasetStatistics, Download
from cilx.data.decode import decode_image
from cilx.data.packing import open_packed
from cilx.errors import UserError
from cilx_registry.datasets.cifar import Cifar10, Cifar100
from cilx_registry.datasets.tinyimagenet import TinyImageNet

NAMES = ["apple", "bear", "cup", "dog"]
WNIDS = ["n03", "n01", "n04", "n02"]


def images(size, names):
    random = np.random.default_rng(0)
    return {
        split: {name: random.integers(0, 256, (count, size, size, 3), dtype=np.uint8) for name in names}
        for split, count in (("train", 3), ("test", 2))
    }


def cifar(path):
    return open_packed(Cifar100(Cifar100.Spec()), path)


def tiny(path):
    return open_packed(TinyImageNet(TinyImageNet.Spec()), path)


def write_cifar_directories(root, splits=("train", "test"), rename=str):
    for directory, by_class in zip(splits, images(32, NAMES).values(), strict=True):
        for name, pixels in by_class.items():
            write_images(root / directory / rename(name), pixels[::-1], ".PNG")
    return root


def write_cifar_official(root, form):
    directory = root / f"cifar-100-{form}"
    directory.mkdir(parents=True)
    for split, by_class in images(32, NAMES).items():
        rows = np.concatenate(list(by_class.values())).transpose(0, 3, 1, 2).reshape(-1, 3072)
        labels = np.arange(4, dtype=np.uint8).repeat(len(rows) // 4)
        if form == "python":
            (directory / split).write_bytes(pickle.dumps({"data": rows, "fine_labels": labels.tolist()}, 2))
        else:
            np.column_stack([0 * labels, labels, rows]).tofile(directory / f"{split}.bin")
    (directory / "meta").write_bytes(pickle.dumps({"fine_label_names": NAMES}, 2))
    (directory / "fine_label_names.txt").write_text("\n".join(NAMES) + "\n\n")
    return directory


def archive(directory, kind="gztar"):
    return directory.with_name(os.path.basename(shutil.make_archive(directory, kind, directory.parent, directory.name)))  # noqa: PTH119


def test_cifar_is_the_same_in_every_layout(tmp_path):
    packed = cifar(write_cifar_directories(tmp_path / "folders"))
    assert (packed.class_names, packed.statistics) == (NAMES, DatasetStatistics(4, 12, 8, ANY))
    bears = packed.train.pixels[packed.train.order[packed.train.labels == 1]]
    assert {image.tobytes() for image in bears} == {image.tobytes() for image in images(32, NAMES)["train"]["bear"]}
    python, binary = (write_cifar_official(tmp_path / form, form) for form in ("python", "binary"))
    with_ignored_files = write_cifar_directories(tmp_path / "littered", ("Training", "VAL"))
    for ignored_name in ("Training/.ipynb_checkpoints", "Training/__MACOSX", "VAL/cup/.ipynb_checkpoints"):
        write_images(with_ignored_files / ignored_name, images(32, ["x"])["test"]["x"])
    (with_ignored_files / "Training" / "cup" / "._0.png").write_bytes(b"resource fork")
    (with_ignored_files / "Training" / "cup" / "loop").symlink_to(with_ignored_files / "Training" / "cup")
    for path in (
        python,
        python.parent,
        archive(python),
        binary,
        with_ignored_files,
        archive(tmp_path / "folders", "zip"),
    ):
        assert cifar(path).digest == packed.digest, path


def write_parquet(directory, data, files, image_column, label_column):
    directory.mkdir(parents=True)
    for file, by_class in zip(files, data.values(), strict=True):
        rows = []
        for label, pixels in enumerate(by_class.values()):
            for image in pixels:
                Image.fromarray(image).save(encoded := io.BytesIO(), "PNG")
                rows.append({image_column: {"bytes": encoded.getvalue(), "path": None}, label_column: label})
        about = {"info": {"features": {label_column: {"names": list(by_class), "_type": "ClassLabel"}}}}
        table = pyarrow.Table.from_pylist(rows).replace_schema_metadata({"huggingface": json.dumps(about)})
        pyarrow.parquet.write_table(table, directory / f"{file}.parquet")
    return directory


def test_cifar_as_parquet_in_superclass_directories_and_as_cifar10(tmp_path):
    expected = cifar(write_cifar_directories(tmp_path / "folders"))
    data, files = images(32, NAMES), ("train-00000-of-00001", "cifar100_test")
    tables = write_parquet(tmp_path / "hub" / "cifar100", data, files, "img", "fine_label")
    nested = write_cifar_directories(tmp_path / "nested", rename=lambda name: f"group{len(name) > 3}/{name}")
    found = [cifar(tables), cifar(tables.parent), cifar(nested)]
    python, binary = tmp_path / "cifar-10-batches-py", tmp_path / "cifar-10-batches-bin"
    for directory in (python, binary):
        directory.mkdir()
        (directory / "batches.meta").write_bytes(pickle.dumps({"label_names": NAMES}))
        (directory / "batches.meta.txt").write_text("\n".join(NAMES))
    for by_class, names in zip(data.values(), Cifar10.files, strict=True):
        rows = [[label, *x.transpose(2, 0, 1).flat] for label, group in enumerate(by_class.values()) for x in group]
        for name, batch in zip(names, np.array_split(np.uint8(rows), len(names)), strict=True):
            (python / name).write_bytes(pickle.dumps({"data": batch[:, 1:], "labels": batch[:, 0].tolist()}))
            batch.tofile(binary / f"{name}.bin")
    found += [open_packed(Cifar10(Cifar10.Spec()), directory) for directory in (python, binary)]
    assert [(packed.class_names, packed.digest) for packed in found] == [(NAMES, expected.digest)] * 5


def test_tinyimagenet_as_parquet_and_as_mammoths_arrays(tmp_path):
    expected, data = tiny(write_tiny(tmp_path / "official")), images(64, WNIDS)
    tables = write_parquet(tmp_path / "hub" / "data", data, ("train-0-1359a", "valid-0-70d"), "image", "label")
    assert tiny(tables.parent).digest == expected.digest
    (arrays := tmp_path / "mammoth" / "processed").mkdir(parents=True)
    for split, by_class in zip(("train", "val"), data.values(), strict=True):
        for label, wnid in enumerate(sorted(WNIDS)):
            np.save(arrays / f"x_{split}_{label + 1:02}.npy", np.float32(by_class[wnid] / 255))
            np.save(arrays / f"y_{split}_{label + 1:02}.npy", np.full(len(by_class[wnid]), label))
    assert tiny(arrays.parent).digest == expected.digest


def test_partial_and_altered_copies_are_labelled():
    assert DatasetStatistics(4, 12, 8, "a").describe_mismatch(DatasetStatistics(4, 12, 8, "a")) is None
    assert DatasetStatistics(4, None, 8).describe_mismatch(DatasetStatistics(4, 12, 8, "b")) is None
    assert DatasetStatistics(4, 12, 8, "a").describe_mismatch(DatasetStatistics(4, 11, 8, "b")).startswith("partial")
    assert DatasetStatistics(4, 12, 8, "a").describe_mismatch(DatasetStatistics(4, 12, 8, "b")).startswith("altered")


def test_size_limits_are_checked_before_packing(tmp_path, monkeypatch):
    root = write_cifar_directories(tmp_path / "set")
    with monkeypatch.context() as patch:
        patch.setattr("cilx.data.decode._MAX_PIXELS", 1000)
        with pytest.raises(UserError, match="32 x 32 is over the limit of 1,000 pixels"):
            cifar(root)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=10))
        with pytest.raises(UserError, match=r"Packing 20 images needs 0\.1 MB"):
            cifar(root)
    (root / "zeros").write_bytes(bytes(20_000_000))
    monkeypatch.setattr("cilx.data.readers.archives._ALWAYS_ALLOWED_BYTES", 0)
    for kind in ("zip", "gztar"):
        with pytest.raises(UserError, match="unpacks to more than"):
            cifar(archive(root, kind))


def test_numbered_directories_sort_as_numbers(tmp_path):
    numbers = dict(zip(NAMES, ["1", "2", "10", "11"], strict=True))
    assert cifar(write_cifar_directories(tmp_path, rename=numbers.get)).class_names == ["1", "2", "10", "11"]


def write_tiny(root, val="official"):
    data = images(64, WNIDS)
    lines = []
    for wnid in WNIDS:
        write_images(root / "train" / wnid / "images", data["train"][wnid], ".JPEG")
        (root / "train" / wnid / f"{wnid}_boxes.txt").write_text("boxes")
        if val == "official":
            write_images(root / "val" / "images", data["test"][wnid], f"_{len(lines)}.JPEG")
            lines += [f"{number}_{len(lines)}.JPEG\t{wnid}\t0\t0\t9\t9" for number in range(2)]
        else:
            write_images(root / val.format(wnid), data["test"][wnid], ".JPEG")
    if val == "official":
        (root / "val" / "val_annotations.txt").write_bytes(("\ufeff" + "\r\n".join(lines[::-1]) + "\r\n\r\n").encode())
        write_images(root / "test" / "images", data["train"]["n01"], ".JPEG")
    return root


@pytest.mark.parametrize("val", ["val/{}", "val/images/{}", "val/{}/images", "test/{}"])
def test_tinyimagenet_is_the_same_in_every_layout(val, tmp_path):
    official = tiny(write_tiny(tmp_path / "official" / "tiny-imagenet-200").parent)
    assert (official.class_names, official.statistics) == (sorted(WNIDS), DatasetStatistics(4, 12, 8, ANY))
    assert tiny(write_tiny(tmp_path / "rearranged", val)).digest == official.digest


def test_a_flat_validation_directory_without_labels_is_refused(tmp_path):
    (write_tiny(tmp_path) / "val" / "val_annotations.txt").unlink()
    with pytest.raises(UserError, match="has no labels"):
        tiny(tmp_path)


def test_all_problems_are_reported_together_by_path(tmp_path):
    root = write_cifar_directories(tmp_path)
    (root / "train" / "bear" / "0.PNG").write_bytes(b"not an image")
    write_images(root / "test" / "cup", images(20, ["x"])["test"]["x"][:1], "-small.png")
    shutil.rmtree(root / "test" / "dog")
    with pytest.raises(UserError) as error:
        cifar(root)
    for expected in ("train/bear/0.PNG", "0-small.png: 20 x 20 pixels", "class 'dog' has no test images"):
        assert expected in str(error.value)


def test_a_changed_directory_is_packed_again(tmp_path):
    root = write_cifar_directories(tmp_path)
    before = cifar(root).digest
    write_images(root / "train" / "cup", np.zeros((1, 32, 32, 3), np.uint8), ".PNG")
    assert cifar(root).digest != before


def test_partial_cache_entry_is_rebuilt_after_interrupted_packing(tmp_path, monkeypatch, empty_cache):
    root = write_cifar_directories(tmp_path)
    expected = cifar(root).digest
    empty_cache()
    with monkeypatch.context() as patch:
        # As after SIGKILL: the training split is written, and nothing is tidied up.
        patch.setattr(np, "save", Mock(side_effect=KeyboardInterrupt))
        patch.setattr(shutil, "rmtree", Mock())
        with pytest.raises(KeyboardInterrupt):
            cifar(root)
    assert list(get_cache_directory("data").glob("*.draft/train.npy"))
    assert cifar(root).digest == expected
    assert not list(get_cache_directory("data").glob("*.draft"))


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    directory = write_cifar_official(tmp_path, "python")
    (directory / "meta").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match="mkdir"):
        cifar(directory)
    assert not (tmp_path / "made").exists()


def test_an_archive_cannot_write_outside_its_directory(tmp_path):
    with tarfile.open(tmp_path / "data.tar", "w") as file:
        file.addfile(tarfile.TarInfo("../escaped"))
    with pytest.raises(UserError, match="outside the destination"):
        cifar(tmp_path / "data.tar")


def test_download_verifies_the_checksum_and_names_the_target_path(tmp_path, monkeypatch, empty_cache, capsys):
    file = archive(write_cifar_official(tmp_path, "python"))
    md5 = hashlib.md5(file.read_bytes()).hexdigest()
    empty_cache()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{file.name}"
        monkeypatch.setattr(Cifar100, "download", Download(url, "0" * 32))
        with pytest.raises(UserError, match="checksum is wrong"):
            cifar(None)
        assert not Cifar100.download.path.exists()
        monkeypatch.setattr(Cifar100, "download", Download(url, md5))
        assert cifar(None).class_names == NAMES
        assert "100%" in capsys.readouterr().err
        server.shutdown()
    assert cifar(None).class_names == NAMES
    empty_cache()
    with pytest.raises(UserError, match=f"Put that file .*{md5}.* at {Cifar100.download.path}"):
        cifar(None)
    shutil.copy(file, Cifar100.download.path)
    assert cifar(None).class_names == NAMES


def test_validation_images_are_removed_from_the_training_split():
    packed = load_digit_subset()
    held = packed.split_validation(0.1)
    assert held.test.pixels is packed.train.pixels
    assert sorted([*held.train.order, *held.test.order]) == sorted(packed.train.order)
    assert held.test.counts.tolist() == np.round(packed.train.counts * 0.1).tolist()
    assert held.digest != packed.digest


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 77, "png", [77, 77, 77]),
        ("I;16", 32768, "png", [128, 128, 128]),
        ("RGBA", (255, 0, 0, 0), "png", [255, 255, 255]),
        ("CMYK", (0, 255, 255, 0), "tiff", [255, 0, 0]),
        ("P", (0, 0, 255), "png", [0, 0, 255]),
    ],
)
def test_every_colour_mode_decodes_to_rgb(mode, colour, suffix, expected, tmp_path):
    Image.new(mode, (4, 4), colour).save(tmp_path / f"image.{suffix}")
    assert decode_image(tmp_path / f"image.{suffix}")[0, 0].tolist() == expected


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "image.jpg", exif=exif)
    assert decode_image(tmp_path / "image.jpg").shape == (8, 4, 3)


def test_real_samples(real_data):
    assert cifar(real_data / "cifar100-20-classes.zip").statistics == DatasetStatistics(20, 4000, 1000, ANY)
    packed = tiny(real_data / "tiny-imagenet-200-sample.zip")
    assert packed.statistics == DatasetStatistics(200, 2000, 1000, ANY)
    assert packed.class_names[:3] == ["n01443537", "n01629819", "n01641577"]
