"""The class and image counts of a run's tasks, by which a method refuses a run before training."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise

from torch import Tensor

from cilx.errors import UserError


@dataclass(frozen=True)
class TaskLayout:
    sizes: list[int]
    """Classes per task."""
    train_counts: list[int]
    """Training images per class, in learning order."""
    count_shared_images: Callable[[Tensor], int] = lambda pixels: 0
    """Returns how many of some [N, H, W, 3] uint8 images are also in the run's data set."""

    @property
    def task_labels(self) -> list[list[int]]:
        return [list(range(start, end)) for start, end in pairwise([0, *accumulate(self.sizes)])]

    @property
    def task_image_counts(self) -> list[int]:
        return [sum(self.train_counts[label] for label in labels) for labels in self.task_labels]

    def require(self, method: str, classes: int = 1, images: int = 1) -> None:
        """Raise `UserError` unless every task has `classes` classes, and every class `images` training images."""
        if (size := min(self.sizes)) < classes:
            raise UserError(
                f"Method '{method}' requires at least {classes} classes per task, but task {self.sizes.index(size)} "
                f"has {size}. Decrease --steps."
            )
        if (count := min(self.train_counts)) < images:
            raise UserError(
                f"Method '{method}' requires at least {images} training images per class, but one has {count}."
            )
