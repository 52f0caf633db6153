from collections import defaultdict
from pathlib import Path

from cilx import catalog
from cilx.data.dataset import DatasetStatistics, Download
from cilx.data.readers.directories import RawData, read_lines
from cilx.errors import UserError
from cilx.specs import DataInfo

from .transfer import TransferDataset

_PILOT_STATISTICS = DatasetStatistics(classes=200, train=9430, test=2358)


@catalog.dataset("cub200")
class Cub200(TransferDataset):
    """CUB-200-2011 (Wah et al., 2011): 200 bird species, in the official split or in LAMDA-PILOT's 80/20 one."""

    info = DataInfo("cub200", 224)
    statistics = DatasetStatistics(classes=200, train=5994, test=5794)
    download = Download(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz", "97eceeb196236b17998738112f37df78"
    )
    default_file_names = ("CUB_200_2011", "cub", "CUB_200_2011.tgz")

    def read(self, root: Path) -> RawData:
        for directory in (root, root / "CUB_200_2011"):
            if (directory / "train_test_split.txt").is_file():
                return _read_official_split(directory)
        return self.read_split_directories(root, "images/ with images.txt and train_test_split.txt")

    def describe_copy(self, copy: DatasetStatistics) -> list[str]:
        """The 80/20 split trains on 57% more images, so the two never compare."""
        if not _PILOT_STATISTICS.describe_mismatch(copy):
            return ["80/20 split"]
        return super().describe_copy(copy) or ["official split"]


def _read_official_split(root: Path) -> RawData:
    splits: dict[str, dict[str, list[Path]]] = {"1": defaultdict(list), "0": defaultdict(list)}
    try:
        paths, flags = (
            dict(line.split(maxsplit=1) for line in read_lines(root / name))
            for name in ("images.txt", "train_test_split.txt")
        )
        for image_id, path in paths.items():
            splits[flags[image_id]][Path(path).parent.name].append(root / "images" / path)
    except (FileNotFoundError, KeyError, ValueError) as error:
        raise UserError(
            f"images.txt and train_test_split.txt in {root} are missing or do not match ({error}). "
            "Unpack CUB_200_2011.tgz again."
        ) from error
    return RawData(splits["1"], splits["0"], split_source="train_test_split.txt")
