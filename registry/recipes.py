"""Backbones, augmentation and schedules that put methods on equal terms."""

from typing import Any

from cilx import catalog
from cilx.engine.recipe import Recipe
from cilx.specs import Augmentation, DataInfo, Schedule, Settings, flatten_settings

from .backbones import TimmModel
from .timm_weights import get_pretrained_config

BRIGHTNESS = 63 / 255


def make_augmentation_settings(info: DataInfo, crop: bool = True, **colour: Any) -> Settings:
    """A crop and a flip, plus `colour` changes. Drawings such as digits get the crop alone."""
    pad = max(1, info.image_size // 8) if crop else 0
    geometry: Settings = {"crop_area": 0.08} if info.is_large else {"pad": pad}
    spec = Augmentation(flip=True, **geometry, **colour) if info.natural else Augmentation(**geometry)
    return flatten_settings(spec.model_dump(), "recipe.augment.")


def make_schedule_settings(*tasks: str, drops: tuple[int, ...] | None = None, **fields: Any) -> Settings:
    """A whole schedule for `tasks` ("base", "later"). `drops` are epochs; without them the decay is cosine."""
    if drops is not None:
        fields |= {"decay": "steps", "milestones": [epoch / fields["epochs"] for epoch in drops]}
    return flatten_settings({task: Schedule(**fields).model_dump() for task in tasks}, "recipe.")


def require_sgd(lr: float) -> Settings:
    """For a method's `defaults`: its later tasks keep this rate under every recipe."""
    return {"recipe.later.optimizer": "sgd", "recipe.later.lr": lr}


@catalog.recipe("rad")
class Rad(Recipe):
    """The RAD paper's: ResNet-18, 200 base epochs from 0.1, then 30 epochs a task from 0.001."""

    @classmethod
    def settings(cls, info: DataInfo) -> Settings:
        # The paper names no augmentation. This is that of its first author's other work, and of PyCIL's FeTrIL.
        small = info.image_size <= 32
        policy = "cifar10" if small else "imagenet"
        return {
            "backbone.name": "resnet18",
            **make_augmentation_settings(info, brightness=BRIGHTNESS, auto_augment=policy, cutout=16 if small else 0),
            **make_schedule_settings("base", epochs=200, lr=0.1),
            **make_schedule_settings("later", epochs=30, lr=0.001),
        }


@catalog.recipe("clad")
class Clad(Recipe):
    """The CLAD paper's: ResNet-18 from 0.1 in every task, 160 epochs on small images and 90 on large."""

    @classmethod
    def settings(cls, info: DataInfo) -> Settings:
        epochs, drops = (90, (30, 60)) if info.is_large else (160, (80, 120))
        return {
            "backbone.name": "resnet18",
            **make_augmentation_settings(info),
            **make_schedule_settings("base", "later", epochs=epochs, drops=drops, lr=0.1),
        }


@catalog.recipe("slim")
class Slim(Recipe):
    """Sized for a CPU: a narrow ResNet-18, 20 base epochs, then 5 epochs a task at the method's own rate."""

    @classmethod
    def settings(cls, info: DataInfo) -> Settings:
        return {
            "backbone.name": "resnet18-slim",
            **make_augmentation_settings(info),
            **make_schedule_settings("base", epochs=20, lr=0.1, batch_size=64),
            "recipe.later.epochs": 5,
            # As many as 5 epochs give a task of 5 CIFAR-100 classes.
            "recipe.later.min_steps": 200,
            "recipe.later.batch_size": 64,
            "recipe.later.decay": "cosine",
            "recipe.later.milestones": (),
        }


@catalog.recipe("pretrained")
class Pretrained(Recipe):
    """The pretrained-ViT papers' weights and transforms, with 20 epochs a task from 0.001."""

    @classmethod
    def settings(cls, info: DataInfo) -> Settings:
        crop = flatten_settings(Augmentation(crop_area=0.05, flip=True).model_dump(), "recipe.augment.")
        return {
            "backbone.name": "timm/vit_base_patch16_224.augreg_in21k",
            "backbone.interpolation": None,
            "backbone.crop_fraction": None,
            **(crop if info.natural else make_augmentation_settings(info)),
            **make_schedule_settings("base", "later", epochs=20, lr=0.001, batch_size=48, warmup=0.05),
        }

    @classmethod
    def get_backbone_defaults(cls, backbone: type[Any], spec: Any, info: DataInfo) -> Settings:
        if not (issubclass(backbone, TimmModel) and backbone.is_pretrained(spec)):
            return {}
        # A small image is cropped straight to the input size, so that it is resampled once.
        settings = {"recipe.augment.crop_size": spec.input_size} if info.natural and not info.is_large else {}
        model = getattr(spec, "model", backbone.architecture)
        # The papers' transforms belong to Google's ViT weights. Others, such as DINOv2's or a ResNet's, keep their own.
        if model.startswith("vit_") and set(get_pretrained_config(spec, model).mean) == {0.5}:
            settings |= {
                "backbone.normalize": False,
                "backbone.interpolation": "bicubic",
                "backbone.crop_fraction": 224 / 256,
            }
        return settings
