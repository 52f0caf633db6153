from collections import defaultdict
from pathlib import Path
from typing import Any

from cilx import catalog
from cilx.data.dataset import DatasetStatistics
from cilx.data.readers.directories import ImagesByClass, RawData, walk_files
from cilx.errors import UserError
from cilx.specs import DataInfo

from .transfer import TransferDataset, has_split_directories

_DEVKIT_FILES = ("cars_meta.mat", "cars_train_annos.mat", "cars_test_annos_withlabels.mat")


@catalog.dataset("cars")
class Cars(TransferDataset):
    """Stanford Cars (Krause et al., 2013): 196 car models, in the official split."""

    info = DataInfo("cars", 224)
    statistics = DatasetStatistics(classes=196, train=8144, test=8041)
    default_file_names = ("cars", "stanford_cars")

    def find_root(self, directory: Path) -> Path:
        return directory if (directory / "cars_annos.mat").is_file() else super().find_root(directory)

    def read(self, root: Path) -> RawData:
        files = {} if has_split_directories(root) else {entry.name: Path(entry) for entry in walk_files(root)}
        try:
            if all(name in files for name in _DEVKIT_FILES):
                meta, train, test = (_load_matlab_file(files[name]) for name in _DEVKIT_FILES)
                return RawData(
                    _group_annotations(train["annotations"], meta, "fname", super().find_root(root / "cars_train")),
                    _group_annotations(test["annotations"], meta, "fname", super().find_root(root / "cars_test")),
                )
            if "cars_annos.mat" in files:
                meta = _load_matlab_file(files["cars_annos.mat"])
                splits = ([row for row in meta["annotations"] if row["test"] == is_test] for is_test in (0, 1))
                return RawData(*(_group_annotations(rows, meta, "relative_im_path", root) for rows in splits))
        except (FileNotFoundError, KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(f"The annotations in {root} do not describe Stanford Cars ({error}).") from error
        layouts = f"cars_train/ and cars_test/ with {', '.join(_DEVKIT_FILES)}, or car_ims/ with cars_annos.mat"
        return self.read_split_directories(root, layouts)


def _load_matlab_file(file: Path) -> dict[str, Any]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        return loadmat(file, simplify_cells=True)
    except (MatReadError, OSError) as error:
        raise ValueError(f"{file.name}: {error}") from error


def _group_annotations(rows: list[Any], meta: dict[str, Any], path_field: str, directory: Path) -> ImagesByClass:
    by_class = defaultdict(list)
    for row in rows:
        # A directory cannot have the slash of 'Ram C/V', and both layouts should give the same names.
        name = str(meta["class_names"][int(row["class"]) - 1]).replace("/", "-")
        by_class[name].append(directory / row[path_field])
    return by_class
