"""Sets of labelled images, as views of a packed array."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor

# Pixels per forward pass when nothing is trained: a CPU wants its cache kept warm, a GPU wants to be full.
_INFERENCE_PIXELS = {"cpu": 2**17, "mps": 2**18, "cuda": 2**19}
_MAX_RESIDENT_BYTES = {"cpu": 0, "mps": 2**31, "cuda": 2**31}


def get_inference_batch_size(device: torch.device, image_size: int) -> int:
    return max(128 if device.type == "cuda" else 8, _INFERENCE_PIXELS[device.type] // max(image_size, 32) ** 2)


def to_float(pixels: Tensor) -> Tensor:
    """[B, H, W, 3] uint8 to what networks take: [B, 3, H, W] in 0..1, channels last in memory."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)


def copy_to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the work that a GPU has queued."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


def crop_centre(pixels: Tensor, size: int) -> Tensor:
    start = (pixels.shape[1] - size) // 2
    return pixels[:, start : start + size, start : start + size]


class PixelStore:
    """One packed array. On a GPU, a small one is resident in device memory; any other is streamed from disk."""

    def __init__(self, pixels: np.ndarray, device: torch.device, image_size: int) -> None:
        self.device = device
        self.image_size = image_size
        self._on_disk = np.asarray(pixels)
        resident = pixels.nbytes < _MAX_RESIDENT_BYTES[device.type]
        self._resident = torch.tensor(self._on_disk, device=device) if resident else None
        self._order = torch.empty(0, dtype=torch.long)

    def with_order(self, order: np.ndarray) -> "PixelStore":
        """Return a view for one split, whose indices follow its canonical `order`."""
        view = copy(self)
        view._order = torch.from_numpy(order)
        return view

    def take(self, groups: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield a device copy of each group of indices, prefetching the next from disk."""
        storage_indices = [self._order[indices] for indices in groups]
        if self._resident is not None:
            yield from (self._resident.index_select(0, copy_to_device(group, self.device)) for group in storage_indices)
            return
        # The thread touches only host memory, since any CUDA call would break a capture that is under way.
        with ThreadPoolExecutor(1) as reader:
            reads = (reader.submit(self._read, group) for group in storage_indices)
            for current, _ahead in pairwise(chain(reads, [None])):
                assert current
                yield copy_to_device(current.result(), self.device)

    def _read(self, storage_indices: Tensor) -> Tensor:
        return torch.from_numpy(self._on_disk.take(storage_indices.numpy(), axis=0))


@dataclass(frozen=True, eq=False)
class Images:
    """A subset of a split, by index. Labels number the classes in learning order."""

    _store: PixelStore
    indices: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Tensor | slice) -> "Images":
        return self.select_indices(self.indices[index], self.labels[index])

    def __add__(self, other: "Images") -> "Images":
        return self.select_indices(torch.cat([self.indices, other.indices]), torch.cat([self.labels, other.labels]))

    def select_indices(self, indices: Tensor, labels: Tensor) -> "Images":
        """Return other images of the same split, such as those of an exemplar memory."""
        return Images(self._store, indices.cpu(), labels.cpu())

    @property
    def device(self) -> torch.device:
        return self._store.device

    @property
    def image_size(self) -> int:
        return self._store.image_size

    def compute_rank_in_class(self) -> Tensor:
        """For each image, how many of its class come before it."""
        labels, order = self.labels.sort(stable=True)
        ranks = torch.empty_like(order)
        ranks[order] = torch.arange(len(self)) - torch.searchsorted(labels, labels)
        return ranks

    def pixels(self) -> Tensor:
        """A copy on the device as it is scored: [N, H, W, 3] uint8."""
        (pixels,) = self.iterate_stored_pixels([torch.arange(len(self))])
        return crop_centre(pixels, self.image_size)

    def iterate_stored_pixels(self, groups: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield the pixels of each group of positions, with the margin that large images have for cropping."""
        return self._store.take([self.indices[positions] for positions in groups])

    def map(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Join the outputs of `function` on batches of unaugmented images.

        The last batch is filled up: kernels differ by batch size, and an image's features should not
        depend on how the classes were split into tasks.
        """
        size = get_inference_batch_size(self.device, self.image_size)
        batches = torch.arange(len(self) + -len(self) % size).clamp(max=len(self) - 1).split(size)
        outputs = [
            function(to_float(crop_centre(pixels, self.image_size))) for pixels in self.iterate_stored_pixels(batches)
        ]
        return torch.cat(outputs)[: len(self)]
