import hashlib
import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load, save_file
from support import assert_same_run, load_tiny_digits, make_config, make_tiny_config, make_trainer, run_training
from tiny_transformer import MODEL, MODEL_ARGS, create_transformer, make_weights_settings, pretrain_weights
from torchvision import transforms

from cilx.data.augment import iterate_augmented_batches
from cilx.data.images import to_float
from cilx.engine.checkpoint import Checkpoint
from cilx.engine.factory import build_backbone, build_task_stream
from cilx.errors import UserError
from cilx.inference.predictor import Predictor
from cilx.nn.transformer import Insertions
from cilx.testing import MemoryWriter

VIT = "timm/vit_base_patch16_224.augreg_in21k"


@pytest.fixture
def settings(tmp_path):
    return make_weights_settings(tmp_path)


def save_last_checkpoint(learner, settings, path):
    writer = MemoryWriter()
    trainer = run_training(make_tiny_config(learner, settings), writer=writer)
    writer.checkpoints[-1].save(path)
    return trainer


def test_pretrained_weights_select_the_recipe_unless_one_is_given():
    config = make_config("finetune", {"backbone.name": VIT}, dataset="cifar100", recipe=None)
    assert (config.recipe_name, config.recipe.base.epochs, config.recipe.base.lr) == ("pretrained", 20, 0.001)
    assert (config.backbone.spec.normalize, config.backbone.spec.crop_fraction) == (False, 0.875)
    config = make_config("lucir", {"backbone.pretrained": True}, dataset="cifar100", recipe=None)
    assert (config.recipe_name, config.backbone.name, config.backbone.spec.normalize) == (
        "pretrained",
        "resnet18",
        True,
    )
    config = make_config("finetune", {"backbone.name": VIT}, dataset="cifar100", recipe="slim")
    assert (config.recipe_name, config.backbone.spec.normalize) == ("slim", True)


@pytest.mark.parametrize(
    ("learner", "recipe", "epochs", "crop_fraction"),
    [
        ("simplecil", None, 0, 0.875),
        ("ranpac", None, 20, 1),
        ("ranpac/method.tuning=none", None, 0, 1),
        ("ranpac/method.tuning=none", "pretrained", 0, 0.875),
    ],
)
def test_frozen_methods_default_to_their_papers_first_task_and_crop(learner, recipe, epochs, crop_fraction):
    config = make_config(learner, dataset="cifar100", recipe=recipe)
    assert (config.recipe.base.epochs, config.backbone.spec.crop_fraction) == (epochs, crop_fraction)


def test_small_images_get_the_papers_transforms(monkeypatch):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *arguments, **options: None)
    config = make_config("l2p", {"backbone.model_args": '{"depth": 1}'}, dataset="cifar100", recipe=None)
    backbone = build_backbone(config)
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    steps = [transforms.Resize(256, Image.Resampling.BICUBIC), transforms.CenterCrop(224), transforms.ToTensor()]
    actual = backbone._resize(backbone._normalize_input(to_float(torch.tensor(pixels)[None])))
    assert (actual[0] - transforms.Compose(steps)(Image.fromarray(pixels))).abs().mean() < 0.01 / 255
    data = build_task_stream(make_tiny_config("finetune"), load_tiny_digits()).train
    ((cropped, _),) = iterate_augmented_batches(data, [torch.arange(2)], config.recipe.augment)
    assert cropped.shape == (2, 224, 224, 3)
    assert torch.equal(backbone._resize(to_float(cropped)), to_float(cropped))


@torch.no_grad()
def test_the_transformer_interface_equals_timms_forward_pass(settings):
    backbone, net = build_backbone(make_config("simplecil", settings)).eval(), create_transformer().eval()
    net.load_state_dict(load(pretrain_weights()))
    images = torch.rand(3, 3, 8, 8)
    tokens, maps = net.forward_intermediates(images, [1, 4], norm=True, return_prefix_tokens=True, output_fmt="NLC")
    torch.testing.assert_close(backbone(images).features, tokens[:, 0])
    empty_prefixes = dict.fromkeys(range(5), torch.empty(3, 2, 0, 48))
    torch.testing.assert_close(backbone.compute_tokens(images, Insertions(prefixes=empty_prefixes), None), tokens)
    expected = torch.stack([torch.stack([first[:, 0], patches.mean(1)], 1) for patches, first in maps], 1)
    torch.testing.assert_close(backbone.pool_blocks(images, [1, -1]), expected)


def test_a_weights_file_is_identified_by_its_content_and_not_its_path(settings, tmp_path):
    first = make_config("simplecil", settings).to_settings()
    assert first["backbone.weights_digest"] == hashlib.sha256(pretrain_weights()).hexdigest()
    moved = Path(settings["backbone.weights_path"]).rename(tmp_path / "moved.safetensors")
    settings["backbone.weights_path"] = str(moved)
    assert make_config("simplecil", settings).to_settings() == first
    save_file(create_transformer().state_dict(), moved)
    assert make_config("simplecil", settings).to_settings() != first


def test_a_wrapped_torch_checkpoint_loads_the_same_weights(settings, tmp_path):
    state = {f"module.{key}": value for key, value in load(pretrain_weights()).items()}
    torch.save({"state_dict": state}, tmp_path / "weights.pth")
    first, second = (
        build_backbone(make_config("simplecil", settings | change)).weights_reference["digest"]
        for change in ({}, {"backbone.weights_path": str(tmp_path / "weights.pth")})
    )
    assert first == second


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (Path.unlink, "is not a file"),
        (lambda path: path.write_text("<html>"), "does not hold weights"),
        (lambda path: save_file(create_transformer(depth=4).state_dict(), path), "lacks blocks.4"),
        (lambda path: save_file(create_transformer(depth=6).state_dict(), path), "also has blocks.5"),
        (lambda path: save_file(create_transformer(embed_dim=24).state_dict(), path), "size mismatch"),
    ],
)
def test_a_wrong_weights_file_is_refused(settings, write, message):
    write(Path(settings["backbone.weights_path"]))
    with pytest.raises(UserError, match=message):
        build_backbone(make_config("simplecil", settings))


def test_a_hub_repository_gives_its_architecture_and_weights(settings, tmp_path, monkeypatch):
    config = {"input_size": [3, 8, 8], "mean": [0.5] * 3, "std": [0.5] * 3, "crop_pct": 1.0}
    content = {"architecture": MODEL, "model_args": MODEL_ARGS, "pretrained_cfg": config}
    (tmp_path / "config.json").write_text(json.dumps(content))
    monkeypatch.setattr(timm.models._hub, "download_from_hf", lambda *arguments, **options: tmp_path / "config.json")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **options: settings["backbone.weights_path"])
    from_hub = build_backbone(make_config("simplecil", {"backbone.name": "hf-hub:example/tiny"}))
    from_file = build_backbone(make_config("simplecil", settings))
    assert from_hub.weights_reference["digest"] == from_file.weights_reference["digest"]
    assert (from_hub.spec.weights_digest, from_hub.input_size) == (from_file.spec.weights_digest, 8)
    by_tag, by_repository = (make_config("simplecil", {"backbone.name": name}) for name in (VIT, f"hf-hub:{VIT}"))
    assert by_tag == by_repository


def test_a_checkpoint_omits_frozen_weights_and_finds_them_by_digest(settings, tmp_path, monkeypatch):
    path, images = tmp_path / "last.safetensors", torch.rand(2, 3, 8, 8)
    trainer = save_last_checkpoint("l2p", settings, path)
    assert not any(key.startswith("backbone.net.") for key in Checkpoint.load(path).model)
    resumed = make_trainer(make_tiny_config("l2p", settings), load_tiny_digits())
    resumed.restore(Checkpoint.load(path))
    assert_same_run(resumed, trainer)
    predictor = Predictor(path, "cpu")
    assert torch.equal(predictor.model.scores(images), trainer.model.eval().scores(images))
    Checkpoint.load(path).include_weights(predictor.model).save(tmp_path / "complete.safetensors")

    original = Path(settings["backbone.weights_path"])
    moved = original.rename(tmp_path / "moved.safetensors")
    assert torch.equal(
        Predictor(tmp_path / "complete.safetensors", "cpu").model.scores(images), trainer.model.scores(images)
    )
    with pytest.raises(UserError, match="CILX_WEIGHTS"):
        Predictor(path, "cpu")
    save_file(create_transformer().state_dict(), original)
    monkeypatch.setenv("CILX_WEIGHTS", str(original))
    with pytest.raises(UserError, match="differ from the run's"):
        Predictor(path, "cpu")
    monkeypatch.setenv("CILX_WEIGHTS", str(moved))
    assert torch.equal(Predictor(path, "cpu").model.scores(images), trainer.model.scores(images))


def test_a_checkpoint_keeps_weights_that_were_trained(settings, tmp_path):
    trainer = save_last_checkpoint("finetune", settings, tmp_path / "last.safetensors")
    assert Checkpoint.load(tmp_path / "last.safetensors").model.keys() == trainer.model.state_dict().keys()
