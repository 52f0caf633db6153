import pytest
import torch
from torchvision.transforms import InterpolationMode, TrivialAugmentWide
from torchvision.transforms.autoaugment import _apply_op

from cilx.data import trivial_augment
from cilx.data.trivial_augment import OPERATIONS, apply_trivial_augment

SPACE = TrivialAugmentWide()._augmentation_space(31)


@pytest.mark.parametrize("name", sorted(SPACE.keys() - {"Identity"}))
def test_operation_equals_torchvision_at_every_magnitude(name):
    magnitudes, is_signed = SPACE[name]
    levels = torch.arange(-30, 31)
    images = torch.randint(20, 230, (61, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    actual = OPERATIONS[name](images, (levels / 30).view(-1, 1, 1))
    for image, level, output in zip(images, levels.tolist(), actual, strict=True):
        # torchvision's table has 15.999999 for a shift of 16 pixels, which it then truncates.
        magnitude = round(float(magnitudes.expand(31)[abs(level)]), 4) * (-1 if is_signed and level < 0 else 1)
        expected = _apply_op(image, name, magnitude, InterpolationMode.BILINEAR, None)
        assert (output.int() - expected.int()).abs().max() <= 1, level


def test_each_image_gets_one_of_fourteen_choices_with_equal_probability(monkeypatch):
    markers = {name: lambda images, _, value=value: images + value for value, name in enumerate(OPERATIONS, start=1)}
    monkeypatch.setattr(trivial_augment, "OPERATIONS", markers)
    torch.manual_seed(0)
    counts = apply_trivial_augment(torch.zeros(14_000, 1, 1, 3, dtype=torch.uint8))[:, 0, 0, 0].bincount()
    assert counts.tolist() == pytest.approx([1000] * len(SPACE), abs=120)
