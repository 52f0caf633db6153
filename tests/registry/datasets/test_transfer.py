"""CUB, Cars, ImageNet-R and ImageNet-A, on miniatures of their layouts."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.io import savemat
from support import write_images

from cilx import catalog
from cilx.data.dataset import DatasetStatistics
from cilx.data.packing import open_packed
from cilx.errors import UserError

_TRAIN_COUNT, _IMAGE_COUNT = 3, 5


def build_dataset(name):
    component, _ = catalog.dataset.find(name)
    dataset = component(component.Spec())
    dataset.info = replace(dataset.info, image_size=8)
    return dataset


def write_pilot_layout(root, names):
    """Return each image's path, label and whether it is a training image."""
    pixels = np.random.default_rng(0).integers(0, 256, (len(names), _IMAGE_COUNT, 9, 12, 3), dtype=np.uint8)
    for name, images in zip(names, pixels, strict=True):
        write_images(root / "train" / name, images[:_TRAIN_COUNT], ".jpg")
        write_images(root / "test" / name, images[_TRAIN_COUNT:], ".jpg")
    return [(path, names.index(path.parent.name), path.parts[-3] == "train") for path in sorted(root.rglob("*.jpg"))]


def copy_image(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def assert_same_data(name, first, second):
    packed = [open_packed(build_dataset(name), path) for path in (first, second)]
    assert (packed[0].digest, packed[0].class_names) == (packed[1].digest, packed[1].class_names)


def test_cub_uses_its_split_file(tmp_path):
    rows = write_pilot_layout(tmp_path / "pilot" / "cub", ["001.Black_footed_Albatross", "002.Laysan_Albatross"])
    root, paths = tmp_path / "official" / "CUB_200_2011", []
    for index, (path, _, _) in enumerate(rows, 1):
        paths.append(f"{index} {path.parent.name}/{index}.jpg")
        copy_image(path, root / "images" / path.parent.name / f"{index}.jpg")
    (root / "images.txt").write_text("\n".join(paths))
    with pytest.raises(UserError, match=r"train_test_split\.txt"):
        open_packed(build_dataset("cub200"), root)
    flags = [f"{index} {int(row[2])}" for index, row in enumerate(rows, 1)]
    (root / "train_test_split.txt").write_text("\r\n".join(reversed(flags)))
    assert_same_data("cub200", tmp_path / "pilot", tmp_path / "official")


@pytest.mark.parametrize(
    ("counts", "label"),
    [((5994, 5794), "official split"), ((9430, 2358), "80/20 split"), ((9000, 2788), "partial copy")],
)
def test_cub_split_is_labelled(counts, label):
    (note,) = build_dataset("cub200").describe_copy(DatasetStatistics(200, *counts))
    assert note.startswith(label)


def test_cars_layouts_are_the_same_data(tmp_path):
    rows = write_pilot_layout(tmp_path / "pilot", ["Ram C-V Cargo Van 2012", "Audi 100 Sedan 1994"])
    meta = {"class_names": np.array(["Ram C/V Cargo Van 2012", "Audi 100 Sedan 1994"], object)}
    (devkit := tmp_path / "split" / "devkit").mkdir(parents=True)
    savemat(devkit / "cars_meta.mat", meta)
    for split, file in (("train", devkit / "cars_train_annos.mat"), ("test", "cars_test_annos_withlabels.mat")):
        selected = [row for row in rows if row[2] == (split == "train")]
        for index, row in enumerate(selected):
            copy_image(row[0], tmp_path / "split" / f"cars_{split}" / f"{index}.jpg")
        table = np.array([(row[1] + 1, f"{i}.jpg") for i, row in enumerate(selected)], [("class", "O"), ("fname", "O")])
        savemat(tmp_path / "split" / file, {"annotations": table})
    assert_same_data("cars", tmp_path / "pilot", tmp_path / "split")
    for index, row in enumerate(rows):
        copy_image(row[0], tmp_path / "joined" / "car_ims" / f"{index}.jpg")
    fields = [("relative_im_path", "O"), ("class", "O"), ("test", "O")]
    table = np.array([(f"car_ims/{i}.jpg", row[1] + 1, int(not row[2])) for i, row in enumerate(rows)], fields)
    savemat(tmp_path / "joined" / "cars_annos.mat", meta | {"annotations": table})
    assert_same_data("cars", tmp_path / "pilot", tmp_path / "joined")


@pytest.mark.parametrize("name", ["imagenet-r", "imagenet-a"])
def test_generated_split_is_labelled_apart_from_a_given_one(tmp_path, name):
    rows = write_pilot_layout(tmp_path / "pilot" / name, ["n01443537", "n01484850"])
    for index, (path, _, _) in enumerate(rows):
        copy_image(path, tmp_path / "flat" / name / path.parent.name / f"{index}.jpg")
    dataset = build_dataset(name)
    given, generated = (open_packed(dataset, tmp_path / layout).statistics for layout in ("pilot", "flat"))
    assert (given.train, given.test, generated.train, generated.test) == (6, 4, 8, 2)
    assert "cilx's split" in dataset.describe_copy(generated)[0]
    assert "cilx's split" not in dataset.describe_copy(given)[0]
