import shutil

import numpy as np
import pytest
from scipy.io import savemat
from support import make_config, run_training, write_images

from cilx.data.packing import open_packed
from cilx.errors import UserError
from cilx_registry.datasets.imagenet import ImageNet, ImageNet100

WNIDS = ["n01000003", "n01000001", "n01000004", "n01000002"]
"""In the devkit's order, which is not the sorted one."""
LAYOUTS = ["folders", "devkit", "devkit archive", "kaggle", "names", "podnet lists", "facil lists"]


def write_imagenet(root, layout):
    random = np.random.default_rng(0)
    images = root / "ILSVRC/Data/CLS-LOC" if layout == "kaggle" else root
    lines = {"train": [], "val": []}
    for wnid in WNIDS:
        write_images(images / "train" / wnid, random.integers(0, 256, (3, 40, 50, 3), dtype=np.uint8), ".JPEG")
        lines["train"] += [f"train/{wnid}/{number}.JPEG {WNIDS.index(wnid)}" for number in range(3)]
    truth = [2, 0, 3, 1, 1, 3, 0, 2]
    for number, label in enumerate(truth, 1):
        directory = images / "val" / (WNIDS[label] if layout == "folders" else "")
        write_images(directory, random.integers(0, 256, (1, 60, 45, 3), dtype=np.uint8))
        name = f"ILSVRC2012_val_{number:08}{f'_{WNIDS[label]}' if layout == 'names' else ''}.JPEG"
        (directory / "0.png").rename(directory / name)
        lines["val"].append(f"{directory / name if layout == 'facil lists' else f'val/{name}'} {label}")
    if layout.startswith("devkit"):
        (data := root / "ILSVRC2012_devkit_t12" / "data").mkdir(parents=True)
        synsets = np.array(list(enumerate(WNIDS, 1)), dtype=[("ILSVRC2012_ID", "O"), ("WNID", "O")])
        savemat(data / "meta.mat", {"synsets": synsets})
        (data / "ILSVRC2012_validation_ground_truth.txt").write_text("".join(f"{label + 1}\r\n" for label in truth))
        if layout == "devkit archive":
            shutil.make_archive(data.parent, "gztar", root, data.parent.name)
            shutil.rmtree(data.parent)
    if layout == "kaggle":
        rows = [f"ILSVRC2012_val_{number:08},{WNIDS[label]} 1 2 3 4 " for number, label in enumerate(truth, 1)]
        (root / "LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *rows[::-1]]))
    if layout.endswith("lists"):
        podnet = ["imagenet_split/train_1000.txt", "imagenet_split/val_1000.txt"]
        for name, text in zip(podnet if "podnet" in layout else ["train.txt", "test.txt"], lines.values(), strict=True):
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text("\ufeff" + "\r\n".join(text) + "\r\n\r\n", encoding="utf-8")
    return root


def run_clad(root):
    settings = {"protocol.base": 2, "protocol.steps": 1, "recipe.base.epochs": 1, "recipe.later.epochs": 1}
    config = make_config("lucir+clad", settings | {"backbone.name": "resnet18-slim"}, dataset="imagenet", recipe="clad")
    assert (config.recipe.augment.crop_area, config.backbone.spec.stem) == (0.08, "standard")
    packed = open_packed(config.build_dataset(), root)
    record = run_training(config, packed).record
    return packed.class_names, packed.digest, packed.train.pixels.shape, record.losses, record.correct


@pytest.fixture(scope="module")
def from_directories(tmp_path_factory):
    return run_clad(write_imagenet(tmp_path_factory.mktemp("imagenet"), "folders"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_run_at_224_pixels(layout, tmp_path, from_directories):
    assert run_clad(write_imagenet(tmp_path / "my data", layout)) == from_directories
    assert (from_directories[0], from_directories[2]) == (sorted(WNIDS), (12, 256, 256, 3))


def test_a_flat_directory_without_labels_is_refused(tmp_path):
    with pytest.raises(UserError, match="flat and has no labels"):
        open_packed(ImageNet(ImageNet.Spec()), write_imagenet(tmp_path, "unlabelled"))


def select_subset(subset, present):
    return ImageNet100(ImageNet100.Spec(subset=subset))._select_classes(present)


def test_subsets_of_the_whole_set():
    names = [f"n{number:08}" for number in range(1000)]
    assert select_subset("first-100", names) == names[:100]
    assert {names[position] for position in (54, 7, 894, 512, 126)} < set(select_subset("seed-1993", names))
    with pytest.raises(UserError, match="100 classes are not the seed-1993 subset"):
        select_subset("seed-1993", names[:100])


def test_a_ready_made_subset_is_recognised(real_data):
    names = sorted((real_data / "imagenet100-wnids.txt").read_text().split())
    assert select_subset("seed-1993", names) == names
    with pytest.raises(UserError, match="subset=seed-1993"):
        select_subset("first-100", names)


def test_a_list_file_picks_the_classes_and_is_watched(tmp_path):
    root, file = write_imagenet(tmp_path / "data", "devkit"), tmp_path / "mine.txt"
    dataset = ImageNet100(ImageNet100.Spec(subset=str(file)))
    for count in (2, 3):
        file.write_text("\n".join(f"{wnid} a name" for wnid in WNIDS[:count]))
        assert open_packed(dataset, root).class_names == sorted(WNIDS[:count])
    assert dataset.notes == ("subset mine.txt",)


def test_a_subset_file_skips_comments_and_refuses_a_mistyped_id_or_utf16(tmp_path):
    root, file = write_imagenet(tmp_path / "data", "folders"), tmp_path / "mine.txt"
    dataset, text = ImageNet100(ImageNet100.Spec(subset=str(file))), f"{WNIDS[0]}, {WNIDS[1]}\n# {WNIDS[2]}\n"
    file.write_text(text)
    assert open_packed(dataset, root).class_names == sorted(WNIDS[:2])
    for mistake in (WNIDS[3][:-1], f"{WNIDS[3]}0", WNIDS[3][1:], f"{WNIDS[2]} m{WNIDS[3][1:]}", "tench"):
        file.write_text(text + mistake)
        with pytest.raises(UserError, match=r"line 3: .* is not a WordNet id"):
            open_packed(dataset, root)
    file.write_text(text, encoding="utf-16")
    with pytest.raises(UserError, match="UTF-16"):
        open_packed(dataset, root)


def test_a_list_whose_labels_contradict_its_paths_is_refused(tmp_path):
    root = write_imagenet(tmp_path, "folders")
    for split in ("train", "val"):
        files = sorted(path.relative_to(root) for path in (root / split).glob("*/*"))
        labels = [(WNIDS.index(file.parent.name) + (split == "val")) % 4 for file in files]
        (root / f"{split}.txt").write_text(
            "".join(f"{file} {label}\n" for file, label in zip(files, labels, strict=True))
        )
    with pytest.raises(UserError, match=r"val\.txt, line 1: n\d+ has the label \d, but \d in train\.txt"):
        open_packed(ImageNet(ImageNet.Spec()), root)
