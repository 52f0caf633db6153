"""What a data set component provides, and how its files are found."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from cilx.cache.paths import acquire_lock, get_cache_directory
from cilx.data.readers.directories import RawData, find_dataset_root
from cilx.errors import UserError
from cilx.specs import Component, ComponentSpec, DataInfo


@dataclass(frozen=True)
class Download:
    url: str
    md5: str

    @property
    def path(self) -> Path:
        return get_cache_directory("downloads") / self.url.rpartition("/")[2]

    def fetch(self) -> Path:
        import pooch

        pooch.get_logger().setLevel("WARNING")
        path = self.path
        try:
            with acquire_lock(path):
                pooch.retrieve(self.url, f"md5:{self.md5}", path.name, path.parent, progressbar=True)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if isinstance(error, ValueError) else type(error).__name__
            raise UserError(
                f"Could not download {self.url} ({cause}).\n"
                f"Put that file (md5 {self.md5}) at {path}, or pass --data with the path of your own copy."
            ) from error
        return path


@dataclass(frozen=True)
class DatasetStatistics:
    """The size of a data set."""

    classes: int
    train: int | None
    test: int
    digest: str | None = None
    """The digest of its packed images."""
    has_generated_split: bool = False

    def describe_mismatch(self, copy: "DatasetStatistics") -> str | None:
        """Return the label for a `copy` whose counts or digest differ. Fields that are None here are not compared."""
        if (self.classes, self.train or copy.train, self.test) != (copy.classes, copy.train, copy.test):
            return f"partial copy: {copy.classes} classes, {copy.train:,} + {copy.test:,} images"
        return None if self.digest in (None, copy.digest) else "altered copy: other pixels or labels"


class Dataset(Component):
    """Lists image files and their classes. cilx decodes, packs and caches them."""

    info: DataInfo
    statistics: DatasetStatistics | None = None
    """The complete set's counts. A copy that differs is labelled as partial or altered."""
    notes: tuple[str, ...] = ()
    """Further labels for its runs."""
    resizes: ClassVar[bool] = False
    """Whether images of any size are expected. If not, a wrong size is an error."""
    is_partial = False
    """Set by `extend`: one class is enough, and a class may lack training or test images."""
    download: ClassVar[Download | None] = None
    default_file_names: ClassVar[tuple[str, ...]] = ()
    """Directories or archives to look for inside `--data`, which may be a general data directory."""

    class Spec(ComponentSpec):
        holdout: float = Field(
            0, ge=0, le=0.5, description="Score on this fraction of each class's training images, not on test"
        )

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def find_root(self, directory: Path) -> Path:
        """The directory to `read`, given the source directory or that of the unpacked archive."""
        return find_dataset_root(directory)

    def read(self, root: Path) -> RawData:
        """List the images under `root`, which is already unpacked if it was an archive."""
        raise NotImplementedError

    def describe_copy(self, copy: DatasetStatistics) -> list[str]:
        """The labels for runs on `copy`."""
        mismatch = self.statistics.describe_mismatch(copy) if self.statistics else None
        return [*self.notes, mismatch] if mismatch else [*self.notes]

    def list_external_files(self, source: Path) -> list[Path]:
        """Files outside `source` that `read` depends on."""
        return []

    def is_available_locally(self, data_path: Path | None) -> bool:
        return data_path is not None or self.download is None or self.download.path.exists()

    def locate(self, data_path: Path | None) -> Path:
        """The directory or archive that holds the data, downloaded if necessary."""
        if data_path is None:
            if self.download is None:
                raise UserError(f"{self.info.name} cannot be downloaded. Pass --data with the path of your copy.")
            return self.download.fetch()
        data_path = data_path.expanduser().resolve()
        if not data_path.exists():
            raise UserError(f"--data {data_path} does not exist.")
        return next((data_path / name for name in self.default_file_names if (data_path / name).exists()), data_path)
