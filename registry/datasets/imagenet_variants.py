"""ImageNet-R and ImageNet-A. They are distributed as test sets, so each paper has had to split them."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from cilx import catalog
from cilx.data.dataset import DatasetStatistics, Download
from cilx.data.readers.directories import RawData, read_class_directories
from cilx.specs import DataInfo

from .transfer import TransferDataset, has_split_directories

_TEST_FRACTION = 0.2
_DOWNLOAD_DIRECTORY = "https://people.eecs.berkeley.edu/~hendrycks"


class ImageNetVariant(TransferDataset):
    statistics: DatasetStatistics
    download: ClassVar[Download]

    def read(self, root: Path) -> RawData:
        classes = {} if has_split_directories(root) else read_class_directories(root)
        if classes and all(name[0] == "n" and name[1:].isdecimal() for name in classes):
            return RawData(classes, {}, split_source="a fixed random fifth of each class", select_test=_select_test)
        return self.read_split_directories(root, "one directory per WordNet id")

    def describe_copy(self, copy: DatasetStatistics) -> list[str]:
        if not copy.has_generated_split:
            return super().describe_copy(copy)
        # Duplicates are dropped before splitting, so the count of a complete copy is not known exactly.
        size = f"{copy.classes} classes, {copy.train:,} + {copy.test:,} images"
        return [f"cilx's split, not LAMDA-PILOT's: {size}"]


def _select_test(image_count: int) -> list[int]:
    test_count = min(max(1, round(_TEST_FRACTION * image_count)), image_count - 1)
    return np.random.RandomState(0).permutation(image_count)[:test_count].tolist()


@catalog.dataset("imagenet-r")
class ImageNetR(ImageNetVariant):
    """ImageNet-R (Hendrycks et al., 2021): art, cartoons and other renditions of 200 ImageNet classes."""

    info = DataInfo("imagenet-r", 224)
    statistics = DatasetStatistics(classes=200, train=24_000, test=6000)
    download = Download(f"{_DOWNLOAD_DIRECTORY}/imagenet-r.tar", "a61312130a589d0ca1a8fca1f2bd3337")
    default_file_names = ("imagenet-r", "imagenet-r.tar")


@catalog.dataset("imagenet-a")
class ImageNetA(ImageNetVariant):
    """ImageNet-A (Hendrycks et al., 2021): photographs of 200 ImageNet classes that a ResNet-50 misclassifies."""

    info = DataInfo("imagenet-a", 224)
    statistics = DatasetStatistics(classes=200, train=5981, test=1519)
    download = Download(f"{_DOWNLOAD_DIRECTORY}/imagenet-a.tar", "c3e55429088dc681f30d81f4726b6595")
    default_file_names = ("imagenet-a", "imagenet-a.tar")
