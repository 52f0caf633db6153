"""Unlabelled images from outside a run's data set."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cilx import catalog
from cilx.data.decode import decode_or_raise
from cilx.data.images import crop_centre
from cilx.data.packing import PackedDataset, open_packed
from cilx.data.readers.directories import list_image_files
from cilx.errors import UserError
from cilx.specs import DataInfo

_MAX_PIXELS = 2**25


def read_unlabelled(source: str, info: DataInfo) -> Tensor:
    """[N, H, W, 3] uint8 at the run's image size, from a directory or a registered data set's training images.

    A larger source is thinned evenly to 32,768 images of 32 pixels, or the same bytes at another size.
    """
    if source == info.name:
        raise UserError(f"The unlabelled images would hold old and future classes of {source}. Name another source.")
    images: list[Path] | list[np.ndarray]
    if (dataset := catalog.dataset.list_components().get(source)) and dataset.statistics:
        train = open_packed(dataset(dataset.Spec()), None).train
        images = [train.pixels[row] for row in train.order]
    else:
        directory = Path(source).expanduser()
        images = list_image_files(directory) if directory.is_dir() else []
    if not images:
        raise UserError(f"'{source}' is neither a directory with images nor the name of a data set.")
    count = min(len(images), _MAX_PIXELS // info.image_size**2)
    chosen = (images[position * len(images) // count] for position in range(count))
    stored = torch.from_numpy(np.stack([decode_or_raise(image, info) for image in chosen]))
    return crop_centre(stored, info.image_size).contiguous()


def count_shared_images(packed: PackedDataset, pixels: Tensor) -> int:
    """How many of `pixels`, as `read_unlabelled` gives them, are training or test images of `packed`."""
    outside = {image.tobytes() for image in pixels.cpu().numpy()}
    inside = (torch.tensor(split.pixels[row][None]) for split in (packed.train, packed.test) for row in split.order)
    return len(outside.intersection(crop_centre(image, pixels.shape[1]).numpy().tobytes() for image in inside))
