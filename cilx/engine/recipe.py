"""A recipe: a backbone, an augmentation and schedules, chosen for a data set."""

from typing import Any

from cilx.specs import Component, DataInfo, RecipeSpec, Settings


class Recipe(Component):
    Spec = RecipeSpec  # type: ignore[assignment]

    @classmethod
    def settings(cls, info: DataInfo) -> Settings:
        """Values under `backbone` and `recipe`. What a recipe leaves out stays at the method's default."""
        raise NotImplementedError

    @classmethod
    def get_backbone_defaults(cls, backbone: type[Any], spec: Any, info: DataInfo) -> Settings:
        """Values that depend on the chosen backbone. Each applies where no other value is given for its path."""
        return {}
