"""TrivialAugmentWide (Müller and Hutter, 2021) as in torchvision, with one call per operation for all its images."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as T

from cilx.data.images import copy_to_device

_MAGNITUDE_COUNT = 31


def _resample(images: Tensor, locate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """`locate` maps output pixel centres (x, y), measured from the top left corner, to input coordinates."""
    size = images.shape[-1]
    centres = torch.arange(size, device=images.device) + 0.5
    grid = torch.stack(torch.broadcast_tensors(*locate(centres[None, :], centres[:, None])), dim=3)
    return F.grid_sample(images.float(), grid * (2 / size) - 1, align_corners=False).round_().to(torch.uint8)


def _rotate(images: Tensor, strengths: Tensor) -> Tensor:
    angles, centre = math.radians(135) * strengths, images.shape[-1] / 2
    cos, sin = angles.cos(), angles.sin()

    def locate(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        x, y = x - centre, y - centre
        return centre + cos * x - sin * y, centre + sin * x + cos * y

    return _resample(images, locate)


def _blend(adjust: Callable[[Tensor, float], Tensor], images: Tensor, strengths: Tensor) -> Tensor:
    """Each of torchvision's adjustments is linear in its factor, which is 1 for the unchanged image."""
    blended = adjust(images, 0.0).float().lerp(images.float(), 1 + 0.99 * strengths[:, None])
    return blended.clamp_(0, 255).to(torch.uint8)


def _posterize(images: Tensor, strengths: Tensor) -> Tensor:
    dropped_bit_counts = (6 * strengths[:, None].abs()).round().to(torch.uint8)
    return images >> dropped_bit_counts << dropped_bit_counts


OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ShearX": lambda images, strengths: _resample(images, lambda x, y: (x + 0.99 * strengths * y, y)),
    "ShearY": lambda images, strengths: _resample(images, lambda x, y: (x, y + 0.99 * strengths * x)),
    "TranslateX": lambda images, strengths: _resample(images, lambda x, y: (x - (32 * strengths).trunc(), y)),
    "TranslateY": lambda images, strengths: _resample(images, lambda x, y: (x, y - (32 * strengths).trunc())),
    "Rotate": _rotate,
    "Brightness": partial(_blend, T.adjust_brightness),
    "Color": partial(_blend, T.adjust_saturation),
    "Contrast": partial(_blend, T.adjust_contrast),
    "Sharpness": partial(_blend, T.adjust_sharpness),
    "Posterize": _posterize,
    "Solarize": lambda images, strengths: images.where(images < 255 * (1 - strengths[:, None].abs()), 255 - images),
    "AutoContrast": lambda images, _: T.autocontrast(images),
    "Equalize": lambda images, _: T.equalize(images),
}
"""Each takes [N, 3, H, H] uint8 images and [N, 1, 1] strengths within -1..1."""


def apply_trivial_augment(pixels: Tensor) -> Tensor:
    """Apply one random operation, or none, to each image. Overwrites `pixels`, which are [N, H, H, 3] uint8."""
    count, choice_count = len(pixels), len(OPERATIONS) + 1
    choices = torch.randint(choice_count, (count,))
    strengths = (
        torch.randint(_MAGNITUDE_COUNT, (count,)) / (_MAGNITUDE_COUNT - 1) * (2 * torch.randint(2, (count,)) - 1)
    )
    strengths = copy_to_device(strengths, pixels.device).view(-1, 1, 1)
    sizes = choices.bincount(minlength=choice_count).tolist()
    *groups, _unchanged = copy_to_device(choices.argsort(stable=True), pixels.device).split(sizes)
    for operation, group in zip(OPERATIONS.values(), groups, strict=True):
        if len(group):
            images = pixels.index_select(0, group).permute(0, 3, 1, 2).contiguous()
            pixels.index_copy_(0, group, operation(images, strengths[group]).permute(0, 2, 3, 1))
    return pixels
