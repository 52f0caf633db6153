"""What the data sets for pretrained backbones share."""

from pathlib import Path

from cilx.data.dataset import Dataset
from cilx.data.readers.directories import TRAIN_NAMES, RawData, list_subdirectories
from cilx.data.readers.layouts import read_directory_tree
from cilx.errors import UserError


def has_split_directories(root: Path) -> bool:
    return any(path.name.lower() in TRAIN_NAMES for path in list_subdirectories(root))


class TransferDataset(Dataset):
    resizes = True

    def read_split_directories(self, root: Path, distributed_layout: str) -> RawData:
        """LAMDA-PILOT's layout. `distributed_layout` describes the other one, for the error."""
        if has_split_directories(root):
            train, test, source = read_directory_tree(root, nested_images=False)
            if test is not None:
                return RawData(train, test, split_source=source)
        raise UserError(
            f"{root} is not a copy of {self.info.name}. It needs train/<class>/ and test/<class>/, or "
            f"{distributed_layout}."
        )
