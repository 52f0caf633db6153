"""AutoAugment (Cubuk et al., 2019) with a sub-policy per image: images that drew alike share one call."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torchvision.transforms import AutoAugment, AutoAugmentPolicy
from torchvision.transforms.v2 import functional as T

from cilx.data.images import copy_to_device

# The original policies fill with grey, not with torchvision's black.
_FILL = [128.0]


def _apply_affine(images: Tensor, shift: tuple[float, float] = (0, 0), shear: tuple[float, float] = (0, 0)) -> Tensor:
    translate = [int(150 / 331 * images.shape[-1] * amount) for amount in shift]
    degrees = [math.degrees(math.atan(0.3 * amount)) for amount in shear]
    return T.affine(images, 0.0, translate, 1.0, degrees, fill=_FILL, center=[0, 0])


OPERATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "ShearX": lambda images, strength: _apply_affine(images, shear=(strength, 0)),
    "ShearY": lambda images, strength: _apply_affine(images, shear=(0, strength)),
    "TranslateX": lambda images, strength: _apply_affine(images, shift=(strength, 0)),
    "TranslateY": lambda images, strength: _apply_affine(images, shift=(0, strength)),
    "Rotate": lambda images, strength: T.rotate(images, 30 * strength, fill=_FILL),
    "Brightness": lambda images, strength: T.adjust_brightness(images, 1 + 0.9 * strength),
    "Color": lambda images, strength: T.adjust_saturation(images, 1 + 0.9 * strength),
    "Contrast": lambda images, strength: T.adjust_contrast(images, 1 + 0.9 * strength),
    "Sharpness": lambda images, strength: T.adjust_sharpness(images, 1 + 0.9 * strength),
    "Posterize": lambda images, strength: T.posterize(images, 8 - round(4 * abs(strength))),
    "Solarize": lambda images, strength: T.solarize(images, math.ceil(255 * (1 - abs(strength)))),
    "AutoContrast": lambda images, _: T.autocontrast(images),
    "Equalize": lambda images, _: T.equalize(images),
    "Invert": lambda images, _: T.invert(images),
}
"""Each takes [N, 3, H, W] uint8 and a strength within -1..1."""
_SIGNED = ("Shear", "Translate", "Rotate", "Brightness", "Color", "Contrast", "Sharpness")


@cache
def _compile_policy(name: str) -> tuple[list[tuple[str, float]], Tensor, Tensor]:
    """The distinct calls; [sub-policy, slot, sign] indices into them; [sub-policy, slot] probabilities."""
    sub_policies = AutoAugment(AutoAugmentPolicy(name)).policies
    calls: dict[tuple[str, float], int] = {}

    def index(operation: str, level: int | None, sign: int) -> int:
        strength = (level or 0) / 9 * (sign if operation.startswith(_SIGNED) else 1)
        return calls.setdefault((operation, strength), len(calls))

    indices = [[[index(op, level, sign) for sign in (1, -1)] for op, _, level in steps] for steps in sub_policies]
    probabilities = [[probability for _, probability, _ in steps] for steps in sub_policies]
    return list(calls), torch.tensor(indices), torch.tensor(probabilities)


def apply_auto_augment(pixels: Tensor, policy: str) -> Tensor:
    """Overwrites `pixels`, which are [N, H, W, 3] uint8."""
    calls, indices, probabilities = _compile_policy(policy)
    count = len(pixels)
    drawn = torch.randint(len(indices), (count,))
    for slot in range(indices.shape[1]):
        call = indices[drawn, slot, torch.randint(2, (count,))]
        call[torch.rand(count) >= probabilities[drawn, slot]] = len(calls)
        sizes = call.bincount(minlength=len(calls) + 1).tolist()
        *groups, _untouched = copy_to_device(call.argsort(stable=True), pixels.device).split(sizes)
        for (operation, strength), group in zip(calls, groups, strict=True):
            if len(group):
                images = pixels.index_select(0, group).permute(0, 3, 1, 2).contiguous()
                pixels.index_copy_(0, group, OPERATIONS[operation](images, strength).permute(0, 2, 3, 1))
    return pixels
