from importlib.util import find_spec
from pathlib import Path

import numpy as np

from cilx import catalog
from cilx.data.dataset import Dataset, DatasetStatistics
from cilx.data.readers.directories import RawData
from cilx.errors import UserError
from cilx.specs import DataInfo

_TEST_EVERY = 5


@catalog.dataset("digits")
class Digits(Dataset):
    """1,797 handwritten digits of 8 pixels (Alpaydin and Kaynak, UCI), embedded in scikit-learn."""

    info = DataInfo("digits", 8, mean=(0.3, 0.3, 0.3), std=(0.38, 0.38, 0.38), natural=False)
    statistics = DatasetStatistics(classes=10, train=1433, test=364)

    def locate(self, data_path: Path | None) -> Path:
        if data_path is not None:
            raise UserError("digits comes with scikit-learn. Remove --data.")
        # Found without importing scikit-learn, which takes longer than opening the packed images.
        package = find_spec("sklearn")
        assert package
        return Path(str(package.origin)).parent / "datasets" / "data"

    def read(self, root: Path) -> RawData:
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = np.round(digits.images * 255 / 16).astype(np.uint8)[..., None].repeat(3, axis=3)
        by_class = {str(digit): list(pixels[digits.target == digit]) for digit in range(10)}
        return RawData(
            train={name: [x for row, x in enumerate(images) if row % _TEST_EVERY] for name, images in by_class.items()},
            test={name: images[::_TEST_EVERY] for name, images in by_class.items()},
        )
