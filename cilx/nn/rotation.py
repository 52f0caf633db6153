"""Rotation labels: each quarter turn of an image is a class of its own."""

import torch
from torch import Tensor

ROTATION_COUNT = 4


def add_rotations(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """[B, 3, H, W] to [4B, 3, H, W]. Row 4i + k is image i turned k times, with label 4y + k."""
    pixels = images.permute(0, 2, 3, 1)
    turned = torch.stack([pixels.rot90(turns, (1, 2)) for turns in range(ROTATION_COUNT)], dim=1)
    turned_labels = ROTATION_COUNT * labels[:, None] + torch.arange(ROTATION_COUNT, device=labels.device)
    return turned.flatten(0, 1).permute(0, 3, 1, 2), turned_labels.flatten()
