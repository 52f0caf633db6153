"""A five-block ViT that is pretrained on the digits' training images, as a local weights file."""

import json
from functools import cache

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save
from support import load_digit_subset

from cilx.data.images import to_float

MODEL = "vit_tiny_patch16_224"
MODEL_ARGS = {"embed_dim": 48, "depth": 5, "mlp_ratio": 2, "patch_size": 4, "img_size": 8, "weight_init": "moco"}


def create_transformer(**changes):
    return timm.create_model(MODEL, num_classes=10, **MODEL_ARGS | changes)


@cache
def pretrain_weights():
    train = load_digit_subset().train
    images, labels = to_float(torch.tensor(train.pixels[train.order])), torch.tensor(train.labels)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        net = create_transformer()
        optimizer = torch.optim.AdamW(net.parameters(), 0.002, fused=True)
        for batch in torch.randint(len(labels), (150, 48)):
            F.cross_entropy(net(images[batch]), labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return save(net.state_dict())


def make_weights_settings(directory):
    """Write the weights into `directory`, and return the settings that load them."""
    path = directory / "tiny weights.safetensors"
    path.write_bytes(pretrain_weights())
    return {
        "backbone.name": MODEL,
        "backbone.model_args": json.dumps(MODEL_ARGS),
        "backbone.weights_path": str(path),
        "backbone.input_size": 8,
        "backbone.crop_fraction": 1,
        "backbone.normalize": False,
        "recipe.augment.pad": 0,
    }
