import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import make_config, make_tiny_config, run_training, write_images
from torch.utils._python_dispatch import TorchDispatchMode

from cilx.data.decode import decode_or_raise
from cilx.data.images import crop_centre, to_float
from cilx.engine.factory import build_backbone


@pytest.mark.parametrize("side", [32, 300])
def test_pretrained_weights_get_timms_own_preprocessing(side, tmp_path, monkeypatch):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *arguments, **options: None)
    coarse = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    image = Image.fromarray(coarse).resize((side, side), Image.Resampling.NEAREST)
    write_images(tmp_path / "a", [np.asarray(image)])
    config = make_config("feat-star", {"backbone.name": "timm/resnet18.a1_in1k"}, dataset=str(tmp_path))
    pixels = torch.tensor(decode_or_raise(tmp_path / "a" / "0.png", config.data_info))[None]
    backbone = build_backbone(config)
    measured = backbone._resize(to_float(crop_centre(pixels, config.data_info.image_size))).clamp(0, 1)
    data_config = timm.data.resolve_data_config(timm.get_pretrained_cfg("resnet18.a1_in1k").to_dict())
    expected = timm.data.create_transform(**data_config)(image) * backbone.std + backbone.mean
    assert (data_config["interpolation"], data_config["crop_pct"]) == ("bicubic", 0.95)
    # Of the odd margin of a packed image, 235 - 224, cilx rounds half down and torchvision to even.
    shift = int(config.data_info.is_large)
    assert (measured[0, :, shift:, shift:] - expected[:, : 224 - shift, : 224 - shift]).abs().mean() < 1 / 255


def test_resnet32_has_the_published_size_and_serves_methods_that_read_its_stages():
    backbone = build_backbone(make_config("lucir", {"backbone.name": "resnet32"}, dataset="cifar100"))
    assert sum(parameter.numel() for parameter in backbone.parameters()) == 463_504
    features, maps = backbone(torch.rand(2, 3, 32, 32))
    assert (features.shape, [stage.shape[1:3] for stage in maps]) == ((2, 64), [(16, 32), (32, 16), (64, 8)])
    for method in ("podnet", "ssre"):
        assert len(run_training(make_tiny_config(method, {"backbone.name": "resnet32"})).record.correct) == 3


def test_a_resnet_with_group_norm_takes_the_small_stem():
    backbone = build_backbone(make_config("finetune", {"backbone.name": "resnet50_gn"}))
    assert backbone(torch.rand(2, 3, 8, 8)).features.shape == (2, 2048)


def test_no_strided_bf16_convolution_runs_on_a_1x1_map_on_the_cpu():
    calls = set()

    class RecordConvolutions(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.convolution.default:
                calls.add((args[0].shape[-1], args[3][0], args[0].dtype))
            return function(*args, **(kwargs or {}))

    config = make_config("finetune", {"backbone.stem": "pooled"}, device="cpu", precision="bf16")
    with RecordConvolutions():
        build_backbone(config)(torch.rand(2, 3, 8, 8))
    assert {call for call in calls if call[:2] == (1, 2)} == {(1, 2, torch.float32)}
    assert (2, 2, torch.bfloat16) in calls
