"""Backbones built from timm, which is imported only when one is needed."""

import json
import math
import os
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cilx import catalog
from cilx.cache.tensors import hash_tensors
from cilx.errors import UserError, make_unknown_name_error
from cilx.nn.backbone import Backbone, BackboneOutput
from cilx.nn.transformer import Insertions, is_plain_transformer, iterate_block_outputs
from cilx.specs import ComponentSpec, DataInfo, Settings

from .timm_weights import (
    create_pretrained_model,
    describe_repository,
    find_weights_file,
    get_pretrained_config,
    hash_weights_file,
)

Stem = Literal["standard", "small", "pooled"]
_STEM = "standard: 7x7 stride 2, then max-pool; small: 3x3; pooled: 3x3, then max-pool. By default from the image size"
_MIN_TIMM_INPUT_SIZE = 32


class TimmModel(Backbone):
    """A timm model without its classifier. ResNets get a choice of stem, and expose their stages."""

    architecture: ClassVar[str] = "resnet18"
    options: ClassVar[dict[str, Any]] = {}
    max_small_stem_size: ClassVar[int] = 64

    class Spec(ComponentSpec):
        stem: Stem | None = Field(None, description=_STEM)

    def __init__(self, spec: Any, info: DataInfo) -> None:
        super().__init__(spec, info)
        self.input_size = getattr(spec, "input_size", None) or info.image_size
        self.interpolation = getattr(spec, "interpolation", None) or "bilinear"
        # Large images are cropped when they are read; see `adapt_data`.
        self.resize_size = self.input_size if info.is_large else _get_resize_size(self.input_size, spec)
        self.net = self._create(getattr(spec, "model", self.architecture), self.is_pretrained(spec))
        self.feature_dim = getattr(self.net, "head_hidden_size", self.net.num_features)
        self.block_count = len(self.net.blocks) if is_plain_transformer(self.net) else 0
        if spec.stem:
            self._adapt_resnet(spec.stem)
        if self.is_pretrained(spec):
            state = self.net.state_dict(prefix="net.")
            source = spec.model_dump(mode="json") | {"weights_path": getattr(spec, "weights_path", None)}
            self.weights_reference = {"keys": list(state), "digest": hash_tensors(state), "spec": source}

    @classmethod
    def complete(cls, spec: Any, info: DataInfo) -> Any:
        import timm

        model = getattr(spec, "model", cls.architecture)
        if not timm.is_model(model):
            raise make_unknown_name_error("timm model", model, timm.list_models())
        is_resnet = timm.models.is_model_in_modules(model, ["resnet"])
        if file := find_weights_file(spec):
            update = {"pretrained": True, "weights_digest": hash_weights_file(file, spec.weights_digest)}
            spec = spec.model_copy(update=update | {"weights_path": spec.weights_path and str(file)})
        elif getattr(spec, "weights_digest", None):
            raise UserError("backbone.weights_digest is the digest of a file. Also set backbone.weights_path.")
        pretrained = cls.is_pretrained(spec)
        if spec.stem and not is_resnet:
            raise UserError(f"backbone.stem applies to ResNets, and {model} is not one.")
        if pretrained and spec.stem not in (None, "standard"):
            raise UserError(f"Pretrained weights need backbone.stem=standard, not {spec.stem}.")
        filled: Settings = {}
        if is_resnet and not spec.stem:
            small = "small" if info.image_size <= cls.max_small_stem_size else "pooled"
            filled["stem"] = "standard" if pretrained or info.is_large else small
        if getattr(spec, "input_size", 0) is None:
            native = info.image_size if is_resnet else max(info.image_size, _MIN_TIMM_INPUT_SIZE)
            filled["input_size"] = get_pretrained_config(spec, model).input_size[-1] if pretrained else native
        if pretrained:
            config = get_pretrained_config(spec, model)
            filled["interpolation"] = spec.interpolation or config.interpolation
            filled["crop_fraction"] = spec.crop_fraction or min(config.crop_pct, 1)
        return spec.model_copy(update=filled)

    @classmethod
    def adapt_data(cls, spec: Any, info: DataInfo) -> DataInfo:
        info = replace(info, interpolation=getattr(spec, "interpolation", None) or info.interpolation)
        if info.is_large and getattr(spec, "crop_fraction", None):
            return replace(info, crop_fraction=info.image_size / _get_resize_size(info.image_size, spec))
        return info

    def extract(self, images: Tensor) -> BackboneOutput:
        images, net = self._resize(images), self.net
        if self.block_count:
            return BackboneOutput(self._encode(images, Insertions(), 1)[:, 0])
        if not self.spec.stem:
            return BackboneOutput(net(images))
        maps = [net.layer1(net.maxpool(net.act1(net.bn1(net.conv1(images)))))]
        for stage in (net.layer2, net.layer3, net.layer4):
            maps.append(_run_stage(stage, F.relu(maps[-1])))
        last = F.relu(maps[-1]) if self.last_relu else maps[-1]
        return BackboneOutput(last.mean((2, 3), dtype=torch.float32), tuple(maps))

    def compute_tokens(self, images: Tensor, insertions: Insertions, count: int | None = 1) -> Tensor:
        with self.use_reduced_precision():
            return self._encode(self._resize(self._normalize_input(images)), insertions, count).float()

    def pool_blocks(self, images: Tensor, blocks: Sequence[int], final_norm: bool = True) -> Tensor:
        indices, pooled = [range(self.block_count)[block] for block in blocks], {}
        with self.use_reduced_precision():
            outputs = iterate_block_outputs(self.net, self._resize(self._normalize_input(images)), Insertions())
            for index, output in enumerate(islice(outputs, max(indices) + 1)):
                if index in indices:
                    tokens = (self.net.norm(output) if final_norm else output).float()
                    pooled[index] = torch.stack([tokens[:, 0], tokens[:, self.net.num_prefix_tokens :].mean(1)], dim=1)
        return torch.stack([pooled[index] for index in indices], dim=1)

    def _encode(self, images: Tensor, insertions: Insertions, count: int | None) -> Tensor:
        return self.net.norm(deque(iterate_block_outputs(self.net, images, insertions, count), maxlen=1)[0])

    def load_referenced_weights(self, reference: Settings) -> dict[str, Tensor]:
        spec = type(self.spec).model_validate(reference["spec"])
        if path := os.environ.get("CILX_WEIGHTS"):
            spec = spec.model_copy(update={"weights_path": path, "weights_digest": None})
        try:
            loaded = type(self)(spec, self.info)
            if (loaded.weights_reference or {}).get("digest") != reference["digest"]:
                raise UserError(f"Those of {spec.weights_path or 'the download'} differ from the run's.")
        except UserError as error:
            raise UserError(
                f"The checkpoint refers to pretrained weights that it does not hold. {str(error).splitlines()[0]}\n"
                "Set the environment variable CILX_WEIGHTS to a copy of the weights file that the run used."
            ) from error
        return loaded.state_dict()

    def _resize(self, images: Tensor) -> Tensor:
        if images.shape[-1] == self.input_size != self.info.image_size:
            # The augmentation has cropped to the input size; see `Augmentation.crop_size`.
            return images
        if (side := images.shape[-1]) != self.resize_size:
            # With `antialias`, torch's bicubic kernel is Pillow's.
            antialias = side > self.resize_size or self.interpolation == "bicubic"
            resize = partial(F.interpolate, mode=self.interpolation, antialias=antialias)
            if getattr(self.spec, "normalize", True):
                images = resize(images, self.resize_size)
            else:
                # As Pillow: the width, then the height, each rounded to 8 bits. A ViT's features depend on that.
                images = _round_to_8_bits(resize(images, (side, self.resize_size)))
                images = _round_to_8_bits(resize(images, self.resize_size))
        if margin := self.resize_size - self.input_size:
            window = slice(round(margin / 2), round(margin / 2) + self.input_size)
            images = images[:, :, window, window]
        return images

    def _get_options(self, model: str) -> dict[str, Any]:
        import timm

        options = self.options | json.loads(getattr(self.spec, "model_args", None) or "{}") | {"num_classes": 0}
        if self.spec.stem:
            # timm starts each block as the identity by default, which the papers' networks do not.
            options["zero_init_last"] = False
        elif getattr(timm.get_pretrained_cfg(model), "fixed_input_size", False):
            options["img_size"] = self.input_size
        return options

    def _create(self, model: str, pretrained: bool) -> Any:
        import timm

        options = self._get_options(model)
        if not getattr(self.spec, "normalize", True):
            self.mean, self.std = torch.zeros(3, 1, 1), torch.ones(3, 1, 1)
        elif pretrained:
            config = get_pretrained_config(self.spec, model)
            self.mean, self.std = (torch.tensor(values).view(3, 1, 1) for values in (config.mean, config.std))
        return create_pretrained_model(self.spec, model, options) if pretrained else timm.create_model(model, **options)

    def _adapt_resnet(self, stem: Stem) -> None:
        net = self.net
        self.has_maps = True
        if stem != "standard":
            net.conv1 = nn.Conv2d(3, len(net.bn1.weight), 3, padding=1, bias=False)
            nn.init.kaiming_normal_(net.conv1.weight, mode="fan_out", nonlinearity="relu")
        if stem == "small":
            net.maxpool = nn.Identity()
        # `extract` applies each stage's last ReLU, so that the map before it can be read.
        for stage in (net.layer1, net.layer2, net.layer3, net.layer4):
            setattr(stage[-1], "act3" if hasattr(stage[-1], "act3") else "act2", nn.Identity())


def _get_resize_size(input_size: int, spec: Any) -> int:
    """The side from which timm takes a central crop of `input_size`."""
    return math.floor(input_size / (getattr(spec, "crop_fraction", None) or 1))


def _round_to_8_bits(images: Tensor) -> Tensor:
    """Gradients pass unchanged, for methods that optimise images."""
    return images + ((images * 255 + 0.5).floor().clamp(0, 255) / 255 - images).detach()


def _run_stage(stage: nn.Module, maps: Tensor) -> Tensor:
    """On a CPU, oneDNN's bf16 weight gradient of a stride-2 3x3 convolution on a 1x1 map is wrong."""
    if maps.device.type != "cpu" or maps.shape[-1] > 1:
        return stage(maps)
    with torch.autocast("cpu", enabled=False):
        return stage(maps.float())


@catalog.backbone("resnet18")
class ResNet18(TimmModel):
    """ResNet-18, with the 3x3 stem up to 64 pixels and the standard stem above."""

    class Spec(TimmModel.Spec):
        pretrained: bool = Field(False, description="Start from timm's weights, downloaded from huggingface.co")
        weights_path: str | None = Field(None, exclude=True, description="A local file of pretrained weights")
        weights_digest: str | None = Field(None, description="That file's SHA-256, which identifies the weights")
        normalize: bool = Field(True, description="Apply the weights' mean and deviation, or else the data's")
        input_size: int | None = Field(
            None, ge=8, le=1024, description="Resize images to this; by default the weights' size, or else the data's"
        )
        interpolation: Literal["bilinear", "bicubic"] | None = Field(
            None, description="For resizing; by default the weights', or else bilinear"
        )
        crop_fraction: float | None = Field(
            None, ge=0.5, le=1, description="The central part of the resized image's side; by default the weights'"
        )


@catalog.backbone("resnet18-slim")
class SlimResNet18(TimmModel):
    """ResNet-18 at a quarter of the width (16 to 128), pooling once on 64-pixel images."""

    options: ClassVar[dict[str, Any]] = {"channels": (16, 32, 64, 128), "stem_type": "deep", "stem_width": 8}
    max_small_stem_size = 32

    def _adapt_resnet(self, stem: Stem) -> None:
        # Only timm's deep stem can be narrow, so it is asked for to set the width and then replaced.
        if stem == "standard":
            self.net.conv1 = nn.Conv2d(3, self.net.bn1.num_features, 7, stride=2, padding=3, bias=False)
            nn.init.kaiming_normal_(self.net.conv1.weight, mode="fan_out", nonlinearity="relu")
        super()._adapt_resnet(stem)


@catalog.backbone("vit-slim")
class SlimTransformer(TimmModel):
    """An untrained ViT of 5 blocks and width 48 with up to 16 patches, for checks of transformer methods."""

    architecture = "vit_tiny_patch16_224"
    # timm's default deviation of 0.02 suits a width of 768, so Xavier's initialisation replaces it.
    options: ClassVar[dict[str, Any]] = {"embed_dim": 48, "depth": 5, "mlp_ratio": 2, "weight_init": "moco"}

    def _get_options(self, model: str) -> dict[str, Any]:
        return super()._get_options(model) | {"patch_size": max(4, self.input_size // 4)}


@catalog.backbone("timm")
class AnyTimmModel(TimmModel):
    """Any timm model: give its name as --backbone. A name with a weights tag is pretrained."""

    class Spec(ResNet18.Spec):
        model: str = Field(description="The model's name in timm")
        repository: str | None = Field(None, description="The Hugging Face repository of an hf-hub: name")
        model_args: str | None = Field(None, description="Arguments of timm's constructor, as a JSON object")

    @classmethod
    def match_name(cls, name: str) -> Settings | None:
        import timm

        repository = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
        model = repository.removeprefix("timm/")
        if repository != name and not (repository != model and timm.is_model(model)):
            return describe_repository(repository) | {"pretrained": True}
        if timm.is_model(model) or model != name:
            return {"model": model, "pretrained": "." in model}
        if "/" in name:
            raise UserError(
                f"Backbone '{name}' is not a timm model. Use timm's name with a weights tag, as in "
                f"timm/vit_base_patch16_224.augreg_in21k, or hf-hub:{name} for a repository in timm's format."
            )
        raise make_unknown_name_error("backbone", name, [*catalog.backbone.list_components(), *timm.list_models()])
