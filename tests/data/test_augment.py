import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import AutoAugment, InterpolationMode, RandomResizedCrop
from torchvision.transforms.autoaugment import _apply_op

from cilx.data.augment import apply_cutout, augment_images, crop_and_resize, crop_padded, draw_boxes, scale_brightness
from cilx.data.autoaugment import OPERATIONS, apply_auto_augment
from cilx.nn.rotation import add_rotations
from cilx.specs import Augmentation


def pixels(count, size=16):
    return torch.randint(1, 256, (count, size, size, 3), dtype=torch.uint8)


@given(size=st.integers(2, 9), pad=st.integers(1, 4))
def test_crop_equals_slicing_each_padded_image(size, pad):
    images, corners = pixels(5, size), torch.randint(2 * pad + 1, (2, 5))
    for cropped, image, top, left in zip(crop_padded(images, pad, corners), images, *corners, strict=True):
        assert torch.equal(cropped, F.pad(image, (0, 0, pad, pad, pad, pad))[top : top + size, left : left + size])


@given(size=st.integers(2, 9), half=st.integers(1, 4))
def test_cutout_equals_blackening_a_square_in_each_image(size, half):
    images, centres = pixels(5, size), torch.randint(size, (2, 5))
    for result, image, y, x in zip(
        apply_cutout(images.clone(), 2 * half, centres), images, *centres.tolist(), strict=True
    ):
        image[max(0, y - half) : y + half, max(0, x - half) : x + half] = 0
        assert torch.equal(result, image)


def test_resized_crop_equals_cutting_and_resizing_each_image():
    images, boxes = pixels(2, 32), torch.tensor([[4, 8, 16, 12], [0, 0, 32, 32]])
    for result, image, (x, y, w, h) in zip(
        crop_and_resize(images, boxes / 32, 28), images, boxes.tolist(), strict=True
    ):
        expected = F.interpolate(image[None, y : y + h, x : x + w].permute(0, 3, 1, 2).float(), 28, mode="bilinear")
        # At a box's edge the batched form blends in the pixels just outside it.
        assert (result.permute(2, 0, 1) - expected[0])[:, 1:-1, 1:-1].abs().max() <= 0.51


def test_boxes_are_drawn_as_torchvision_draws_them():
    image = torch.empty(3, 256, 256)
    draws = [RandomResizedCrop.get_params(image, [0.08, 1], [3 / 4, 4 / 3]) for _ in range(3000)]
    ours, theirs = draw_boxes(3000, 0.08), torch.tensor(draws)[:, [1, 0, 3, 2]] / 256
    assert (ours[:, :2] + ours[:, 2:] <= 1.0001).all()
    torch.testing.assert_close(torch.std_mean(ours, 0), torch.std_mean(theirs, 0), atol=0.015, rtol=0)


def test_brightness_saturates():
    images = torch.tensor([100, 200], dtype=torch.uint8).view(2, 1, 1, 1)
    assert scale_brightness(images, torch.tensor([0.5, 1.5])).flatten().tolist() == [50, 255]


def test_each_image_has_its_own_draw():
    image = pixels(1)
    copies = image.repeat(2000, 1, 1, 1)
    assert len(augment_images(copies.clone(), Augmentation(pad=2), 16).unique(dim=0)) == 25
    flipped = augment_images(copies.clone(), Augmentation(flip=True), 16)
    mirrored, kept = ((flipped == other).flatten(1).all(1) for other in (image.flip(2), image))
    assert (mirrored ^ kept).all()
    assert mirrored.float().mean() == pytest.approx(0.5, abs=0.05)
    assert torch.equal(augment_images(copies.clone(), Augmentation(), 16), copies)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("level", [2, 7])
def test_operations_equal_torchvisions_on_single_images(operation, level):
    images = (pixels(3, 32) // torch.tensor([1, 2, 3], dtype=torch.uint8).view(3, 1, 1, 1)).permute(0, 3, 1, 2)
    magnitudes, _ = AutoAugment()._augmentation_space(10, (32, 32))[operation]
    magnitude = float(magnitudes[level] if magnitudes.ndim else 0)
    expected = [_apply_op(image, operation, magnitude, InterpolationMode.NEAREST, [128.0] * 3) for image in images]
    differences = (OPERATIONS[operation](images.contiguous(), level / 9).int() - torch.stack(expected).int()).abs()
    assert (differences > 1).float().mean() < 0.01


def test_auto_augment_changes_images_as_torchvision_does_on_average():
    image = pixels(1) // 2 + torch.arange(16, dtype=torch.uint8).view(16, 1, 1) * 4
    ours = apply_auto_augment(image.repeat(3000, 1, 1, 1), "imagenet").permute(0, 3, 1, 2)
    image = image[0].permute(2, 0, 1)
    transform = AutoAugment(fill=128)
    theirs = torch.stack([transform(image) for _ in range(3000)])
    changes = [(result.float() - image).abs().mean((1, 2, 3)) for result in (ours, theirs)]
    torch.testing.assert_close(changes[0].mean(), changes[1].mean(), rtol=0.08, atol=0)
    torch.testing.assert_close(*((change == 0).float().mean() for change in changes), rtol=0, atol=0.03)


def test_copy_k_of_an_image_is_its_kth_turn():
    images, labels = torch.rand(3, 3, 5, 5), torch.tensor([2, 0, 7])
    turned, turned_labels = add_rotations(images, labels)
    for i in range(3):
        for k in range(4):
            assert torch.equal(turned[4 * i + k], images[i].rot90(k, (1, 2)))
            assert turned_labels[4 * i + k] == 4 * labels[i] + k
