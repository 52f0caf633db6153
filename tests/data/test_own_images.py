import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image
from support import invoke_cli, make_config, write_images

from cilx.cache.paths import get_cache_directory
from cilx.data.packing import open_packed
from cilx.errors import UserError

NAMES = ["10", "big cat", "crème", "dog"]


def write_classes(directory, count=5, side=30, form="NFC"):
    random = np.random.default_rng(count)
    for name in NAMES:
        images = [random.integers(0, 256, (side + 3 * n, side, 3), dtype=np.uint8) for n in range(count)]
        write_images(directory / unicodedata.normalize(form, name), images, ".JPG")
    return directory


def open_directory(path, **fields):
    settings = {f"dataset.{name}": value for name, value in fields.items()}
    return open_packed(make_config("finetune", settings, dataset=str(path)).build_dataset(), None)


@pytest.mark.parametrize(("train", "test"), [("train", "val"), ("Train", "TEST"), ("training", "Valid")])
def test_split_directories_and_their_archives_give_the_same_data(train, test, tmp_path):
    for root, splits, form in (
        (tmp_path / "clean", ("train", "test"), "NFC"),
        (tmp_path / "mac", (train, test), "NFD"),
    ):
        write_classes(root / splits[0], form=form)
        write_classes(root / splits[1], 2, form=form)
    for ignored_name in (".ipynb_checkpoints", "__MACOSX", "dog/.ipynb_checkpoints"):
        write_classes(root / train / ignored_name, 1)
    (root / train / ".DS_Store").write_text("litter")
    (root / train / "dog" / "Thumbs.db").write_text("litter")
    archives = [shutil.make_archive(root, kind, tmp_path, "mac") for kind in ("zip", "gztar")]
    (root / train / "dog").rename(tmp_path / "dogs")
    (root / train / "dog").symlink_to(tmp_path / "dogs")
    expected = open_directory(tmp_path / "clean")
    assert (expected.train.counts.tolist(), expected.test.counts.tolist()) == ([5] * 4, [2] * 4)
    for path in (root, *archives):
        assert (open_directory(path).class_names, open_directory(path).digest) == (NAMES, expected.digest)


def test_val_is_used_when_the_test_directory_is_unlabelled(tmp_path):
    write_classes(tmp_path / "train")
    write_classes(tmp_path / "val", 2)
    write_images(tmp_path / "test", np.zeros((9, 30, 30, 3), np.uint8))
    assert open_directory(tmp_path).test.counts.tolist() == [2] * 4
    shutil.rmtree(tmp_path / "val")
    with pytest.raises(UserError, match="images outside any class directory"):
        open_directory(tmp_path)


def test_without_a_split_a_seeded_stratified_one_is_made(tmp_path):
    packed = open_directory(write_classes(tmp_path / "flat", 10))
    assert (packed.train.counts.tolist(), packed.test.counts.tolist()) == ([8] * 4, [2] * 4)
    assert len(packed.generated_test_files) == 8
    assert open_directory(write_classes(tmp_path / "other" / "train", 10).parent).digest == packed.digest
    assert open_directory(tmp_path / "flat", split_seed=1).generated_test_files != packed.generated_test_files


def test_a_class_named_train_is_no_split_and_mlruns_is_no_class(tmp_path):
    (write_classes(tmp_path) / "dog").rename(tmp_path / "train")
    write_images(tmp_path / "mlruns" / "1", np.zeros((3, 30, 30, 3), np.uint8))
    assert open_directory(tmp_path).class_names == [*NAMES[:3], "train"]
    (tmp_path / "10").rename(tmp_path / "test")
    with pytest.raises(UserError, match="has test, which does not name a class"):
        open_directory(tmp_path)


@pytest.mark.parametrize(("side", "stored"), [(28, 32), (64, 64), (300, 256)])
def test_the_image_size_follows_the_images(side, stored, tmp_path):
    write_classes(tmp_path, 2, side)
    for mode, name in (("L", "grey.png"), ("CMYK", "print.jpeg"), ("RGBA", "clear.webp"), ("P", "palette.gif")):
        Image.new("RGB", (side, 2 * side), (9 * len(name), 0, 200)).convert(mode).save(tmp_path / "dog" / name)
    packed = open_directory(tmp_path)
    assert (packed.train.pixels.shape[1:], packed.statistics.train + packed.statistics.test) == (
        (stored, stored, 3),
        12,
    )
    assert open_directory(tmp_path, image_size=16).train.pixels.shape[1] == 16


@pytest.mark.parametrize("split", ["", "train"])
def test_all_problems_are_reported_together(split, tmp_path):
    classes = write_classes(tmp_path / split)
    if split:
        shutil.rmtree(write_classes(tmp_path / "val", 2) / "10")
    (classes / "empty").mkdir()
    (classes / "dog" / "cut.jpg").write_bytes((classes / "dog" / "0.JPG").read_bytes()[:200])
    with pytest.raises(UserError) as error:
        open_directory(tmp_path)
    for expected in (f"{classes}/dog/cut.jpg", "'empty' has no training images", "'10' has no test" * bool(split)):
        assert expected in str(error.value)


def write_tree(root, directories):
    """`cat` and `dog` stand where a path has `*`. Every image is distinct."""
    random = np.random.default_rng(0)
    for pattern, count in directories.items():
        for name in ("cat", "dog") if "*" in pattern else ("",):
            write_images(root / pattern.replace("*", name), random.integers(0, 256, (count, 9, 9, 3), np.uint8))
    return root


@pytest.mark.parametrize(
    "directories",
    [
        {"seg_train/seg_train/*": 5, "seg_test/seg_test/*": 2, "seg_pred/seg_pred": 3},
        {"TrainingSet/*": 5, "TestSet/*": 2, "single_prediction": 1},
        {"data/train2017/images/*": 5, "data/val2017/images/*": 2},
        {"train_data/*": 5, "test_data/unknown": 4, "validation_data/*": 2},
        {"*/train": 5, "*/test": 2},
    ],
)
def test_split_directories_are_never_read_as_classes(directories, tmp_path):
    packed = open_directory(write_tree(tmp_path, directories))
    assert packed.class_names == ["cat", "dog"]
    assert (packed.train.counts.tolist(), packed.test.counts.tolist()) == ([5, 5], [2, 2])


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ({"fold1/*": 3, "fold2/*": 3}, "either level"),
        ({"animals/*": 3, "vehicles/car": 3, "vehicles/bus": 3}, "either level"),
        ({"train/photo/*": 3, "train/sketch/*": 3, "test/photo/*": 3, "test/sketch/*": 3}, "either level"),
        ({"train/*": 3, "other/*": 3}, "may be splits or classes"),
        ({"train_a/*": 3, "train_b/*": 3, "test/*": 3}, "several directories for one split"),
        ({"seg_train": 3, "seg_test": 3, "seg_pred": 3}, "have no class directories"),
        ({"*": 3, "unlabeled": 3}, "does not name a class"),
        ({"images": 3, "masks": 3}, "does not name a class"),
        ({"test/*": 3, "val/*": 3}, "no training split"),
    ],
)
def test_an_ambiguous_tree_is_refused(directories, message, tmp_path):
    with pytest.raises(UserError, match=message):
        open_directory(write_tree(tmp_path, directories))


def test_classes_may_have_split_words_in_their_names_or_be_declared_nested(tmp_path):
    tree = write_tree(tmp_path / "flat", {"*": 3, "bullet_train": 3, "test_tube": 3})
    assert open_directory(tree).class_names == ["bullet_train", "cat", "dog", "test_tube"]
    tree = write_tree(tmp_path / "nested", {"*/2020": 3, "*/2021": 2})
    assert open_directory(tree, nested_images=True).train.counts.tolist() == [4, 4]


def test_duplicates_give_the_split_of_the_clean_images(tmp_path):
    clean = open_directory(write_classes(tmp_path / "clean", 10))
    for file in list(write_classes(tmp_path / "copies", 10).rglob("*.JPG")):
        shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
        Image.open(file).save(file.with_name(f"Copy of {file.stem}.bmp"))
    packed = open_directory(tmp_path / "copies")
    assert (packed.digest, packed.generated_test_files) == (clean.digest, clean.generated_test_files)
    assert "Left out 80 duplicate images before splitting." in packed.notes


def test_copies_of_training_images_leave_a_given_test_split_and_a_validation_split(tmp_path):
    clean = open_directory(write_tree(tmp_path, {"train/*": 5, "test/*": 2}))
    shutil.copytree(tmp_path / "train" / "cat", tmp_path / "test" / "cat" / "copies")
    shutil.copy(tmp_path / "train" / "cat" / "0.png", tmp_path / "test" / "dog" / "mislabelled.png")
    assert open_directory(tmp_path).digest == clean.digest
    assert "Left out 6 test images that duplicate training images." in open_directory(tmp_path).notes
    shutil.copytree(tmp_path / "train" / "dog", tmp_path / "train" / "dog" / "copies")
    held = open_directory(tmp_path).split_validation(0.3)
    assert held.test.counts.tolist() == [2, 2]
    assert not np.isin(held.test.hashes, held.train.hashes).any()
    shutil.rmtree(tmp_path / "test")
    shutil.copytree(tmp_path / "train", tmp_path / "test")
    with pytest.raises(UserError, match="'cat' has no test images but duplicates"):
        open_directory(tmp_path)


def test_a_benchmark_keeps_its_split_and_reports_its_duplicates(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (2, 4, 32, 32, 3), np.uint8)
    for name, pixels in zip(("cat", "dog"), images, strict=True):
        write_images(tmp_path / "train" / name, pixels[:3])
        write_images(tmp_path / "test" / name, pixels[2:])
    packed = open_packed(make_config("finetune", dataset="cifar10").build_dataset(), tmp_path)
    assert packed.test.counts.tolist() == [2, 2]
    assert "Kept 2 test images that duplicate training images." in packed.notes


def test_a_dry_run_on_a_large_set_lists_its_files_and_packs_nothing(directory, monkeypatch, empty_cache):
    empty_cache()
    monkeypatch.setattr("cilx.data.packing._MAX_DRY_RUN_BYTES", 1000)
    write_tree(directory / "mine", {"seg_train/*": 5, "seg_test/*": 2})
    plan = invoke_cli("run feat-star mine --recipe slim --base 1 --dry-run")
    for expected in ("10 to train on, 4 to score", "cat, dog", "seg_train/ and seg_test/"):
        assert expected in plan
    assert not list(get_cache_directory().rglob("*.npy"))


@pytest.mark.parametrize("encoding", ["cp437", "utf-8"])
def test_zip_names_without_the_utf8_flag_are_decoded(encoding, tmp_path, monkeypatch):
    write_classes(tmp_path / "mine")
    monkeypatch.setattr("zipfile.ZipInfo._encodeFilenameFlags", lambda info: (info.filename.encode(encoding), 0))
    assert open_directory(shutil.make_archive(tmp_path / "mine", "zip", tmp_path / "mine")).class_names == NAMES
