"""The stream of tasks that a run works through."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from cilx.data.images import Images, PixelStore
from cilx.data.packing import PackedDataset, Split


@dataclass(frozen=True)
class Task:
    """Everything that a method may access during one task."""

    index: int
    old_class_count: int
    """Classes learned before this task. Its own labels start here."""
    new_class_count: int
    total_class_count: int
    """Classes in all tasks, later ones included."""
    data: Images
    """The training images of the new classes."""
    all_train_images: Images | None = None
    """The training images of all tasks. Only components that declare `oracle` get them."""

    def restrict_access(self, oracle: bool) -> "Task":
        return self if oracle else replace(self, all_train_images=None)

    @property
    def seen_class_count(self) -> int:
        return self.old_class_count + self.new_class_count


class TaskStream:
    def __init__(self, packed: PackedDataset, classes: list[list[int]], device: torch.device, image_size: int) -> None:
        """`classes` lists each task's classes, as positions in `packed.class_names`."""
        self.sizes = [len(task) for task in classes]
        self.names = [[packed.class_names[position] for position in task] for task in classes]
        label_lookup = torch.tensor([position for task in classes for position in task]).argsort()
        train_pixels = PixelStore(packed.train.pixels, device, image_size)
        held_out = packed.test.pixels is packed.train.pixels
        test_pixels = train_pixels if held_out else PixelStore(packed.test.pixels, device, image_size)
        self.train = _make_images(train_pixels, packed.train, label_lookup)
        self.test = _make_images(test_pixels, packed.test, label_lookup)
        self._packed_test, self._classes = packed.test, classes

    def __len__(self) -> int:
        return len(self.sizes)

    def limit_train_images(self, counts: list[int], seed: int) -> None:
        """Keep a random `counts[label]` of each class. Their indices stay, so an unreduced base model is shared."""
        order = torch.from_numpy(np.random.RandomState(seed).permutation(len(self.train)))
        ranks = self.train[order].compute_rank_in_class()[order.argsort()]
        self.train = self.train[ranks < torch.tensor(counts)[self.train.labels]]

    def hash_test_classes(self) -> list[str]:
        """A digest of each class's test images, in learning order."""
        test = self._packed_test
        return [] if test.hashes is None else [test.hash_class(label) for task in self._classes for label in task]

    def get_task(self, index: int) -> Task:
        old_class_count, data = sum(self.sizes[:index]), self._select_task(self.train, index)
        return Task(index, old_class_count, self.sizes[index], sum(self.sizes), data, self.train)

    def get_test_images(self, index: int) -> Images:
        return self._select_task(self.test, index)

    def _select_task(self, images: Images, index: int) -> Images:
        old_class_count = sum(self.sizes[:index])
        return images[(images.labels >= old_class_count) & (images.labels < old_class_count + self.sizes[index])]


def _make_images(pixels: PixelStore, split: Split, label_lookup: torch.Tensor) -> Images:
    store = pixels.with_order(split.order)
    return Images(store, torch.arange(len(split.labels)), label_lookup[torch.from_numpy(split.labels)])
