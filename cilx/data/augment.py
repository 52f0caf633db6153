"""Augmentation of many images at once, with a separate draw for each.

Pixels are [N, H, W, 3] uint8 on any device. Draws are made on the host, so no step waits for the device.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from cilx.data.autoaugment import apply_auto_augment
from cilx.data.images import Images, copy_to_device, crop_centre
from cilx.data.trivial_augment import apply_trivial_augment
from cilx.specs import Augmentation

# Many batches are augmented together, which spreads the cost of each call: this many pixels at a time.
_CHUNK_PIXELS = {"cpu": 2**21, "mps": 2**23, "cuda": 2**25}


def iterate_augmented_batches(
    data: Images, batches: list[Tensor], spec: Augmentation
) -> Iterator[tuple[Tensor, Tensor]]:
    """The pixels and labels, on the device, of each batch of positions in `data`."""
    size = spec.crop_size if spec.crop_size and spec.crop_area < 1 else data.image_size
    per_chunk = max(1, _CHUNK_PIXELS[data.device.type] // (len(batches[0]) * size**2))
    groups = [batches[start : start + per_chunk] for start in range(0, len(batches), per_chunk)]
    chunks = [torch.cat(group) for group in groups]
    for group, chunk, stored in zip(groups, chunks, data.iterate_stored_pixels(chunks), strict=True):
        sizes, pixels = [len(batch) for batch in group], augment_images(stored, spec, size)
        yield from zip(pixels.split(sizes), copy_to_device(data.labels[chunk], data.device).split(sizes), strict=True)


def augment_images(pixels: Tensor, spec: Augmentation, size: int) -> Tensor:
    """Return augmented images of `size` pixels, which only a resized crop can enlarge. May overwrite `pixels`."""
    count, device = len(pixels), pixels.device
    if spec.crop_area < 1:
        pixels = crop_and_resize(pixels, copy_to_device(draw_boxes(count, spec.crop_area), device), size)
    else:
        pixels = crop_centre(pixels, size).contiguous()
    if spec.pad:
        pixels = crop_padded(pixels, spec.pad, copy_to_device(torch.randint(2 * spec.pad + 1, (2, count)), device))
    if spec.flip:
        chosen = copy_to_device((torch.rand(count) < 0.5).nonzero().flatten(), device)
        pixels.index_copy_(0, chosen, pixels.index_select(0, chosen).flip(2))
    if spec.brightness:
        factors = torch.empty(count).uniform_(1 - spec.brightness, 1 + spec.brightness)
        pixels = scale_brightness(pixels, copy_to_device(factors, device))
    if spec.auto_augment == "trivial":
        pixels = apply_trivial_augment(pixels)
    elif spec.auto_augment != "off":
        pixels = apply_auto_augment(pixels, spec.auto_augment)
    if spec.cutout:
        pixels = apply_cutout(pixels, spec.cutout, copy_to_device(torch.randint(size, (2, count)), device))
    return pixels


def draw_boxes(count: int, smallest_area: float) -> Tensor:
    """[N, 4] of left, top, width and height in 0..1, as torchvision draws them: the first of ten tries that fits."""
    areas = torch.empty(count, 10).uniform_(smallest_area, 1)
    ratios = torch.empty(count, 10).uniform_(math.log(3 / 4), math.log(4 / 3)).exp()
    tries = F.pad(torch.stack([areas * ratios, areas / ratios], dim=2).sqrt(), (0, 0, 0, 1), value=1)
    sides = tries[torch.arange(count), (tries <= 1).all(2).int().argmax(1)]
    return torch.cat([torch.rand(count, 2) * (1 - sides), sides], dim=1)


def crop_and_resize(pixels: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Each image's box, resized bilinearly."""
    steps = (torch.arange(size, device=pixels.device) + 0.5) / size
    xs, ys = (2 * (boxes[:, :2, None] + boxes[:, 2:, None] * steps) - 1).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), dim=3)
    crops = F.grid_sample(pixels.permute(0, 3, 1, 2).float(), grid, padding_mode="border", align_corners=False)
    return crops.round_().to(torch.uint8).permute(0, 2, 3, 1).contiguous()


def crop_padded(pixels: Tensor, pad: int, corners: Tensor) -> Tensor:
    """Windows of the original size from the black-padded images. `corners` is [2, N]: top and left."""
    count, height, width, channels = pixels.shape
    padded = F.pad(pixels.flatten(2), (pad * channels, pad * channels, pad, pad))
    # Every window as a view, so that one gather copies whole rows of pixels.
    windows = padded.unfold(1, height, 1).unfold(2, width * channels, channels)
    chosen = windows[torch.arange(count, device=pixels.device), corners[0], corners[1]]
    return chosen.contiguous().view(pixels.shape)


def scale_brightness(pixels: Tensor, factors: Tensor) -> Tensor:
    return (pixels * factors.view(-1, 1, 1, 1)).clamp_(max=255).to(torch.uint8)


def apply_cutout(pixels: Tensor, side: int, centres: Tensor) -> Tensor:
    """Zero a square of `side` pixels, clipped to the image. `centres` is [2, N]: row and column."""
    offsets = torch.arange(pixels.shape[1], device=pixels.device) - centres[:, :, None] + side // 2
    rows, columns = (offsets >= 0) & (offsets < side)
    return pixels.masked_fill_((rows[:, :, None] & columns[:, None, :])[..., None], 0)
