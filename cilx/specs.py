"""Validated settings: the base of every component's spec, and the specs that the engine itself reads."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from cilx.errors import UserError

_RENAMED_HOOKS = {
    "base_term": "get_base_term",
    "census": "statistics",
    "inputs": "hash_external_inputs",
    "remember": "make_exemplar_stages",
    "watched": "list_external_files",
}
Settings = dict[str, Any]
"""Values by dotted path, as `--set` takes them: `{"recipe.base.lr": 0.05}`."""


def _split_list(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value.strip().strip("[]").strip()
    # Spaces separate items only where nothing else does, because a class name may contain them.
    items = re.split(r"[,\r\n]", text) if re.search(r"[,\r\n]", text) else text.split()
    return [item.strip().strip("'\"") for item in items if item.strip()]


Item = TypeVar("Item")
Listed = Annotated[tuple[Item, ...], BeforeValidator(_split_list)]
"""A list that may be typed as `5,4,3`, `[5, 4, 3]`, `5 4 3` or one item per line."""


class ComponentSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Schedule(ComponentSpec):
    """How one gradient stage is optimised."""

    epochs: int = Field(ge=0, le=100_000, description="Passes over the stage's images")
    min_steps: int = Field(
        0, ge=0, le=10**7, description="Later tasks: epochs are added until there are this many steps"
    )
    lr: float = Field(gt=0, le=1e30, description="Initial learning rate")
    batch_size: int = Field(128, ge=2, le=65_536, description="Images per step, before any rotation")
    optimizer: Literal["sgd", "adam", "adamw"] = Field("sgd", description="Optimiser")
    momentum: float = Field(0.9, ge=0, lt=1, description="SGD's momentum, or Adam's first beta")
    weight_decay: float = Field(5e-4, ge=0, description="L2 penalty on every trained parameter; decoupled in adamw")
    warmup: float = Field(0, ge=0, lt=1, description="Fraction of the stage in which the rate rises linearly from 0")
    decay: Literal["cosine", "quarter-cosine", "steps"] = Field(
        "cosine", description="Half or a quarter of a cosine period to zero, or drops at milestones"
    )
    milestones: Listed[Annotated[float, Field(gt=0, lt=1)]] = Field(
        (), description="For decay=steps: when the rate drops, as fractions of the stage"
    )
    gamma: float = Field(0.1, gt=0, le=1, description="For decay=steps: the factor of each drop")

    def make_constant_schedule(self, epochs: int, lr: float, **changes: Any) -> "Schedule":
        """For a method's short extra stage: this schedule's batch size, with SGD at a constant rate."""
        fixed = {"epochs": epochs, "lr": lr, "optimizer": "sgd", "decay": "steps", "milestones": (), "min_steps": 0}
        return self.model_copy(update=fixed | {"warmup": 0} | changes)

    def count_epochs(self, image_count: int) -> int:
        """`epochs`, or as many more as a stage on `image_count` images takes to reach `min_steps`."""
        return max(self.epochs, math.ceil(self.min_steps / math.ceil(image_count / self.batch_size)))

    def compute_learning_rate(self, progress: float) -> float:
        """The learning rate once the fraction `progress` of the stage is done."""
        if progress < self.warmup:
            return self.lr * progress / self.warmup
        angle = math.pi * (progress - self.warmup) / (1 - self.warmup)
        if self.decay == "cosine":
            return self.lr * (1 + math.cos(angle)) / 2
        if self.decay == "quarter-cosine":
            return self.lr * math.cos(angle / 2)
        return self.lr * self.gamma ** sum(progress >= milestone for milestone in self.milestones)


class Augmentation(ComponentSpec):
    """Random changes to training images, applied in the order of these fields."""

    crop_area: float = Field(1, gt=0, le=1, description="Below 1, a random resized crop of at least this area")
    crop_size: int = Field(0, ge=0, le=1024, description="Side, in pixels, of that crop's output; 0 for the data's")
    pad: int = Field(0, ge=0, le=256, description="Black border, in pixels, before a random crop")
    flip: bool = Field(False, description="Mirror half of the images")
    brightness: float = Field(0, ge=0, le=1, description="Scale pixels by a factor within 1 +- this")
    auto_augment: Literal["off", "cifar10", "imagenet", "trivial"] = Field(
        "off", description="AutoAugment policy, or TrivialAugmentWide"
    )
    cutout: int = Field(0, ge=0, le=1024, description="Side, in pixels, of one black square")


class RecipeSpec(ComponentSpec):
    augment: Augmentation = Field(Augmentation(), description="Augmentation of every task")
    base: Schedule = Field(description="Schedule of the base task and of the reference model")
    later: Schedule = Field(description="Schedule of each later task")

    @model_validator(mode="after")
    def _reject_base_min_steps(self) -> Self:
        if self.base.min_steps:
            raise ValueError("min_steps applies to later tasks only; set recipe.base.epochs")
        return self


class MemorySpec(ComponentSpec):
    """The exemplars kept from earlier tasks."""

    per_class: int = Field(0, ge=0, description="Images kept of each class")
    total: int | None = Field(None, ge=1, description="Images kept in all, in place of per_class")
    selection: Literal["herding", "random"] = Field("herding", description="How they are chosen")

    @model_validator(mode="after")
    def _reject_two_budgets(self) -> Self:
        if self.per_class and self.total:
            raise ValueError("give per_class (--exemplars) or total, not both")
        return self

    def get_quota(self, classes: int) -> int:
        """Images kept per class once `classes` classes have been seen."""
        return self.total // classes if self.total else self.per_class

    @property
    def enabled(self) -> bool:
        return bool(self.per_class or self.total)


@dataclass(frozen=True)
class DataInfo:
    """What is known of a data set before any image is read."""

    name: str
    image_size: int
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    natural: bool = True
    """Whether these are photographs, whose class survives mirroring and colour changes."""
    interpolation: str = "bilinear"
    crop_fraction: float = 224 / 256
    """Of a large image's stored side, the central part that is scored. Pretrained weights set these two."""

    @property
    def stored_size(self) -> int:
        """Large images are packed with a margin to crop from: 256 pixels for 224."""
        return round(self.image_size / self.crop_fraction) if self.is_large else self.image_size

    @property
    def is_large(self) -> bool:
        """Whether the papers' ImageNet settings apply, and not their CIFAR ones."""
        return self.image_size > 64


def reject_renamed_hooks(cls: type, renamed: dict[str, str]) -> None:
    """An override under a hook's former name would be ignored, and give a wrong result without an error."""
    for former in renamed.keys() & vars(cls).keys():
        raise UserError(f"{cls.__name__}.{former} is named {renamed[former]} since cilx 0.3. Rename it.")


class Component:
    """Anything that is registered under a name and configured by its nested `Spec`."""

    name: ClassVar[str]

    class Spec(ComponentSpec):
        pass

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reject_renamed_hooks(cls, _RENAMED_HOOKS)

    @classmethod
    def match_name(cls, name: str) -> Settings | None:
        """Return this component's spec fields for an unregistered `name` that it accepts, such as a timm model's."""
        return None


def flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> Settings:
    """Nested mappings as values by dotted path."""
    flat: Settings = {}
    for key, value in tree.items():
        flat |= flatten_settings(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
